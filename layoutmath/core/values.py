"""The plain records that layouts and plans hand out."""

from typing import Any, NamedTuple


class Piece(NamedTuple):
    """One box of a shard: `slices` of the tensor, found at `offset` with `strides` in the flattened shard."""

    slices: tuple[slice, ...]
    offset: int
    strides: tuple[int, ...]

    def view(self, shard: Any) -> Any:
        """This box of `shard`, in the shape that `tensor[piece.slices]` has."""


class Box(NamedTuple):
    """A strided box of a transfer. Offsets and strides count elements of the two shards in C order."""

    shape: tuple[int, ...]
    src_offset: int
    src_strides: tuple[int, ...]
    dst_offset: int
    dst_strides: tuple[int, ...]
