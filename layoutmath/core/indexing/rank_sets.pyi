# Compiled code alone uses this module; see groups.pxd.
