# Compiled code alone uses this module; see planner.pxd.
