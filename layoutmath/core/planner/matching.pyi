# Compiled code alone uses this module; see matching.pxd.
