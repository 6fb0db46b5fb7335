# Compiled code alone uses this module; see geometry.pxd.
