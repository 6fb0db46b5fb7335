# Compiled code alone uses this module; see shapes.pxd.
