"""Collectives on the copies of a layout: from the keepers back to all, and all shards to one whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.models.plans import Shard
from layoutmath.models.replicas import primaries_of
from layoutmath.models.tables import Table, read_table
from layoutmath.mpi import algorithms, model, resharding
from layoutmath.mpi.arguments import read_rank
from layoutmath.mpi.calls import Call
from layoutmath.mpi.exchange import Engine, Exchange
from layoutmath.mpi.steps import Span, Spec, whole


class _Broadcast(NamedTuple):
    exchange: Exchange
    kept: list[Shard]
    held: list[Shard]


def broadcast(engine: Engine, shards: Any, out: Any, shapes: Any, dtypes: Any, layouts: Any) -> Any:
    with engine.checking("broadcast_copies"):
        table = read_table(shapes, dtypes, {"layouts": layouts})
        key = "broadcast_copies", table.digest()
        exchange, kept, held = engine.cache.get(key) or engine.remember(key, _build_broadcast(engine, table))
        if isinstance(shards, Mapping):
            unread = {shard.name for shard in held} - {shard.name for shard in kept}
            shards = {name: value for name, value in shards.items() if name not in unread}
    return model.run_by_name(exchange, table.names, kept, held, shards, out, model.result_model(dtypes))


def _build_broadcast(engine: Engine, table: Table) -> _Broadcast:
    """Each shard spreads through its group by doubling: in round `k`, whoever has it passes it `2**k` places on.

    The distance does not depend on where the keeper stands, so a round costs a rank one stream for each of its groups.
    """
    model.check_meshes(engine, table, ("layouts",))
    rank, count, keepers = engine.rank, len(table.names), primaries_of(table)
    groups = [kind.layouts[0].copies(kind.shape, rank) if rank in kind.layouts[0].mesh else () for kind in table.kinds]
    round_count = (max(map(len, groups), default=1) - 1).bit_length()
    rounds: list[tuple[dict[int, list[Span]], dict[int, list[Span]]]] = [({}, {}) for _ in range(round_count)]
    own_copies: tuple[dict[int, list[Span]], dict[int, list[Span]]] = {rank: []}, {rank: []}
    inputs: list[Spec | str] = ["this rank does not keep it"] * count
    outputs: list[Spec | str] = ["this rank does not hold it"] * count
    kept, held = [], []
    for tensor, (name, number) in enumerate(zip(table.names, table.kind_of, strict=True)):
        kind, group = table.kinds[number], groups[number]
        if not group:
            continue
        held.append(shard := Shard(tensor, name, kind.layouts[0].local_shape(kind.shape, rank), kind.dtype))
        outputs[tensor] = spec = Spec(f"out[{name!r}]", shard.shape, shard.dtype)
        span = whole(count + tensor, spec)
        (keeper,) = set(group).intersection(keepers[name])
        if keeper == rank:
            kept.append(shard)
            inputs[tensor] = spec._replace(name=f"shards[{name!r}]")
            own_copies[1][rank].append(span)
            own_copies[0][rank].append(span := whole(tensor, spec))
        place = group.index(rank)
        past_keeper = (place - group.index(keeper)) % len(group)
        for bit, (sends, receives) in enumerate(rounds):
            distance = 1 << bit
            if past_keeper < distance and past_keeper + distance < len(group):
                sends.setdefault(group[(place + distance) % len(group)], []).append(span)
            elif distance <= past_keeper < 2 * distance:
                receives.setdefault(group[place - distance], []).append(span)
    steps = [algorithms.direct(rank, sends, receives) for sends, receives in [*rounds, own_copies]]
    call = Call("broadcast_copies", model.table_fields(table))
    return _Broadcast(Exchange(engine, call, inputs, outputs, steps, in_place=True), kept, held)


def gather_whole(engine: Engine, local: Any, out: Any, shape: Any, dtype: Any, layout: Any, root: Any) -> Any:
    with engine.checking("gather_whole"):
        resharding.check_layout(engine, layout, "layout")
        ranks = range(engine.size) if root is None else [read_rank(root, "root", engine.size)]
        target = Layout(Mesh({"copies": len(ranks)}, ranks=ranks))
    move = resharding.look_up(engine, local, shape, dtype, layout, target, None, None, None)
    return move(local, out=out if engine.rank in ranks else None)
