"""Collectives on the replicas of a layout: from the primaries back to all, and all shards to one whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.distributed.calls import Call
from layoutmath.distributed.model_moves import check_meshes, pick, table_fields
from layoutmath.models.plans import Shard
from layoutmath.models.replicas import primaries_of
from layoutmath.models.tables import Table, read_table
from layoutmath.mpi.collectives import entries, whole_models
from layoutmath.mpi.collectives.group import MpiGroup
from layoutmath.mpi.engine.arguments import read_rank
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.steps import Absent, Region, Spec, direct, whole


class _Broadcast(NamedTuple):
    exchange: Exchange
    primary: list[Shard]  # the shards that this rank has to pass
    held: list[Shard]


_Streams = dict[int, list[Region]]  # by peer


def broadcast(engine: Engine, shards: Any, out: Any, shapes: Any, dtypes: Any, layouts: Any) -> Any:
    with engine.checking("broadcast_copies"):
        table = read_table(shapes, dtypes, {"layouts": layouts})
        key = "broadcast_copies", table.digest()
        exchange, primary, held = engine.cache.get(key) or engine.remember(key, _build_broadcast(engine, table))
        passed, returned = [shard.name for shard in primary], [shard.name for shard in held]
        if isinstance(shards, Mapping):
            unread = set(returned) - set(passed)
            shards = {name: value for name, value in shards.items() if name not in unread}
        sources = pick(shards, passed, table.names, "shards")
        targets = None if out is None else pick(out, returned, table.names, "out")
    device = whole_models.device_for_dtypes(dtypes)
    results = whole_models.run_by_tensor(exchange, sources, targets, primary, held, device)
    return dict(zip(returned, results, strict=True)) if out is None else out


def _build_broadcast(engine: Engine, table: Table) -> _Broadcast:
    """Each shard spreads through its replicas by doubling: in round `k`, whoever has it passes it `2**k` places on.

    The distance does not depend on where the primary stands, so a round costs a rank one stream for each of its groups.
    """
    check_meshes(MpiGroup(engine), table, ("layouts",))
    rank, count, primaries = engine.rank, len(table.names), primaries_of(table)
    groups = [kind.layouts[0].copies(kind.shape, rank) if rank in kind.layouts[0].mesh else () for kind in table.kinds]
    round_count = (max(map(len, groups), default=1) - 1).bit_length()
    rounds: list[tuple[_Streams, _Streams]] = [({}, {}) for _ in range(round_count)]
    own_sources: list[Region] = []
    own_targets: list[Region] = []
    inputs: list[Spec | Absent] = [Absent("this rank does not keep it")] * count
    outputs: list[Spec | Absent] = [Absent("this rank does not hold it")] * count
    as_primary, held = [], []
    for tensor, (name, number) in enumerate(zip(table.names, table.kind_of, strict=True)):
        kind, group = table.kinds[number], groups[number]
        if not group:
            continue
        shard = Shard(tensor, name, kind.layouts[0].local_shape(kind.shape, rank), kind.dtype)
        held.append(shard)
        outputs[tensor] = spec = Spec(f"out[{name!r}]", shard.shape, shard.dtype)
        region = whole(count + tensor, spec)
        (primary,) = set(group).intersection(primaries[name])
        if primary == rank:
            as_primary.append(shard)
            inputs[tensor] = spec.named(f"shards[{name!r}]")
            own_targets.append(region)
            region = whole(tensor, spec)
            own_sources.append(region)
        place = group.index(rank)
        past_primary = (place - group.index(primary)) % len(group)
        for bit, (sends, receives) in enumerate(rounds):
            distance = 1 << bit
            if past_primary < distance and past_primary + distance < len(group):
                sends.setdefault(group[(place + distance) % len(group)], []).append(region)
            elif distance <= past_primary < 2 * distance:
                receives.setdefault(group[place - distance], []).append(region)
    steps = [direct(rank, sends, receives) for sends, receives in rounds]
    steps.append(direct(rank, {rank: own_sources}, {rank: own_targets}))
    call = Call("broadcast_copies", table_fields(table))
    return _Broadcast(Exchange(engine, call, inputs, outputs, steps, in_place=True), as_primary, held)


def gather_whole(engine: Engine, local: Any, out: Any, shape: Any, dtype: Any, layout: Any, root: Any) -> Any:
    with engine.checking("gather_whole"):
        MpiGroup(engine).check_layout(layout, "layout")
        ranks = range(engine.size) if root is None else [read_rank(root, "root", engine.size)]
        target = Layout(Mesh({"copies": len(ranks)}, ranks=ranks))
    out = out if engine.rank in ranks else None
    return entries.reshard(engine, local, out, shape, dtype, layout, target, None, None, None)
