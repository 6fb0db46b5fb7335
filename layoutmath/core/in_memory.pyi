# Compiled code alone uses this module; see in_memory.pxd.
