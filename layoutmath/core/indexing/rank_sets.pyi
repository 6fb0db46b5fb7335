# Compiled code alone uses this module; see sets.pxd.
