# Compiled code alone uses this module; see halos.pxd.
