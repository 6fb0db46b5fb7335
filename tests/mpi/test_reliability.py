"""Timeouts, Ctrl-C, dying ranks, short memory, leaks, large jobs and long runs."""

import gc
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import layoutmath as lm
from tests.mpi.clusters import Cluster, make, one_node
from tests.mpi.launch import TWO_NODES, mpi_name, run_function, run_python
from tests.mpi.samples import assert_same


def one_rank_is_absent(comm, cluster):
    impatient = make(cluster, timeout=60)
    impatient.barrier()
    impatient._engine.transport.timeout = 0.5
    message = None
    comm.barrier()
    if comm.rank != 2:
        with pytest.raises(TimeoutError) as caught:
            impatient.all_reduce(np.ones(10))
        with pytest.raises(lm.LayoutError, match="an earlier all_reduce was cut short by TimeoutError"):
            impatient.barrier()
        message = re.match(rf"all_reduce on rank {comm.rank} has waited 0\.5 s for (rank \d)", str(caught.value))[1]
    return message


@pytest.mark.parametrize(
    ("cluster", "awaited"),
    [(one_node(3), ["rank 2", "rank 2", None]), (Cluster((0, 1, 0, 1)), ["rank 2", "rank 0", None, "rank 1"])],
    ids=["one node", "two nodes"],
)
def test_a_timeout_names_the_call_and_the_missing_rank(ranks, cluster, awaited):
    assert cluster.run(ranks, one_rank_is_absent, cluster) == awaited


def never_joined(comm):
    from mpi4py import MPI

    from layoutmath.mpi import Communicator

    pair = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl([0, 1]))
    if comm.rank == 0:
        with pytest.raises(TimeoutError, match=r"Communicator\(\) on rank 0 has waited 0\.05 s for the other ranks"):
            Communicator(pair, timeout=0.05)
    comm.barrier()
    if comm.rank == 1:  # it finds the first attempt, but nobody in it
        with pytest.raises(TimeoutError):
            Communicator(pair, timeout=0.05)
    comm.barrier()
    assert Communicator(pair, timeout=60).all_reduce(1) == 2


def test_the_timeout_holds_from_the_start_and_ranks_may_try_again(ranks):
    one_node(2).run(ranks, never_joined)


def stalling(comm, when):
    """Rank 1 makes no first call; or it agrees to one, and then sends nothing."""
    from layoutmath.distributed.calls import Call
    from layoutmath.mpi.engine.exchange import Exchange
    from layoutmath.mpi.engine.steps import Receive, Spec, Step, whole

    pair, spec = make(one_node(2), timeout=60), Spec("out", (1,), np.dtype(float))
    if when == "after the check":
        pair.barrier()
        steps = [Step([], [Receive([1], [whole(0, spec)])])] if comm.rank == 0 else []
        exchange = Exchange(pair._engine, Call("a test"), [], [spec], steps)
        pair._engine.transport.timeout = 60 if comm.rank else 0.5
        comm.barrier()
        if comm.rank == 1:
            exchange.run([], [None])
        else:
            with pytest.raises(TimeoutError, match=r"a test on rank 0 has waited 0\.5 s for rank 1$"):
                exchange.run([], [None])
    elif comm.rank == 0:
        from layoutmath.mpi.engine import window

        with mock.patch.object(window, "_open", side_effect=TimeoutError), pytest.raises(TimeoutError):
            pair.barrier()
        with pytest.raises(lm.LayoutError, match="an earlier barrier was cut short by TimeoutError"):
            pair.barrier()


@pytest.mark.parametrize("when", ["before the window", "after the check"])
def test_a_timeout_at_any_stage(ranks, when):
    one_node(2).run(ranks, stalling, when)


def interrupted(comm, cluster):
    waiting = make(cluster)
    waiting.barrier()
    if comm.rank == 0:
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            waiting.barrier()
        signal.signal(signal.SIGALRM, previous)


def test_ctrl_c_ends_a_wait(ranks, path):
    path.run(ranks, interrupted, path)


