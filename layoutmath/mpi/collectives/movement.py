"""The collectives that move arrays unchanged. Headers go first, so that receivers need not know what is coming.

Each of the four functions for `entries.move` exchanges the headers, and returns what is then left to do.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from layoutmath.core.checks import as_ints
from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import algorithms, buckets, headers
from layoutmath.mpi.engine.arguments import read_axis, read_rank
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.plain_values import DEVICES, PLAIN_VALUES
from layoutmath.mpi.engine.steps import Region, Spec, Step, Vector, slab, whole
from layoutmath.mpi.engine.trees import describe, flatten, match, names

_ALL_TO_ALL = Call("all_to_all")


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
            yield algorithms.direct(root, {root: regions}, {root: _wholes(len(inputs), outputs)})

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
            targets = _outputs_of_each(texts, out, own)
            return Agreed(exchange, arrays, targets, lambda _, results: _assemble_each(texts, results))
        targets = own if out is None else match(header.structure, out, "out")
    return Agreed(exchange, arrays, targets, lambda _, results: header.assemble(results))


def _build_gather(
    engine: Engine, call: Call, texts: Sequence[bytes], root: int | None, axis: int | None, rule: buckets.Rule
) -> Exchange:
    rank, pieces = engine.rank, [headers.decode(text).specs("x") for text in texts]
    inputs, own = pieces[rank], _wholes(0, pieces[rank])
    if axis is None:
        outputs, blocks = _lay_out(texts, "out", len(inputs))
    else:
        outputs, blocks = _join(pieces, names(headers.decode(texts[rank]).structure, "out"), axis)
    if root is not None:
        step = algorithms.direct(rank, {root: own}, dict(enumerate(blocks)) if rank == root else {})
        return Exchange(engine, call, inputs, outputs if rank == root else [], [step])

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
            if not same_ndim or buckets.resized(spec, "", dim, 0) != buckets.resized(first, "", dim, 0):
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


def all_to_all(engine: Engine, x: Any, out: Any) -> Agreed:
    with engine.checking("all_to_all"):
        sent, arrays, own = _read_each(x, engine.size)
    texts = headers.all_to_all(engine, _ALL_TO_ALL, sent)
    with engine.checking("all_to_all"):
        key = (_ALL_TO_ALL, sent, texts)
        exchange = engine.cache.get(key)
        if exchange is None:
            inputs, sends = _lay_out(sent, "x", 0)
            outputs, receives = _lay_out(texts, "out", len(inputs))
            step = algorithms.direct(engine.rank, dict(enumerate(sends)), dict(enumerate(receives)))
            exchange = engine.remember(key, Exchange(engine, _ALL_TO_ALL, inputs, outputs, [step]))
        targets = _outputs_of_each(texts, out, own)
    return Agreed(exchange, arrays, targets, lambda _, results: _assemble_each(texts, results))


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


def _read_scattered(x: Any, size: int, axis: Any, counts: Any) -> headers.Outgoing:
    """A line of JSON for the axis and the counts, null for a list; then the header of the array or of each piece."""
    if isinstance(x, list | tuple):
        if counts is not None or read_axis(axis):
            raise LayoutError("x is a list, which is divided already; axis and counts are for one array")
        texts, arrays, devices = _read_each(x, size)
        return headers.Outgoing(b"\n".join([b"null", *texts]), arrays, devices)
    if flatten(x, "x")[0] is not None or type(x) in DEVICES:
        raise TypeError(f"x must be an array, or a list with an entry for each rank, not {type(x).__name__}")
    outgoing = headers.read(x, "x")
    shares = json.dumps([read_axis(axis), None if counts is None else as_ints(counts, "counts")])
    return outgoing._replace(header=shares.encode() + b"\n" + outgoing.header)


def _build_scatter(engine: Engine, call: Call, text: bytes, root: int) -> tuple[headers.Header, Exchange]:
    rank, (first_line, *texts) = engine.rank, text.split(b"\n")
    if first_line == b"null":
        header = headers.decode(texts[rank])
        inputs, pieces = _lay_out(texts, "x", 0) if rank == root else ([], [])
        outputs = header.specs("out")
    else:
        header, (axis, counts) = headers.decode(texts[0]), json.loads(first_line)
        (spec,) = header.specs("x")
        axis = buckets.find_axis(spec, axis)
        shares = buckets.divide(spec, axis, engine.size, counts)
        inputs, pieces = ([spec], [[slab(0, spec, axis, *share)] for share in shares]) if rank == root else ([], [])
        outputs = [buckets.resized(spec, "out", axis, shares[rank][1])]
    step = algorithms.direct(rank, dict(enumerate(pieces)), {root: _wholes(len(inputs), outputs)})
    return header, Exchange(engine, call, inputs, outputs, [step])


def _wholes(first_buffer: int, specs: Sequence[Spec]) -> list[Region]:
    return [whole(buffer, spec) for buffer, spec in enumerate(specs, first_buffer)]


# Lists with an entry for each rank


def _entries(x: Any, name: str, size: int) -> Sequence[Any]:
    if not isinstance(x, list | tuple):
        raise TypeError(f"{name} must be a list with an entry for each rank, not {type(x).__name__}")
    if len(x) != size:
        raise LayoutError(f"{name} has length {len(x)}, but must have an entry for each of {size} ranks")
    return x


def _read_each(x: Any, size: int) -> tuple[tuple[bytes, ...], list[Any], list[Any]]:
    texts, arrays, devices = [], [], []
    for rank, entry in enumerate(_entries(x, "x", size)):
        outgoing = headers.read(entry, f"x[{rank}]")
        texts.append(outgoing.header)
        arrays += outgoing.operands
        devices += outgoing.devices
    return tuple(texts), arrays, devices


def _lay_out(texts: Sequence[bytes], name: str, first_buffer: int) -> tuple[list[Spec], list[list[Region]]]:
    """A buffer for every array of every rank's header, and each rank's regions."""
    specs: list[Spec] = []
    regions = []
    for rank, text in enumerate(texts):
        its_specs = headers.decode(text).specs(f"{name}[{rank}]")
        regions.append(_wholes(first_buffer + len(specs), its_specs))
        specs += its_specs
    return specs, regions


def _outputs_of_each(texts: Sequence[bytes], out: Any, own: Sequence[Any]) -> list[Any]:
    entries = [None] * len(texts) if out is None else _entries(out, "out", len(texts))
    targets = []
    for rank, (text, entry) in enumerate(zip(texts, entries, strict=True)):
        if entry is None and out is not None:
            raise TypeError(f"out[{rank}] must be an array, not None")
        targets += headers.decode(text).outputs(entry, f"out[{rank}]", own)
    return targets


def _assemble_each(texts: Sequence[bytes], arrays: list[Any]) -> list[Any]:
    results, start = [], 0
    for header in map(headers.decode, texts):
        results.append(header.assemble(arrays[start : start + len(header.shapes)]))
        start += len(header.shapes)
    return results
