# Compiled code alone uses this module; see traffic.pxd.
