# Compiled code alone uses this module; see copies.pxd.
