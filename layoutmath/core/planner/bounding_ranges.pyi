# Compiled code alone uses this module; see bounding_ranges.pxd.
