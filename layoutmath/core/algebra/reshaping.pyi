# Compiled code alone uses this module; see reshaping.pxd.
