"""Choose which rank takes which place in the target, so that as much as possible is already there."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.core.plan import Plan, plan
from layoutmath.errors import LayoutError
from layoutmath.models.tables import Layouts, Shapes, naming, read_table

MAX_RANKS = 16384  # the table of savings has an entry for each pair: 2 GiB
MAX_BYTES = 1 << 62

Runs: TypeAlias = tuple[tuple[int, int], ...]
Block: TypeAlias = tuple[Runs, ...]  # every combination of the runs of each dim
Table: TypeAlias = NDArray[np.int64]


class Relabelling(NamedTuple):
    """The best order of the target's ranks: `ranks[r]` takes the place that rank `r` had.

    `moved` is what then crosses between ranks, and `saved` is how much less that is than before: elements for
    `relabel`, and bytes for `relabel_model`.

    >>> import layoutmath as lm
    >>> from layoutmath.models import relabel
    >>> src, dst = (lm.Layout(lm.Mesh({"tp": 2}, ranks=ranks), ("tp",)) for ranks in ([0, 1], [1, 0]))
    >>> relabel((8,), src, dst)
    Relabelling(ranks={0: 1, 1: 0}, moved=0, saved=8)
    """

    ranks: dict[int, int]
    moved: int
    saved: int

    def apply(self, layout: Layout) -> Layout:
        """A target layout, or any other on the same ranks, with its ranks in the new order.

        >>> import layoutmath as lm
        >>> from layoutmath.models import Relabelling
        >>> Relabelling({0: 1, 1: 0}, 0, 8).apply(lm.Layout(lm.Mesh({"tp": 2}), ("tp",))).slices((8,), 0)
        (slice(4, 8, None),)
        """
        if not isinstance(layout, Layout):
            raise TypeError(f"layout must be a Layout, not {type(layout).__name__} {layout!r:.80}")
        ranks = [self.ranks.get(rank, rank) for rank in layout.mesh.ranks]
        return layout.replace(mesh=Mesh(layout.mesh.axes, ranks=ranks))


def relabel(shape: Sequence[int], src: Layout, dst: Layout, *, axes: Sequence[int] | None = None) -> Relabelling:
    """The order of the ranks of `dst` in which a plan from `src` moves the fewest elements. It needs SciPy.

    Of equally good orders, it is one that leaves the most ranks in their places. `axes` is as for `layoutmath.plan`.

    >>> import layoutmath as lm
    >>> from layoutmath.models import relabel
    >>> mesh = lm.Mesh({"dp": 2, "tp": 2})
    >>> src, dst = lm.Layout(mesh, ("dp", "tp")), lm.Layout(mesh, ("tp", "dp"))
    >>> best = relabel((4, 4), src, dst)
    >>> best.ranks, lm.plan((4, 4), src, best.apply(dst)).moved
    ({0: 0, 1: 2, 2: 1, 3: 3}, 0)
    """
    return _assign([(plan(shape, src, dst, axes=axes), axes, 1)])


def relabel_model(
    shapes: Shapes, dtypes: Any, src: Layouts, dst: Layouts, *, axes: Mapping[str, Sequence[int]] | None = None
) -> Relabelling:
    """The one order of the target's ranks in which a whole model moves the fewest bytes. It needs SciPy.

    The arguments are those of `plan_model`.

    >>> import layoutmath as lm
    >>> from layoutmath.models import relabel_model
    >>> first, second = (lm.Layout(lm.Mesh({}, ranks=[rank])) for rank in (0, 1))
    >>> relabel_model({"big": (9,), "small": (2,)}, "float32", first, {"big": second, "small": first})
    Relabelling(ranks={0: 1, 1: 0}, moved=8, saved=28)
    """
    table = read_table(shapes, dtypes, {"src": src, "dst": dst}, axes)
    counts = Counter(table.kind_of)
    moves = []
    for number, kind in enumerate(table.kinds):
        with naming(table.examples[number]):
            made = plan(kind.shape, *kind.layouts, axes=kind.axes)
        moves.append((made, kind.axes, counts[number] * kind.dtype.itemsize))
    return _assign(moves)


def _assign(moves: Sequence[tuple[Plan, Sequence[int] | None, int]]) -> Relabelling:
    """Solve for plans, each with its order of dims and the weight of one of its elements."""
    try:
        from scipy.optimize import linear_sum_assignment  # type: ignore[import-untyped, unused-ignore]
    except ImportError as error:
        raise ImportError("relabelling needs SciPy; pip install scipy") from error
    if any(move.src.partial or move.dst.partial or move.dst._halos for move, _, _ in moves):
        raise LayoutError("relabelling counts neither partial values nor ghost cells; pass layouts without them")
    meshes = {move.dst.mesh for move, _, _ in moves}
    ranks = sorted({rank for mesh in meshes for rank in mesh.ranks[: MAX_RANKS + 1]})
    if len(ranks) > MAX_RANKS:
        raise LayoutError(f"dst has more than {MAX_RANKS:,} ranks, which is the limit; relabel one stage at a time")
    if sum(prod(move.shape) * weight for move, _, weight in moves) > MAX_BYTES:
        raise LayoutError("the tensors together pass the limit of 2**62 bytes")

    kept = np.zeros((len(ranks), len(ranks)), np.int64)  # [place, rank]: what the rank has of what the place needs
    needed = 0
    for move, axes, weight in moves:
        places, wanted = _blocks(move.dst, move.dst_shape, ranks)
        owners, held = _blocks(move.src, move.shape, ranks)
        needed += weight * sum(prod(sum(stop - start for start, stop in runs) for runs in block) for block in wanted)
        if wanted and held:
            common = np.full((len(wanted), len(held)), weight, np.int64)
            for dim, src_dim in enumerate(range(len(move.shape)) if axes is None else axes):
                common *= _overlaps([block[dim] for block in wanted], [block[src_dim] for block in held])
            _add_by_rank(kept, common, places, owners)

    # Together the bonuses for staying are worth less than one element, so they only break ties.
    gain = kept.astype(np.float64)
    gain[np.diag_indices(len(ranks))] += 1 / (len(ranks) + 1)
    order = linear_sum_assignment(gain, maximize=True)[1]
    before, after = sum(kept.diagonal().tolist()), sum(kept[np.arange(len(ranks)), order].tolist())
    if after <= before:
        order, after = range(len(ranks)), before
    return Relabelling({ranks[place]: ranks[rank] for place, rank in enumerate(order)}, needed - after, after - before)


def _blocks(layout: Layout, shape: tuple[int, ...], ranks: Sequence[int]) -> tuple[list[int], list[Block]]:
    """The shards of `ranks` as disjoint blocks, and for each block the place of its rank in `ranks`."""
    owners: list[int] = []
    blocks: list[Block] = []
    mesh, is_flat = layout.mesh, layout.flat is not None
    for owner, rank in enumerate(ranks):
        if rank not in mesh or 0 in layout.local_shape(shape, rank):
            continue
        if is_flat:
            pieces = layout.pieces(shape, rank)
            blocks += [tuple(((part.start, part.stop),) for part in piece.slices) for piece in pieces]
        else:
            blocks.append(tuple(map(tuple, layout.runs(shape, rank))))
        owners += [owner] * (len(blocks) - len(owners))
    return owners, blocks


def _overlaps(ours: Sequence[Runs], theirs: Sequence[Runs]) -> Table:
    """How many indices each of `ours` has in common with each of `theirs`. Most are equal, and are worked out once."""
    rows, columns = ({runs: number for number, runs in enumerate(dict.fromkeys(side))} for side in (ours, theirs))
    edges = np.array([run for runs in columns for run in runs], np.int64).reshape(-1, 2)
    column_of = np.repeat(np.arange(len(columns)), [len(runs) for runs in columns])
    table = np.zeros((len(rows), len(columns)), np.int64)
    for runs, row in rows.items():
        if runs:
            # `below` counts the row's indices that are less than each edge.
            starts, stops = np.array(sorted(runs), np.int64).T
            last = np.maximum(np.searchsorted(starts, edges, side="right") - 1, 0)
            below = np.cumsum(stops - starts)[last] - (stops[last] - np.clip(edges, starts[last], stops[last]))
            np.add.at(table[row], column_of, below[:, 1] - below[:, 0])
    return table[np.ix_([rows[runs] for runs in ours], [columns[runs] for runs in theirs])]


def _add_by_rank(kept: Table, common: Table, places: Sequence[int], owners: Sequence[int]) -> None:
    """Add a table of blocks to the table of ranks. A rank's blocks are neighbours."""
    rows, row_starts = np.unique(places, return_index=True)
    columns, column_starts = np.unique(owners, return_index=True)
    if common.shape != (len(rows), len(columns)):
        common = np.add.reduceat(np.add.reduceat(common, row_starts, axis=0), column_starts, axis=1)
    kept[np.ix_(rows, columns)] += common
