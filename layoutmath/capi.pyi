# Compiled code alone uses this module; see capi.pxd.
