# Compiled code alone uses this module; see runs.pxd.
