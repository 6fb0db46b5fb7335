"""The collectives that move arrays unchanged. Headers go first, so that receivers need not know what is coming.

Each function for `entries.move`, like `rank_lists.all_to_all`, exchanges the headers, and returns what is left to do.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from layoutmath.core.checks import as_ints
from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import algorithms, buckets, headers, rank_lists, rooted
from layoutmath.mpi.engine.arguments import read_axis, read_rank
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.plain_values import DEVICES, PLAIN_VALUES
from layoutmath.mpi.engine.steps import Region, Spec, Step, Vector, direct, slab, whole
from layoutmath.mpi.engine.trees import describe, flatten, match, names


class Agreed(NamedTuple):
    """`assemble(x, the new leaves)` is the result of a call without `out`. It is None on a rank that gets none."""

    exchange: Exchange
    inputs: list[Any]
    outputs: list[Any]  # the leaves of `out`, or else the devices for new ones
    assemble: Callable[[Any, list[Any]], Any] | None


def broadcast(engine: Engine, x: Any, out: Any, root: Any, rule: Any) -> Agreed:
    with engine.checking("broadcast"):
        root, rule = read_rank(root, "root", engine.size), buckets.read_rule(rule, engine.bucket_mb, "broadcast")
        text, arrays, own = headers.read(x, "x") if engine.rank == root else (b"", [], [])
    call = Call("broadcast", (("root", root), ("buckets", rule)))
    text = headers.broadcast(engine, call, text, root)
    with engine.checking("broadcast"):
        header, written = headers.decode(text), engine.rank != root or out is not None
        key = (call, text, written)
        exchange = engine.cache.get(key)
        if exchange is None:
            inputs = header.specs("x") if engine.rank == root else []
            outputs = header.specs("out") if written else []
            exchange = engine.remember(key, build_broadcast(engine, call, inputs, outputs, root, rule))
        targets = header.outputs(out, "out", own) if written else []
    return Agreed(exchange, arrays, targets, lambda x, results: header.assemble(results) if written else x)


def build_broadcast(
    engine: Engine, call: Call, inputs: Sequence[Spec], outputs: Sequence[Spec], root: int, rule: buckets.Rule
) -> Exchange:
    """Only the root has inputs. It may do without outputs."""
    specs = inputs or outputs
    regions = _wholes(0, specs)

    def steps() -> Iterator[Step]:
        for bucket in buckets.fill(rule, [spec.nbytes for spec in specs]):
            yield from algorithms.broadcast(engine.routes, engine.rank, root, Vector(regions[i] for i in bucket))
        if inputs and outputs:
            yield direct(root, {root: regions}, {root: _wholes(len(inputs), outputs)})

    return Exchange(engine, call, inputs, outputs, steps(), in_place=bool(outputs))


def gather(engine: Engine, x: Any, out: Any, name: str, root: Any, axis: Any, rule: Any) -> Agreed:
    """`gather`, or `all_gather`, which ignores `root`."""
    with engine.checking(name):
        axis = None if axis is None else read_axis(axis)
        root = read_rank(root, "root", engine.size) if name == "gather" else None
        rule = buckets.read_rule(rule, engine.bucket_mb, "all_gather")
        text, arrays, own = headers.read(x, "x")
        header = headers.decode(text)
        if axis is not None and any(device is not None and device.library is PLAIN_VALUES for device in own):
            raise TypeError("x has Python values, which cannot be joined along an axis; leave axis out to get a list")
    call = Call(name, (("x", describe(header.structure)), ("root", root), ("axis", axis), ("buckets", rule)))
    texts = headers.all_gather(engine, call, text)
    with engine.checking(name):
        key = (call, texts)
        exchange = engine.cache.get(key) or engine.remember(key, _build_gather(engine, call, texts, root, axis, rule))
        if root not in (None, engine.rank):
            return Agreed(exchange, arrays, [], None)
        if axis is None:
            coming = rank_lists.decode_each(texts)
            targets = rank_lists.outputs_of_each(coming, out, own)
            return Agreed(exchange, arrays, targets, lambda _, results: rank_lists.assemble_each(coming, results))
        targets = own if out is None else match(header.structure, out, "out")
    return Agreed(exchange, arrays, targets, lambda _, results: header.assemble(results))


def _build_gather(
    engine: Engine, call: Call, texts: Sequence[bytes], root: int | None, axis: int | None, rule: buckets.Rule
) -> Exchange:
    rank, pieces = engine.rank, [headers.decode(text).specs("x") for text in texts]
    inputs, own = pieces[rank], _wholes(0, pieces[rank])
    if axis is None:
        outputs, by_rank = rank_lists.lay_out(rank_lists.decode_each(texts), "out", len(inputs))
        blocks = list(by_rank.values())
    else:
        outputs, blocks = _join(pieces, names(headers.decode(texts[rank]).structure, "out"), axis)
    if root is not None:
        tree = rooted.gather(engine.routes, rank, root, list(map(_count_bytes, pieces)), own, blocks)
        return Exchange(engine, call, inputs, outputs if rank == root else [], tree)

    def steps() -> Iterator[Step]:
        for bucket in buckets.fill(rule, [sum(spec.nbytes for spec in specs) for specs in zip(*pieces, strict=True)]):
            part = slice(bucket.start, bucket.stop)
            yield from algorithms.all_gather(engine.routes, rank, own[part], [regions[part] for regions in blocks])

    return Exchange(engine, call, inputs, outputs, steps())


def _join(pieces: list[list[Spec]], outs: list[str], axis: int) -> tuple[list[Spec], list[list[Region]]]:
    """Each array joined over the ranks, and where each rank's pieces go in those."""
    outputs: list[Spec] = []
    blocks: list[list[Region]] = [[] for _ in pieces]
    for specs, out in zip(zip(*pieces, strict=True), outs, strict=True):
        first, dim = specs[0], buckets.find_axis(specs[0], axis)
        for rank, spec in enumerate(specs):
            same_ndim = len(spec.shape) == len(first.shape)
            if not same_ndim or _across(spec, dim) != _across(first, dim):
                raise LayoutError(
                    f"{spec.name} is {spec.dtype} of shape {spec.shape} on rank {rank} but {first.dtype} of shape "
                    f"{first.shape} on rank 0; to be joined, they may differ only in their length along axis {axis}"
                )
        starts = [0, *accumulate(spec.shape[dim] for spec in specs)]
        joined = buckets.resized(first, out, dim, starts[-1])
        for regions, start, spec in zip(blocks, starts, specs, strict=False):
            regions.append(slab(len(outs) + len(outputs), joined, dim, start, spec.shape[dim]))
        outputs.append(joined)
    return outputs, blocks


