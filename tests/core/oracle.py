"""Hold the core to the reference: the same results, and the same refusals."""

import copy
import pickle
from collections import Counter, defaultdict
from math import prod

import numpy as np

import layoutmath as lm
from layoutmath import reference
from tests.strategies import Spec, marked, padded_shard, random_terms


def plain(value):
    """`value` in a form that `==` compares strictly: an array keeps its shape and dtype."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


def outcome(function, *args, **options):
    """The result of a call, or the kind of its refusal."""
    try:
        return plain(function(*args, **options))
    except (lm.LayoutError, TypeError) as error:
        return type(error)


def check_same(ours, theirs, name, *args, **options):
    """Make one call on an object of the core and on its twin, and return the outcome that they share."""
    got, want = (outcome(getattr(side, name), *args, **options) for side in (ours, theirs))
    assert got == want, f"{name}{args}: the core gives {got}, and the reference {want}"
    return got


def build_both(spec):
    """The core's object and its twin, or None if both refuse to be made."""
    ours, theirs = outcome(spec.build, lm), outcome(spec.build, reference)
    if isinstance(ours, type) or isinstance(theirs, type):
        assert ours is theirs, f"{spec}: the core gives {ours}, and the reference {theirs}"
        return None
    return ours, theirs


def twin(layout):
    """The reference's layout for one that the core made."""
    return eval(repr(layout), {name: getattr(reference, name) for name in ("Layout", "Mesh", "Cut", "Interleave")})


def check_value(value, equal):
    """`value` equals, and hashes as, `equal` and every kind of copy of itself."""
    printed = eval(repr(value), {name: getattr(lm, name) for name in lm.__all__})
    for other in (equal, printed, pickle.loads(pickle.dumps(value)), copy.deepcopy(value)):
        assert (other, hash(other), repr(other)) == (value, hash(value), repr(value))


def check_layout(shape, spec):
    """Compare everything that a layout says about `shape`. Returns whether the shape was accepted."""
    if not (pair := build_both(spec)):
        return False
    ours, theirs = pair
    assert tuple(ours.mesh.ranks) == theirs.mesh.ranks
    ranks, array = theirs.mesh.ranks, marked(shape)
    for rank in (*ranks, max(ranks) + 1):
        for name in ("local_shape", "runs", "slices", "copies"):
            check_same(ours, theirs, name, shape, rank)
        check_same(ours, theirs, "shard", array, rank)
    check_same(ours, theirs, "boxes", shape)
    if outcome(theirs.local_shape, shape, ranks[0]) is lm.LayoutError:
        assert outcome(ours.pieces, shape, ranks[0]) is lm.LayoutError
        return False

    shards = {rank: padded_shard(theirs, array, rank, np.nan) for rank in ranks}
    assert check_same(ours, theirs, "merge", shards, shape) == plain(array)
    check_same(ours, theirs, "merge", random_terms(theirs, shape), shape)
    unreduced = Spec(
        spec.name, *spec.args, **{name: value for name, value in spec.options.items() if name != "partial"}
    )
    whole_values = unreduced.build(reference)
    for rank in ranks:
        check_pieces(ours.pieces(shape, rank), array, padded_shard(whole_values, array, rank, np.nan))
    return True


def check_pieces(pieces, array, shard):
    """The pieces cover the shard's real elements, once each, and say where each one belongs."""
    found = []
    for piece in pieces:
        part = array[(*piece.slices, ...)]
        assert part.size, f"{piece} is empty"
        assert plain(piece.view(shard)) == plain(part), piece
        assert shard.ravel()[places(part.shape, piece.offset, piece.strides)].tolist() == part.ravel().tolist(), piece
        found += part.ravel().tolist()
    assert sorted(found) == sorted(shard[~np.isnan(shard)].tolist())


def places(shape, offset, strides):
    """The flat places of a strided box, in row-major order."""
    result = [offset]
    for count, stride in zip(shape, strides, strict=True):
        result = [place + i * stride for place in result for i in range(count)]
    return result


