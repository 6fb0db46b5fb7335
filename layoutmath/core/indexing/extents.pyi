# Compiled code alone uses this module; see extents.pxd.
