# Compiled code alone uses this module; see reach.pxd.
