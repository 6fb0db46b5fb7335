"""Put together what each rank's files hold, by a scheme, and refuse whatever does not add up."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from layoutmath.checkpoint import shapes
from layoutmath.checkpoint.copies import every_group
from layoutmath.checkpoint.parsing import as_shape, blame, listing, same_value
from layoutmath.checkpoint.sharding.base import Sharding, check_shape
from layoutmath.checkpoint.stored import Checkpoint, Contents, Holding, Opaque, Shape, Stored, Tensor
from layoutmath.errors import LayoutError

PER_RANK_STATE = "per-rank state cannot be resharded: give it a layout with --from, or leave it out with --skip"

Found = dict[int, tuple[str, Stored]]  # for each rank that has a tensor, its name there and its shard


def assemble(
    path: Path, form: str, ranks: Mapping[int, Contents], scheme: Sharding, wanted: Callable[[str], bool], partial: bool
) -> Checkpoint:
    """With `partial`, ranks and shards may be missing: whoever needs one will say so."""
    scheme.meet({name for contents in ranks.values() for name in contents.tensors})
    count = scheme.ranks or 1
    if max(ranks) >= count:
        raise LayoutError(f"{path} has rank {max(ranks)}, but {scheme.label} is for {count} ranks")
    missing = [rank for rank in range(count) if rank not in ranks]
    checkpoint = Checkpoint(path, form, {}, _values(path, ranks, wanted), scheme.ranks, _missing_ranks=missing)

    by_name = _by_name(ranks, scheme, wanted)
    strays: list[str] = []
    for name, found in by_name.items():
        with blame(f"{path}: tensor {name!r}"):
            stated = next((ranks[r].shapes[own] for r, (own, _) in found.items() if own in ranks[r].shapes), None)
            if wanted(name) and (tensor := _tensor(name, found, stated, scheme, strays)):
                checkpoint.tensors[name] = tensor
    if strays:
        warnings.warn(f"{path}: ignoring {listing(strays)} on ranks of stages that do not own it", stacklevel=2)
    if not partial:
        _check_coverage(checkpoint)
    if partial and missing:
        scheme.check_partial(ranks.keys())
    else:
        scheme.check_complete(by_name)
    checkpoint._missing_names = scheme.absent(by_name, wanted)
    return checkpoint


def _by_name(ranks: Mapping[int, Contents], scheme: Sharding, wanted: Callable[[str], bool]) -> dict[str, Found]:
    by_name: dict[str, Found] = {}
    for rank, contents in ranks.items():
        for stored_name, stored in contents.tensors.items():
            try:
                name = scheme.identify(stored_name, len(contents.shapes.get(stored_name, stored.shape)), rank)
            except LayoutError as error:
                if not wanted(stored_name):
                    continue
                raise LayoutError(f"{stored.path}: tensor {stored_name!r}: {scheme.label}: {error}") from None
            by_name.setdefault(name, {})[rank] = stored_name, stored
    return by_name


def _values(path: Path, ranks: Mapping[int, Contents], wanted: Callable[[str], bool]) -> dict[str, object]:
    values: dict[str, object] = {}
    for rank, contents in ranks.items():
        for name in filter(wanted, contents.values):
            value = contents.values[name]
            if not same_value(values.setdefault(name, value), value):
                raise LayoutError(f"{path}: the value {name!r} is different on rank {rank}; {PER_RANK_STATE}")
    return values


def _tensor(name: str, found: Found, stated: Shape | None, scheme: Sharding, strays: list[str]) -> Tensor | None:
    """`stated` is the whole shape, with the dims in the shards' order, if the ranks gave it."""
    ndim = max(len(stored.shape) for _, stored in found.values()) if stated is None else len(stated)
    placements = scheme.place(name, ndim)
    if not placements:
        return None
    if stated is not None:
        for placement in placements:
            check_shape(placement, stated)
        placements = [placement._replace(declared=stated) for placement in placements]
    holdings = [
        Holding(placement, {rank: stored for rank, (_, stored) in found.items() if rank in placement.layout.mesh})
        for placement in placements
    ]
    if outside := found.keys() - {rank for holding in holdings for rank in holding.shards}:
        if not scheme.for_mindspore or len(outside) == len(found):
            raise LayoutError(f"rank {min(outside)} has it, but is not in its layout by {scheme.label}")
        strays.append(name)

    fullest = max(holdings, key=lambda holding: len(holding.shards) / holding.placement.layout.mesh.size)
    first = next(iter(fullest.shards.values()))
    for placement, shards in holdings:
        for stored in shards.values():
            if stored.dtype != first.dtype or (placement.assumed and stored.shape != first.shape):
                raise LayoutError(
                    f"it is {first.dtype.name} {first.shape} in {first.path}, but {stored.dtype.name} {stored.shape}"
                    f" in {stored.path}" + f"; {PER_RANK_STATE}" * placement.assumed
                )
    shape = as_shape(shapes.whole_shape(*fullest), "its whole shape")
    for placement, shards in holdings:
        check_shape(placement, placement.transposed(shape))
        shapes.check_shards(placement, shape, shards)
    return Tensor(name, shape, first.dtype, tuple(holdings))


def first_gap(tensor: Tensor, holding: Holding) -> int | None:
    """A rank whose shard has elements, and is in no file."""
    layout, shape = holding.placement.layout, holding.placement.transposed(tensor.shape)
    if len(holding.shards) < layout.mesh.size and 0 not in shape:
        for group in every_group(shape, layout):
            if not any(rank in holding.shards for rank in group) and layout.pieces(shape, group[0]):
                return group[0]
    return None


def describe_gap(checkpoint: Checkpoint, tensor: Tensor, rank: int) -> str:
    placement = tensor._holdings[0].placement
    layout, shape = placement.layout, placement.transposed(tensor.shape)
    missing = sorted({*layout.copies(shape, rank)} & {*checkpoint._missing_ranks})  # any of them may have kept it
    why = f"rank_{missing[0]} is missing" if missing else f"rank_{rank} lacks it"
    if missing[1:]:
        why += f", as is rank {listing(missing[1:])}"
    where = shapes.describe_shard(layout, shape, rank)
    return f"{checkpoint.path}: no file holds {where} of tensor {tensor.name!r}: {why}"


def _check_coverage(checkpoint: Checkpoint) -> None:
    gaps = {}
    for tensor in checkpoint.tensors.values():
        ranks = [rank for holding in tensor._holdings if (rank := first_gap(tensor, holding)) is not None]
        if len(ranks) == len(tensor._holdings):
            gaps[tensor.name] = ranks[0]
    if gaps:
        first, *others = gaps
        more = f"; there are also gaps in {listing(others)}" if others else ""
        raise LayoutError(describe_gap(checkpoint, checkpoint.tensors[first], gaps[first]) + more)
    if checkpoint._missing_ranks:
        raise LayoutError(f"{checkpoint.path} has no files for rank {listing(checkpoint._missing_ranks)}")


def check_state(checkpoint: Checkpoint) -> None:
    for name, value in checkpoint.values.items():
        if isinstance(value, Opaque) and value.state:
            raise LayoutError(
                f"{checkpoint.path}: {name!r} is {value.what}, per-rank state that cannot be resharded;"
                " leave it out with --skip"
            )