def _across(spec: Spec, dim: int) -> Any:
    """All that an array must share with those that it is joined to along `dim`."""
    return spec.dtype, spec.shape[:dim], spec.shape[dim + 1 :]


def scatter(engine: Engine, x: Any, out: Any, root: Any, axis: Any, counts: Any) -> Agreed:
    with engine.checking("scatter"):
        root = read_rank(root, "root", engine.size)
        text, arrays, own = _read_scattered(x, engine.size, axis, counts) if engine.rank == root else (b"", [], [])
    call = Call("scatter", (("root", root),))
    text = headers.broadcast(engine, call, text, root)
    with engine.checking("scatter"):
        key = (call, text)
        header, exchange = engine.cache.get(key) or engine.remember(key, _build_scatter(engine, call, text, root))
        if counts is not None and engine.rank != root:
            _check_counts(list(as_ints(counts, "counts")), text)
        targets = header.outputs(out, "out", own)
    return Agreed(exchange, arrays, targets, lambda _, results: header.assemble(results))


def _check_counts(counts: list[int], text: bytes) -> None:
    _, given = json.loads(text.partition(b"\n")[0]) or (None, None)
    if counts != given:
        raise LayoutError(f"counts is {counts!r:.160}, but {given!r:.160} on the root; pass the root's, or none")


def _read_scattered(x: Any, size: int, axis: Any, counts: Any) -> tuple[bytes, list[Any], list[Any]]:
    """A line of JSON for the axis and the counts, null for a list; then the header of the array or of each piece."""
    if isinstance(x, list | tuple):
        if counts is not None or read_axis(axis):
            raise LayoutError("x is a list, which is divided already; axis and counts are for one array")
        texts, arrays, devices = rank_lists.read_each(x, size)
        return b"\n".join([b"null", *texts]), arrays, devices
    if flatten(x, "x")[0] is not None or type(x) in DEVICES:
        raise TypeError(f"x must be an array, or a list with an entry for each rank, not {type(x).__name__}")
    text, arrays, devices = headers.read(x, "x")
    shares = json.dumps([read_axis(axis), None if counts is None else as_ints(counts, "counts")])
    return shares.encode() + b"\n" + text, arrays, devices


def _build_scatter(engine: Engine, call: Call, text: bytes, root: int) -> tuple[headers.Header, Exchange]:
    rank, (first_line, *texts) = engine.rank, text.split(b"\n")
    if first_line == b"null":
        coming = rank_lists.decode_each(texts)
        header, outputs = coming[rank], [each.specs("out") for each in coming]
        inputs, by_rank = rank_lists.lay_out(coming, "x", 0) if rank == root else ([], {})
        blocks = list(by_rank.values())
    else:
        header, (axis, counts) = headers.decode(texts[0]), json.loads(first_line)
        (spec,) = header.specs("x")
        axis = buckets.find_axis(spec, axis)
        shares = buckets.divide(spec, axis, engine.size, counts)
        inputs, blocks = ([spec], [[slab(0, spec, axis, *share)] for share in shares]) if rank == root else ([], [])
        outputs = [[buckets.resized(spec, "out", axis, length)] for _, length in shares]
    own = _wholes(len(inputs), outputs[rank])
    tree = rooted.scatter(engine.routes, rank, root, list(map(_count_bytes, outputs)), own, blocks)
    return header, Exchange(engine, call, inputs, outputs[rank], tree)


def _count_bytes(specs: Sequence[Spec]) -> int:
    return sum(spec.nbytes for spec in specs)


def _wholes(first_buffer: int, specs: Sequence[Spec]) -> list[Region]:
    return [whole(buffer, spec) for buffer, spec in enumerate(specs, first_buffer)]
