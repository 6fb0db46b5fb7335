# Compiled code alone uses this module; see cells.pxd.
