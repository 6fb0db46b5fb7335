# Compiled code alone uses this module; see vectors.pxd.