def check_plan(case, *, rotate=0, over=(), nodes=None):
    """Hold a plan to the laws that every right plan obeys. Returns it, or None if it was rightly refused."""
    src, dst = build_both(case.src), build_both(case.dst)
    if not (src and dst):
        return None
    theirs = outcome(reference.plan, case.shape, src[1], dst[1], axes=case.axes, over=over)
    ours = outcome(lm.plan, case.shape, src[0], dst[0], axes=case.axes, over=over, rotate=rotate, nodes=nodes)
    if isinstance(ours, type) or isinstance(theirs, type):
        assert ours is theirs, f"the core gives {ours}, and the reference {theirs}"
        return None

    for name in ("shape", "dst_shape", "reduce", "moved"):
        assert getattr(ours, name) == getattr(theirs, name), name
    check_both_sides_agree(ours)
    check_cost(ours, theirs)
    assert ours.terms is None or {len(terms) for terms in theirs.sources.values()} <= {ours.terms}
    check_choice_of_senders(deliveries(ours, theirs), nodes, is_even=not ours.dst._halos)
    array = marked(case.shape)
    shards = {rank: padded_shard(src[1], array, rank, np.nan) for rank in src[1].mesh.ranks}
    check_same(ours, theirs, "apply", shards)
    if ours.src.partial:
        check_same(ours, theirs, "apply", random_terms(src[1], case.shape))
    return ours


def check_cost(ours, theirs):
    sent = [[t.size for t in ours.sends(rank) if t.dst != rank] for rank in ours.src.mesh.ranks]
    received = [[t for t in ours.receives(rank) if t.src != rank] for rank in ours.dst.mesh.ranks]
    elements = max(map(sum, sent)), max(map(theirs.lacking, theirs.needs))
    assert ours.cost("int16") == (2 * elements[0], 2 * elements[1], max(map(len, sent)), max(map(len, received)))
    assert (ours.collective == lm.Collective("local")) == (theirs.moved == 0) or not prod(ours.shape)


def check_both_sides_agree(plan):
    def listed(transfers):
        return [(t.term, t.src, t.dst, t.size, t.boxes) for t in transfers]

    everything = sorted(row for rank in plan.dst.mesh.ranks for row in listed(plan.receives(rank)))
    pairs = {row[1:3] for row in everything}
    assert plan.terms is None or len(pairs) == len(everything), "two transfers join one pair of ranks"
    for rank in plan.dst.mesh.ranks:
        assert listed(plan.receives(rank)) == [row for row in everything if row[2] == rank]
    for rank in plan.src.mesh.ranks:
        assert listed(plan.sends(rank)) == [row for row in everything if row[1] == rank]


def deliveries(ours, theirs):
    """`{replicas of a term: {receiver: sender}}`, after checking that each place gets each of its terms once."""
    result = defaultdict(dict)
    cut_axes = {"rank", *(axis for cut in theirs.src.cuts for axis in cut.axes)}
    for rank, needs in theirs.needs.items():
        filled = []
        for transfer in ours.receives(rank):
            assert transfer.size == sum(prod(box.shape) for box in transfer.boxes) > 0
            for box in transfer.boxes:
                check_walks_axes(
                    box.shape, box.src_offset, box.src_strides, ours.src.local_shape(ours.shape, transfer.src)
                )
                check_walks_axes(box.shape, box.dst_offset, box.dst_strides, ours.dst.local_shape(ours.dst_shape, rank))
                sources = places(box.shape, box.src_offset, box.src_strides)
                for source, target in zip(sources, places(box.shape, box.dst_offset, box.dst_strides), strict=True):
                    terms = theirs.sources[needs[target]]
                    (term,) = [i for i, replicas in enumerate(terms) if (transfer.src, source) in replicas]
                    assert term == transfer.term or not set(ours._reduced_axes).isdisjoint(cut_axes)
                    filled.append((target, term))
                    result[tuple(terms[term])][rank] = transfer.src
        assert sorted(filled) == [(place, term) for place in needs for term in range(len(theirs.sources[needs[place]]))]
    return result


def check_walks_axes(counts, offset, strides, shard_shape):
    """Each loop of a box stays on one axis of the shard, so the box also applies to a shard with any strides."""
    last = np.array(np.unravel_index(offset, shard_shape), int)
    for count, stride in zip(counts, strides, strict=True):
        step = np.array(np.unravel_index(stride, shard_shape), int)
        assert np.count_nonzero(step) == (count > 1)
        last += (count - 1) * step
    assert (last < shard_shape).all()


def check_choice_of_senders(delivered, nodes, is_even):
    for key, senders in delivered.items():
        holders = [rank for rank, _ in key]
        for receiver, sender in senders.items():
            near = [holder for holder in holders if nodes and nodes[holder] == nodes[receiver]]
            assert sender in ([receiver] if receiver in holders else near or holders), (key, receiver, sender)
        if nodes is None and is_even:
            load = Counter(sender for receiver, sender in senders.items() if receiver not in holders)
            counts = [load[holder] for holder in holders]
            assert max(counts) - min(counts) <= 1, f"the holders {holders} send {counts}"
