# Compiled code alone uses this module; see tiles.pxd.
