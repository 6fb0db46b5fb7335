"""`send` and `recv` on real ranks."""

import ctypes
import gc
import random
import time
import weakref
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from hypothesis import given

from layoutmath import LayoutError
from tests.mpi.clusters import make, one_node
from tests.mpi.launch import run_python
from tests.mpi.samples import ANY_DTYPES, assert_same, each, few, random_bits, random_shape, room_for, stored
from tests.strategies import generated


def random_message(rng):
    specs = [(random_shape(rng), rng.choice(ANY_DTYPES)) for _ in range(rng.randint(1, 3))]
    return rng.choice((None, tuple, list)), specs, rng.choice((0, 1, 1000)), rng.randrange(64)


def pass_around(comm, structure, specs, tag, seed):
    arrays = [random_bits(seed, *spec) for spec in specs]
    x, out = arrays[0] if structure is None else structure(arrays), None
    if comm.rank == 0:
        comm.send(each(lambda array: stored(array, seed), x), 1 % comm.size, tag=tag)
    if seed % 3:
        out = room_for(x, seed // 4)
    found = comm.recv((comm.rank - 1) % comm.size, tag=tag, out=out)
    if comm.rank:
        comm.send(found, (comm.rank + 1) % comm.size, tag=tag)
    assert_same(found, x)
    assert out is None or found is out


@pytest.mark.parametrize("cluster", [one_node(1), one_node(2), one_node(3, False, 4096)], ids=str)
@pytest.mark.hypothesis
def test_arrays_come_round_a_ring_unchanged(ranks, cluster):
    @few()
    @given(generated(random_message))
    def check(case):
        cluster.run(ranks, pass_around, *case)

    check()


def in_any_order(comm):
    def message(source, tag, turn):
        return np.full((300_000, 1, 0)[turn], 100 * source + 10 * tag + turn)

    peer, jobs = 1 - comm.rank, [(kind, tag) for kind in ("send", "recv") for tag in range(3) for _ in range(3)]
    random.Random(comm.rank).shuffle(jobs)
    handles = []
    for index, (kind, tag) in enumerate(jobs):
        turn = jobs[:index].count((kind, tag))
        if kind == "send":
            handles.append((comm.send(message(comm.rank, tag, turn), peer, tag=tag, async_op=True), None))
        else:
            handles.append((comm.recv(peer, tag=tag, async_op=True), message(peer, tag, turn)))
    for handle, expected in reversed(handles):
        assert_same(handle.wait(), expected)


def test_ranks_may_start_and_wait_in_any_order(ranks):
    one_node(2).run(ranks, in_any_order)


def while_busy(comm):
    """A blocking send ends although its receiver is asleep, and then in a collective."""
    big = np.arange(1_000_000)
    for busy in ("sleeping", "in a barrier"):
        if comm.rank == 0:
            comm.send(big, 1)
        else:
            handle = comm.recv(0, async_op=True)
            while busy == "sleeping" and not handle.test():
                time.sleep(0.001)
        comm.barrier()
        if comm.rank == 1:
            assert_same(handle.wait(), big)


def test_a_started_recv_progresses_by_itself(ranks):
    one_node(2).run(ranks, while_busy)


def hold_the_gil(seconds):
    """So that no thread of this rank polls MPI."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def receive_and_leave_mpi(comm, calls, arrays):
    """The receiver takes all at once while the sender is away, and then waits for its next job, outside MPI."""
    impatient, x = make(one_node(2), timeout=20), [np.full(10_000, index) for index in range(arrays)]
    barrier = impatient._engine.comm.Barrier
    for _ in range(20):  # Open MPI gives two ranks a queue of fixed size once they have talked for a while
        barrier()
    if comm.rank == 0:
        handles = [impatient.send(x, 1, tag=tag, async_op=True) for tag in range(calls)]
        barrier()
        hold_the_gil(0.3)
        for handle in handles:
            handle.wait()
    else:
        barrier()
        time.sleep(0.05)
        for handle in [impatient.recv(0, tag=tag, async_op=True) for tag in reversed(range(calls))]:
            assert_same(handle.wait(), x)


@pytest.mark.parametrize(("calls", "arrays"), [(1, 300), (300, 1), (40, 8)])
def test_a_send_ends_although_its_receiver_calls_mpi_no_more(ranks, calls, arrays):
    one_node(2).run(ranks, receive_and_leave_mpi, calls, arrays)


def gather_by_hand_and_leave_mpi(comm):
    impatient, x = make(one_node(comm.size), timeout=20), [np.full(10_000, index) for index in range(15)]
    handle = impatient.send(x, 0, async_op=True) if comm.rank else None
    impatient._engine.comm.Barrier()
    if comm.rank:
        hold_the_gil(0.5)
        handle.wait()
    else:
        for source in range(1, comm.size):
            assert_same(impatient.recv(source), x)


def test_sends_of_many_ranks_end_although_their_receiver_calls_mpi_no_more(ranks):
    one_node(6).run(ranks, gather_by_hand_and_leave_mpi)


def ticket_is_late(comm, has_thread):
    """As when it is stuck behind the sender's messages to a third rank."""
    from layoutmath.mpi import point_to_point
    from layoutmath.mpi.engine import waiting

    impatient, x = make(one_node(2), timeout=20), [np.arange(3)] * 20
    own, elsewhere = impatient._engine.comm, point_to_point.FIRST_FREE_TAG + 100
    if comm.rank == 0:
        with mock.patch.object(point_to_point, "TICKET_TAG", elsewhere):
            impatient.send(x, 1)
        own.Barrier()
        own.Send(b"#1", 1, point_to_point.TICKET_TAG)
        return
    others = set(waiting.lingering)
    with nullcontext() if has_thread else mock.patch("threading.Thread.start", side_effect=RuntimeError):
        assert_same(impatient.recv(0), x)
    impatient.free()
    (tickets,) = waiting.lingering - others
    own.Recv(bytearray(2), 0, elsewhere)
    own.Barrier()
    if not has_thread:
        waiting.wait_until(tickets.have_all_come, 20, "the receiver", "its ticket")
    waiting.wait_until(lambda: tickets not in waiting.lingering, 20, "the receiver", "its thread")


@pytest.mark.parametrize("has_thread", [True, False])
def test_neither_recv_nor_free_waits_for_a_ticket(ranks, has_thread):
    one_node(2).run(ranks, ticket_is_late, has_thread)


RECEIVER_ENDS_FIRST = """
import numpy as np
from mpi4py import MPI
from layoutmath.mpi import Communicator
from tests.mpi.test_point_to_point import hold_the_gil
comm = Communicator(timeout=20)
handle = comm.send([np.ones(10_000)] * 300, 1, async_op=True) if comm.rank == 0 else None
MPI.COMM_WORLD.Barrier()
if handle:
    hold_the_gil(0.5)
    handle.wait()
else:
    print(len(comm.recv(0)))
"""


@pytest.mark.parametrize("end", ["", "MPI.Finalize(); import time; time.sleep(0.1)"], ids=["exit", "Finalize"])
def test_a_receiver_may_end_before_its_sender_has_noticed(end):
    done = run_python(2, "-c", RECEIVER_ENDS_FIRST + end)
    assert done.stdout.split() == ["300"] and "Traceback" not in done.stderr


WITHOUT_THREADS = """
import mpi4py, numpy as np
mpi4py.rc.thread_level = "funneled"
from layoutmath.mpi import Communicator
from layoutmath.mpi.engine import waiting
comm = Communicator(timeout=20)
comm.recv(0) if comm.rank else comm.send([np.ones(10_000)] * 20, 1)
assert not waiting.lingering, "nothing would ever let go of the communicator"
"""


def test_there_are_no_tickets_where_no_thread_could_await_them():
    run_python(2, "-c", WITHOUT_THREADS)


def interrupted_between_steps(comm):
    from layoutmath.mpi import point_to_point
    from layoutmath.mpi.engine import waiting

    impatient, x = make(one_node(2), timeout=20), [np.full(10_000, index) for index in range(20)]
    if comm.rank == 0:
        steps = iter([next, mock.Mock(side_effect=KeyboardInterrupt)])
        with mock.patch.object(point_to_point, "in_callers_state", lambda _: lambda op: next(steps)(op)):
            handle = impatient.send(x, 1, async_op=True)
        with pytest.raises(KeyboardInterrupt):
            handle.wait()
    comm.barrier()
    if comm.rank == 1:
        assert_same(impatient.recv(0), x)
        waiting.wait_until(lambda: not waiting.lingering, 20, "the receiver", "its ticket")
    comm.barrier()


def test_a_send_that_ctrl_c_ends_between_its_steps_still_arrives_with_its_ticket(ranks):
    one_node(2).run(ranks, interrupted_between_steps)


def bad_messages(comm):
    for call, message in [
        (lambda: comm.send(np.ones(1), 2), "dest is 2, but the communicator's ranks are 0 to 1"),
        (lambda: comm.recv(-1), "source is -1"),
        (lambda: comm.recv(0, tag=-1), "tag is -1"),
        (lambda: comm.recv(0, tag=2**40, async_op=True).wait(), "tag is 1099511627776, but must be at most"),
    ]:
        with pytest.raises(LayoutError, match=message):
            call()
    if comm.rank == 0:
        with pytest.raises(TypeError, match=r"x\[1\] must be a NumPy array"):
            comm.send((np.ones(1), object()), 1)
        comm.send(np.arange(3), 1)
        return
    with pytest.raises(LayoutError, match=r"send on rank 0: x\[1\] must be a NumPy array"):
        comm.recv(0)
    with pytest.raises(LayoutError, match=r"out is int64 of shape \(4,\), but rank 0 has sent int64 of shape \(3,\)"):
        comm.recv(0, out=np.arange(4))
    assert_same(comm.recv(0), np.arange(3))


def test_a_bad_message_is_refused_at_both_ends_and_none_is_lost(ranks):
    one_node(2).run(ranks, bad_messages)


def late_sender(comm):
    impatient = make(one_node(2))
    impatient._point_to_point.timeout = 0.05
    if comm.rank == 1:
        with pytest.raises(TimeoutError, match=r"recv on rank 1 has waited 0\.05 s for rank 0 to send tag 4"):
            impatient.recv(0, tag=4)
    impatient._point_to_point.timeout = None
    comm.barrier()
    if comm.rank == 0:
        impatient.send(np.arange(3), 1, tag=4)
    else:
        assert_same(impatient.recv(0, tag=4), np.arange(3))


def test_a_recv_that_timed_out_can_be_tried_again(ranks):
    one_node(2).run(ranks, late_sender)


def late_receiver(comm, message_bytes):
    impatient, big = make(one_node(2, message_bytes=message_bytes)), np.arange(1_000_000)
    if comm.rank == 0:
        impatient._point_to_point.timeout = 0.05
        with pytest.raises(TimeoutError, match=r"send on rank 0 has waited 0\.05 s for rank 1 to receive tag 0"):
            impatient.send(big.copy(), 1)
    comm.barrier()
    if comm.rank == 1:
        handle = impatient.recv(0, async_op=True)
        impatient.free()
        assert handle.test()
        assert_same(handle.wait(), big)
    comm.barrier()


@pytest.mark.parametrize("message_bytes", [None, 100_000])
def test_a_send_that_timed_out_still_arrives_and_free_waits_for_it(ranks, message_bytes):
    one_node(2).run(ranks, late_receiver, message_bytes)


def interrupted_in_the_background(_):
    from layoutmath.mpi.collectives import headers

    comm = make(one_node(1))
    comm.send(np.ones(3), 0)
    with mock.patch.object(headers, "decode", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        comm.recv(0, async_op=True).wait()
    assert not any(comm._point_to_point.started.values()), "it would be taken for done the next time"
    assert_same(comm.recv(0), np.ones(3))


def test_ctrl_c_in_a_started_recv_is_no_success_and_loses_no_message(ranks):
    one_node(1).run(ranks, interrupted_in_the_background)


def outputs_that_meet(comm):
    out, one = np.zeros(3), np.ones(2)
    comm.send([one, 2 * one], 0)
    with pytest.raises(LayoutError, match=r"out\[0\] and out\[1\] overlap"):
        comm.recv(0, out=[out[:2], out[1:]])
    with pytest.raises(LayoutError, match="are one array on this rank, but their results differ"):
        comm.recv(0, out=[out[:2]] * 2)
    comm.send([3 * one] * 2, 0)
    comm.recv(0, out=[out[:2]] * 2)
    assert out.tolist() == [3, 3, 0]


def test_recv_does_not_write_one_array_over_another(ranks):
    one_node(1).run(ranks, outputs_that_meet)


def half_a_message(_):
    """The header comes, and the data does not."""
    from layoutmath.mpi.collectives import headers
    from layoutmath.mpi.engine.transport import FIRST_FREE_TAG

    comm, out = make(one_node(1), timeout=0.05), np.zeros(2)
    own, tag, alive = comm._engine.comm, FIRST_FREE_TAG, weakref.ref(out)
    sent = own.Isend(headers.read(out, "x")[0], 0, tag)
    with pytest.raises(TimeoutError):
        comm.recv(0, out=out)
    with pytest.raises(LayoutError, match="was cut short in the middle of a message"):
        comm.recv(0)
    del comm, out
    gc.collect()
    assert alive() is not None, "MPI can still write to it"
    sent.Wait()
    own.Send(np.ones(2).view(np.uint8), 0, tag + 1)


def test_a_recv_that_is_cut_short_neither_skips_a_message_nor_frees_its_array(ranks):
    one_node(1).run(ranks, half_a_message)
