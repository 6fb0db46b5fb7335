# Compiled code alone uses this module; see dealing.pxd.
