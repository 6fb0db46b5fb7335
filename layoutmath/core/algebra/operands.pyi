# Compiled code alone uses this module; see operands.pxd.
