from typing import SupportsIndex

from layoutmath.core.tensor_maps import _Ints, _Map

def opt_shard_size(dev_matrix: _Ints, tensor_map: _Map, size: SupportsIndex) -> int: ...
def opt_shard_layout(
    dev_matrix: _Ints, tensor_map: _Map, step: SupportsIndex, size: SupportsIndex, shape: _Ints
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]: ...
