# Compiled code alone uses this module; see bounds.pxd.
