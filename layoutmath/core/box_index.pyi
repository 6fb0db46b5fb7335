# Compiled code alone uses this module; see box_index.pxd.
