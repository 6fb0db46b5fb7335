# Compiled code alone uses this module; see shards.pxd.
