# Compiled code alone uses this module; see collectives.pxd.
