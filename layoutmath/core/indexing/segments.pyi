# Compiled code alone uses this module; see strands.pxd.