def after_a_stray_message(comm):
    """Rank 0 calls on a communicator that the others have dropped. MPI gives the next ones the same number."""
    from layoutmath.mpi.engine import duplicates

    dropped = make(one_node(3, False), timeout=60)
    dropped.barrier()
    if comm.rank:
        del dropped
    comm.barrier()
    if comm.rank == 0:
        dropped._engine.transport.timeout = 0.05
        with pytest.raises(TimeoutError):
            dropped.barrier()
    comm.barrier()
    for call in range(duplicates.RESTING + 4):
        pair = comm.create_group("pair", [2, 1])
        assert pair is None or pair.all_reduce(np.array(call)) == 2 * call
        comm.free_group("pair")


def test_a_message_for_a_dropped_communicator_reaches_no_later_one(ranks):
    one_node(3, False).run(ranks, after_a_stray_message)


def interrupted_between_headers_and_data(comm):
    from layoutmath.mpi.collectives import headers

    pair = make(one_node(2))
    pair.barrier()
    if comm.rank == 0:
        with pytest.raises(KeyboardInterrupt), mock.patch.object(headers, "decode", side_effect=KeyboardInterrupt):
            pair.broadcast({"w": np.ones(1)})
        with pytest.raises(lm.LayoutError, match="an earlier broadcast was cut short by KeyboardInterrupt"):
            pair.barrier()
    else:
        pair._engine.transport.timeout = 0.3
        with pytest.raises(TimeoutError):
            pair.broadcast()


def test_ctrl_c_between_the_parts_of_a_call_is_not_forgotten(ranks):
    one_node(2).run(ranks, interrupted_between_headers_and_data)


def beside_the_users_messages(comm):
    """Rank 1 only comes to the barrier once rank 0's MPI has sent a strided message, which takes polling."""
    from mpi4py import MPI

    world, data = MPI.COMM_WORLD, np.arange(2_000_000.0)
    anything = world.Irecv(bytearray(1 << 20), MPI.ANY_SOURCE, MPI.ANY_TAG) if comm.rank == 0 else None
    if comm.rank == 0:
        request = world.Isend([data, 1, MPI.DOUBLE.Create_vector(1_000_000, 1, 2).Commit()], 1)
    elif comm.rank == 1:
        world.Recv(received := np.empty(1_000_000), 0)
        assert_same(received, data[::2])
    comm.all_reduce(data.copy())
    if comm.rank == 0:
        request.Wait()
        assert not anything.Test()
        anything.Cancel()
        anything.Wait()


def test_the_users_own_messages_progress_and_never_match_ours(ranks, path):
    path.run(ranks, beside_the_users_messages)


def fall_back(comm, why, rank):
    from layoutmath.mpi.engine import window

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        mock.patch.dict(os.environ, LAYOUTMATH_SHARED_MEMORY="0" if (why, comm.rank) == ("switch", rank) else "1"),
        mock.patch.object(window, "TOTAL_BYTES", 0 if (why, comm.rank) == ("total", rank) else 1 << 30),
    ):
        short = make(Cluster((0, 1, 0, 1)), shared_memory=None)
        assert short.shared_memory is None
        if (why, comm.rank) == ("no room", rank):  # the system then refuses the pages, as a full one does
            resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, limits[1]))
        try:
            short.barrier()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (short.all_reduce(np.ones(100_000)) == 4).all()
    return short.shared_memory


@pytest.mark.parametrize(("why", "rank"), [("switch", 3), ("total", 1), ("no room", 0), ("no room", 3), (None, 0)])
def test_all_ranks_fall_back_to_messages_together(ranks, why, rank):
    assert one_node(4).run(ranks, fall_back, why, rank) == [why is None] * 4


def without_anonymous_files(comm, folder):
    with mock.patch.object(tempfile, "tempdir", folder), mock.patch.dict(os.__dict__):
        os.__dict__.pop("memfd_create", None)
        named = make(one_node(2))
        assert named.all_reduce(np.ones(1)) == 2
    return named.shared_memory


def test_a_window_that_needs_a_name_has_it_only_briefly(ranks, tmp_path):
    assert one_node(2).run(ranks, without_anonymous_files, str(tmp_path)) == [True, True]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [2, 3, 8, 9, 64, 256, 800])
def test_a_window_is_at_most_4_mib_a_rank(count):
    from layoutmath.mpi.engine.transport import share_bytes

    assert 0 < share_bytes(count) <= 4 << 20
    assert share_bytes(1000 + count) == 0


