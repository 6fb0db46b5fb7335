"""The collectives that move arrays unchanged, on real ranks, bit for bit against the reference."""

import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given

import layoutmath as lm
from layoutmath import LayoutError
from layoutmath.reference import collectives
from tests.mpi.samples import ANY_DTYPES, assert_same, each, few, random_bits, random_shape, room_for, stored
from tests.strategies import composition, generated


def random_specs(rng, count):
    return [(random_shape(rng), rng.choice(ANY_DTYPES)) for _ in range(count)]


def made(specs, *seed):
    return [random_bits([*seed, index], *spec) for index, spec in enumerate(specs)]


def shaped(form, arrays):
    if form is dict:
        return {f"layer.{index}.weight": array for index, array in enumerate(arrays)}
    return arrays[0] if form is None else form(arrays)


def check(comm, call, x, expect, seed, **options):
    """`call` gives `expect()[rank]`, in new arrays or in `out`, or else both refuse."""
    given_x = each(lambda array: stored(array, seed + comm.rank), x)
    try:
        expected = expect()[comm.rank]
    except LayoutError:
        with pytest.raises(LayoutError):
            call(given_x, **options)
        return
    for _ in range(3):  # the third time, no headers may travel
        out = room_for(expected, seed // 4) if (seed + comm.rank) % 3 else None
        result = call(given_x, out=out, **options)
        assert_same(result, expected)
        assert out is None or result is out
    assert_same(given_x, x)


def random_broadcast(rng, size):
    specs = random_specs(rng, rng.choice((1, 2, 9)))
    return check_broadcast, rng.choice((None, list, tuple, dict)), specs, rng.randrange(size), rng.choice((None, 0.01))


def check_broadcast(comm, seed, form, specs, root, buckets):
    x = shaped(form, made(specs, seed))
    mine = x if comm.rank == root else None
    check(comm, comm.broadcast, mine, lambda: collectives.broadcast([x] * comm.size, root=root), seed, root=root)
    in_place = each(lambda array: stored(array, seed), x) if comm.rank == root else room_for(x, seed)
    assert comm.broadcast(in_place, root=root, out=in_place, buckets=buckets) is in_place
    assert_same(in_place, x)


def random_gather(rng, size):
    form = rng.choice((None, None, list, dict))
    count, axis = 1 if form is None else rng.randint(1, 3), rng.choice((None, None, 0, -1, 1))
    specs = [random_specs(rng, count) for _ in range(size)]
    if axis is not None and rng.randrange(8) < 7:
        for index in range(count):
            shape, dtype = list(random_shape(rng, rng.randint(2, 3))), specs[0][index][1]
            for its, length in zip(specs, composition(rng, shape[axis], size), strict=True):
                shape[axis] = length
                its[index] = tuple(shape), dtype
    options = rng.choice(({}, {"buckets": False}, {"root": rng.randrange(size)}))
    return check_gather, form, specs, axis, options


def check_gather(comm, seed, form, specs, axis, options):
    arrays = [made(its, seed, rank) for rank, its in enumerate(specs)]

    def expect():
        if axis is None:
            whole = collectives.all_gather([shaped(form, its) for its in arrays])[0]
        else:
            whole = shaped(form, [collectives.all_gather(pieces, axis=axis)[0] for pieces in zip(*arrays, strict=True)])
        return [whole if options.get("root", rank) == rank else None for rank in range(comm.size)]

    call = comm.gather if "root" in options else comm.all_gather
    check(comm, call, shaped(form, arrays[comm.rank]), expect, seed, axis=axis, **options)


def random_scatter(rng, size):
    if rng.randrange(3) == 0:
        return check_scatter, random_specs(rng, size), rng.randrange(size), None
    shape = random_shape(rng, rng.randint(1, 3))
    axis = rng.randrange(-1, len(shape))
    options = {"axis": axis, "counts": rng.choice((composition(rng, shape[axis], size),) * 2 + (None,))}
    return check_scatter, [(shape, rng.choice(ANY_DTYPES))], rng.randrange(size), options


def check_scatter(comm, seed, specs, root, options):
    pieces = made(specs, seed)
    if options is None:
        check(comm, comm.scatter, pieces if comm.rank == root else None, lambda: pieces, seed, root=root)
    else:
        x, mine = (pieces[0], options) if comm.rank == root else (None, {})
        check(
            comm, comm.scatter, x, lambda: collectives.scatter(*pieces, comm.size, **options), seed, root=root, **mine
        )


def random_all_to_all(rng, size):
    specs = random_specs(rng, 4)
    return check_all_to_all, [[rng.choice(specs) for _ in range(size)] for _ in range(size)]


def check_all_to_all(comm, seed, specs):
    pieces = [made(its, seed, rank) for rank, its in enumerate(specs)]
    check(comm, comm.all_to_all, pieces[comm.rank], lambda: collectives.all_to_all(pieces), seed)


@pytest.mark.parametrize("kind", [random_broadcast, random_gather, random_scatter, random_all_to_all])
@pytest.mark.hypothesis
def test_moves_match_the_reference(ranks, cluster, kind):
    @few(8 if kind is random_gather else 16)
    @given(generated(lambda rng: (rng.randrange(1000), kind(rng, cluster.size))))
    def run(case):
        seed, (function, *arguments) = case
        cluster.run(ranks, function, seed, *arguments)

    run()


def unusual_arguments(comm):
    for empty in ([], {}):
        assert comm.broadcast(empty) == comm.all_reduce(empty) == empty
        assert comm.all_gather(empty) == [empty] * comm.size
    assert_same(comm.broadcast({2: np.ones(1), 10: np.zeros(1)}), {2: np.ones(1), 10: np.zeros(1)})

    huge_items = random_bits(0, (6,), "V200001")
    assert_same(comm.broadcast(huge_items[::2], out=room_for(huge_items[::2], 2)), huge_items[::2])

    joined = np.full((comm.size, 50_000), -1)
    joined[comm.rank] = comm.rank
    comm.all_gather(joined[comm.rank : comm.rank + 1], axis=0, out=joined)
    assert (np.arange(comm.size) == joined.T).all()

    pieces = [np.full(50_000, 10 * comm.rank + peer) for peer in range(comm.size)]
    comm.all_to_all(pieces, out=pieces)
    assert_same(pieces, [np.full(50_000, 10 * peer + comm.rank) for peer in range(comm.size)])

    one = np.zeros(2)
    for value in range(3):  # tied outputs, in a call that is repeated
        comm.broadcast([np.full(2, float(value))] * 2, out=[one, one])
        assert (one == value).all()

    # Only one header is too long for the usual record.
    long = {"x" * 300: np.ones(1)}
    sent = [long if (comm.rank, peer) == (1, 0) else np.ones(1) for peer in range(comm.size)]
    assert_same(comm.all_to_all(sent)[1], long if comm.rank == 0 else np.ones(1))


def test_unusual_arguments(ranks, path):
    path.run(ranks, unusual_arguments)


def repeating(comm):
    """Each rank now and then goes back to an earlier shape, or gives `out`, so that guesses fail in every way."""
    from layoutmath.mpi.collectives import headers

    rng, lengths, size, rank = random.Random(0), [2] * comm.size, comm.size, comm.rank
    with mock.patch.object(headers, "_share", wraps=headers._share) as sharing:
        for call in range(150):
            if call % 3 == 0:
                lengths[rng.randrange(size)] = rng.choice((2, 3, 20_000))
                kind, root, given = rng.randrange(4), rng.randrange(2), rng.randrange(2 * size) == rank
            xs = [np.arange(length) + call + 1000 * peer for peer, length in enumerate(lengths)]
            function, x, expected = [
                (lambda x, out, root=root: comm.broadcast(x, root=root, out=out), xs[rank], xs[root]),
                (comm.all_gather, xs[rank], xs),
                (comm.all_to_all, [xs[rank] + peer for peer in range(size)], [x + rank for x in xs]),
                (lambda x, out, root=root: comm.scatter(x, root=root, out=out), xs if rank == root else None, xs[rank]),
            ][kind]
            sharing.reset_mock()
            assert_same(function(x, out=room_for(expected, 0) if given else None), expected)
            assert call % 3 < 2 or not sharing.called


def test_a_repeated_call_needs_no_headers_and_a_changed_one_is_noticed(ranks, path):
    path.run(ranks, repeating)


def never_repeating(comm):
    mesh, rank = lm.Mesh({"x": comm.size}), comm.rank
    rows, columns = (lm.Layout(mesh, dims, uneven="ceil") for dims in [("x",), (None, "x")])
    cached = []
    for length in range(900, 920):
        got = comm.all_to_all([np.full(length + peer, rank) for peer in range(comm.size)])
        assert_same(got, [np.full(length + rank, peer) for peer in range(comm.size)])
        whole = np.arange(7 * length).reshape(7, -1)
        assert_same(comm.reshard(rows.shard(whole, rank), whole.shape, rows, columns), columns.shard(whole, rank))
        cached.append(list(comm._engine.cache))
    assert cached[0] == cached[-1]
    with pytest.raises(LayoutError, match=r"shape is \(7, 0\) on rank 1 but \(0, 7\)"):
        shape = (7, 0) if rank == 1 else (0, 7)
        comm.reshard(rows.shard(np.empty(shape), rank), shape, rows, columns)


def test_sizes_that_never_repeat_are_checked_and_leave_the_cache_alone(ranks, path):
    path.run(ranks, never_repeating)


def wrong_after_right(comm):
    x, out, odd = np.ones(3), np.zeros(3), comm.rank == 1
    for expected, call in [
        ("on rank 1: root must be an integer", lambda: comm.broadcast(x, root=0.0 if odd else 0, out=out)),
        ("on rank 1: out is read-only", lambda: comm.broadcast(x, out=np.frombuffer(bytes(24)) if odd else out)),
        ("the call is barrier on rank 1 but broadcast", lambda: comm.barrier() if odd else comm.broadcast(x, out=out)),
        ("root is 1 on rank 1 but 0", lambda: comm.broadcast(x, root=int(odd), out=out)),
    ]:
        for root in (1, 1, 0, 0, 0):
            assert comm.broadcast(x, root=root, out=out).all()
        out.fill(0)
        with pytest.raises(LayoutError, match=expected):
            call()
        assert not out.any()


def test_a_call_that_was_right_before_is_still_checked(ranks, path):
    path.run(ranks, wrong_after_right)
