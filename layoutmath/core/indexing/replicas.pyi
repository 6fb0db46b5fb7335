# Compiled code alone uses this module; see replicas.pxd.