def test_another_containers_file_is_no_window(tmp_path):
    from layoutmath.mpi.engine import window

    (tmp_path / "other").write_bytes(b"not ours")
    status = (tmp_path / "other").stat()
    with pytest.raises(FileNotFoundError):
        window._attach((bytes(tmp_path / "other"), status.st_dev, status.st_ino + 1), 4, 0, 2)
    assert (tmp_path / "other").read_bytes() == b"not ours"


JOB = """
import os, signal, sys
from layoutmath.mpi import Communicator
comm = Communicator()
comm.barrier()
if comm.rank == 1:
    {}
comm.barrier()
"""


def test_an_uncaught_exception_ends_the_job_with_its_traceback():
    done = run_python(2, "-c", JOB.format("comm.recv(0, async_op=True), 1 / 0"), check=False)
    assert done.returncode != 0
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("last_words", "status", "printed"),
    [
        ("comm.abort(3)", 3, ""),
        (
            "from layoutmath.distributed import background; background.GRACE = 0.1; "
            "comm.recv(0, async_op=True); sys.exit()",
            1,
            "a call with async_op=True cannot finish",
        ),
    ],
    ids=["abort", "exit"],
)
def test_one_rank_can_end_the_job(last_words, status, printed):
    done = run_python(2, "-c", JOB.format(last_words), check=False)
    assert done.returncode == status
    assert printed in done.stderr


LATE_RECEIVER = """
import time, numpy as np
from layoutmath.distributed import background
from layoutmath.mpi import Communicator
comm, background.GRACE = Communicator(), {}
comm.barrier()
if comm.rank == 0:
    comm._point_to_point.timeout = 0.05
    try:
        comm.send(np.arange(1 << 22), 1)
    except TimeoutError:
        pass
else:
    time.sleep(0.7)
    print((comm.recv(0) == np.arange(1 << 22)).all())
"""


@pytest.mark.parametrize("grace", [10, 0.01])
def test_a_send_that_timed_out_outlives_its_senders_program(grace):
    done = run_python(2, "-c", LATE_RECEIVER.format(grace))
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_killed_job_leaves_no_files(tmp_path):
    code = JOB.format("print(comm.shared_memory, flush=True), os.kill(os.getpid(), signal.SIGKILL)")
    done = run_python(2, "-c", code, env={"TMPDIR": str(tmp_path)}, check=False)
    assert done.returncode != 0
    assert "True" in done.stdout
    folders = [tmp_path, *filter(os.path.isdir, ["/dev/shm"])]
    assert not [name for folder in folders for name in os.listdir(folder) if "layoutmath" in name]


@pytest.mark.parametrize("hide", ["sys.modules['mpi4py'] = None", "os.environ['MPI4PY_LIBMPI'] = 'no-such-library'"])
def test_importing_without_mpi_says_how_to_get_one(hide):
    code = f"import os, sys\n{hide}\nimport layoutmath\nprint('the rest works')\nimport layoutmath.mpi"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.stdout == "the rest works\n"
    assert done.stderr.splitlines()[-1].startswith("ImportError: layoutmath.mpi needs mpi4py and an MPI library")
    assert "pip install mpi4py mpich" in done.stderr


def mixed_calls(comm, count, seed, delays=True):
    """Seeded calls of every kind, each checked, with each rank stalling at its own moments."""
    rng, stalls, rank, size = random.Random(seed), random.Random(seed + comm.rank + 1), comm.rank, comm.size
    mesh, total = lm.Mesh({"x": size}), size * (size - 1) // 2
    rows, columns = lm.Layout(mesh, ("x",)), lm.Layout(mesh, (None, "x"))
    for call in range(count):
        n, root, kind = (
            size * rng.choice((1, 1, 8, 8, 100, 100, 700) * 8 + (50_000,)),
            rng.randrange(size),
            rng.randrange(10),
        )
        base = np.arange(n) + call
        if delays and stalls.randrange(50) == 0:
            time.sleep(stalls.random() * 5e-4)
        if kind == 0:
            found, expected = comm.all_reduce(base + rank), size * base + total
        elif kind == 1:
            found, expected = comm.all_reduce(base + rank, op="max", async_op=True).wait(), base + size - 1
        elif kind == 2:
            found, expected = comm.reduce_scatter(base + rank), np.split(size * base + total, size)[rank]
        elif kind == 3:
            found, expected = comm.broadcast(base + rank, root=root), base + root
        elif kind == 4:
            found, expected = comm.all_gather(np.split(base, size)[rank], axis=0), base
        elif kind == 5:
            found, expected = comm.all_to_all([base + rank * peer for peer in range(size)])[root], base + root * rank
        elif kind == 6:
            found, expected = comm.scatter(base, root=root), np.split(base, size)[rank]
        elif kind == 7:
            whole = np.stack([base + peer for peer in range(size)])
            found, expected = (
                comm.reshard(whole[rank : rank + 1], whole.shape, rows, columns),
                columns.shard(whole, rank),
            )
        elif kind == 8:
            sending = comm.send(base + rank, (rank + 1) % size, async_op=True)
            found, expected = comm.recv((rank - 1) % size), base + (rank - 1) % size
            sending.wait()
        else:
            with pytest.raises(lm.LayoutError, match="the shape of x"):
                comm.all_reduce(base[rank == root :])
            continue
        assert_same(found, expected)


