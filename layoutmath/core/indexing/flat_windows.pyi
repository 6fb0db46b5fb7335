# Compiled code alone uses this module; see flat_windows.pxd.
