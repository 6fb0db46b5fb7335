# Compiled code alone uses this module; see scaling.pxd.
