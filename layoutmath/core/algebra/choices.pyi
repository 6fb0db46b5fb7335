from typing_extensions import disjoint_base

# Compiled code alone uses this class; see choices.pxd.
@disjoint_base
class Einsum: ...
