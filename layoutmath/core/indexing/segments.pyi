# Compiled code alone uses this module; see segments.pxd.
