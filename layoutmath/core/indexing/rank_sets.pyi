# Compiled code alone uses this module; see rank_sets.pxd.
