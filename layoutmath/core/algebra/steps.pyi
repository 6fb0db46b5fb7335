# Compiled code alone uses this module; see steps.pxd.