def test_a_short_soak(ranks, path):
    path.run(ranks, mixed_calls, 300, 0)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("cluster", [one_node(2), one_node(3), one_node(2, False), Cluster((0, 1, 0, 1))], ids=str)
def test_a_soak_of_100_000_calls(ranks, cluster, seed):
    with mock.patch.object(ranks, "timeout", 1700):
        cluster.run(ranks, mixed_calls, 25_000, seed)


def leaks(comm, count):
    """What a run of calls leaves behind, once an equal run has filled the caches."""

    def held():
        comm.barrier()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    mixed_calls(comm, count, 0, delays=False)
    tracemalloc.start()
    try:
        before, files = held(), len(os.listdir("/dev/fd"))
        mixed_calls(comm, count, 0, delays=False)
        assert held() - before < 30_000
    finally:
        tracemalloc.stop()
    assert len(os.listdir("/dev/fd")) == files
    assert not (comm._engine.transport.requests or comm._point_to_point.started or comm._point_to_point.queues)


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cluster", [one_node(2), one_node(2, False)], ids=str)
def test_calls_leak_nothing(ranks, cluster, count):
    cluster.run(ranks, leaks, count)


def whole_job(calls):
    from layoutmath.mpi import Communicator

    comm = Communicator()
    mixed_calls(comm, calls, 0)
    return comm.nodes, comm.shared_memory


@pytest.mark.slow
def test_sixteen_ranks_finish_on_few_cores():
    assert run_function(16, whole_job, 100) == [((0,) * 16, True)] * 16


def test_the_nodes_that_mpi_reports():
    if mpi_name() != "MPICH":
        pytest.skip("only MPICH can take one machine for several nodes")
    assert run_function(3, whole_job, 50, env=TWO_NODES) == [((0, 1, 0), True)] * 3


def beyond_32_bits(comm):
    """Counts and displacements above 2**31, in bytes and in elements."""
    n, pattern = 2**31 + 2**20, np.arange(251, dtype=np.uint8)

    def holds_pattern(array, factor=1):
        blocks = np.array_split(array[: n // 251 * 251].reshape(-1, 251), 64)
        return (
            all((block == factor * pattern).all() for block in blocks)
            and array[-1] == (factor * pattern)[(n - 1) % 251]
        )

    x = np.resize(pattern, n)
    first, second = (lm.Layout(lm.Mesh({"x": 1}, ranks=[rank])) for rank in range(2))
    if comm.rank == 0:
        comm.reshard(x, (n,), first, second)
        comm.send(x, 1)
    else:
        for receive in (
            lambda: comm.reshard(None, (n,), first, second, dtype="u1", out=x),
            lambda: comm.recv(0, out=x),
        ):
            x.fill(0)
            assert holds_pattern(receive())
    assert_same(comm.reduce_scatter(x, counts=[0, 9], displs=[0, n - 9]), 2 * x[n - 9 * comm.rank :])
    assert holds_pattern(comm.all_reduce(x, out=x), 2)
    comm.gather(np.full(9, 255, np.uint8) if comm.rank == 1 else np.broadcast_to(x[0], n - 9), root=1, axis=0, out=x)
    assert comm.rank == 0 or (not x[:-9].any() and (x[-9:] == 255).all())


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [one_node(2), one_node(2, False)], ids=str)
def test_transfers_above_2_gib(ranks, cluster):
    cluster.run(ranks, beyond_32_bits)
