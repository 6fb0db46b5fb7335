# Compiled code alone uses this module; see digits.pxd.
