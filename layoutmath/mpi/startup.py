"""Making a communicator: check the settings on all ranks, duplicate MPI's communicator, and find the nodes."""

import os
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from layoutmath.core.checks import as_int
from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import buckets, group
from layoutmath.mpi.engine import waiting, window
from layoutmath.mpi.engine.duplicates import Duplicate, making_communicators
from layoutmath.mpi.engine.exchange import Engine
from layoutmath.mpi.engine.steps import Topology
from layoutmath.mpi.point_to_point import LARGEST_MESSAGE, PointToPoint

MESSAGE_BYTES = 512 << 10  # few enough to be packed, sent and unpacked within the caches
LAUNCHERS = {  # by the variable in which each gives its number of processes
    "WORLD_SIZE": "torchrun",
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "PMI_SIZE": "MPICH's mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}


class Settings(NamedTuple):
    timeout: Any = None
    shared_memory: Any = False
    bucket_mb: Any = 64
    message_bytes: Any = None


def read_comm(comm: Any) -> Any:
    """The mpi4py communicator that was given, or else the job's, unless MPI does not see the job."""
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise LayoutError("MPI is not running; make a Communicator after MPI.Init() and before MPI.Finalize()")
    if comm is not None:
        return comm
    for variable, launcher in LAUNCHERS.items() if MPI.COMM_WORLD.size == 1 else ():
        count = os.environ.get(variable, "")
        if count.isdecimal() and int(count) > 1:
            raise LayoutError(
                f"{launcher} has started {count} processes ({variable}={count}), but MPI sees this one alone. Start "
                "the job with the mpiexec of the MPI that mpi4py loads, or use layoutmath.interop.torch on a torch "
                "group; for a world of one, pass MPI.COMM_SELF"
            )
    return MPI.COMM_WORLD


def start(comm: MPI.Intracomm, given: Settings) -> tuple[Engine, PointToPoint, Settings]:
    """The engine and the point-to-point half of a new communicator, and its settings as they were understood."""
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    if comm == MPI.COMM_NULL:
        raise LayoutError("comm is COMM_NULL: it has been freed, or this rank is not in it")
    if MPI.COMM_WORLD.size > 1:
        waiting.abort_on_uncaught_exception()
    try:
        settings, error = _check(given), None
    except (LayoutError, TypeError) as refusal:
        settings, error = _check(Settings()), refusal

    _meet(comm, settings.timeout)
    with making_communicators():
        own = Duplicate(comm.Dup())
        node = window.first_rank_of_node(own)
    table = np.empty((own.size, 4), np.int64)
    own.Allgather(np.array([node, settings.shared_memory, error is None, settings.message_bytes or 0], np.int64), table)
    nodes, wanted, valid, limits = table.T.tolist()
    topology, sound = Topology(nodes), all(valid) and len(set(limits)) == 1

    connect = partial(window.connect, own, topology, all(wanted), settings.timeout)
    message_bytes = limits[0] if sound and limits[0] else MESSAGE_BYTES
    engine = Engine(own, topology, message_bytes, settings.bucket_mb, connect, group.explain)
    if not sound:
        with engine.checking("Communicator"):
            if error is not None:
                raise error
        engine.check(Call("Communicator", (("message_bytes", settings.message_bytes),)))
    return engine, PointToPoint(own, settings.timeout, settings.message_bytes, nodes.count(node)), settings


def _meet(comm: MPI.Intracomm, timeout: float | None) -> None:
    """Return once all ranks are here at one time, since the calls that make a communicator have no timeout.

    A rank that gives up cannot withdraw from the barrier. So each then says whether it has stayed, and if one has not,
    the others go on to meet its next attempt.
    """
    who, what = f"Communicator() on rank {comm.rank}", "the other ranks to make it too"
    while True:
        stayed = np.zeros(1, np.intc)
        try:
            waiting.wait_for(comm.Ibarrier(), timeout, who, what)
        except BaseException:
            waiting.abandoned.append(comm.Iallreduce(MPI.IN_PLACE, stayed, MPI.MIN))
            raise
        stayed[0] = 1
        waiting.wait_for(comm.Iallreduce(MPI.IN_PLACE, stayed, MPI.MIN), timeout, who, what)
        if stayed[0]:
            return


def _check(given: Settings) -> Settings:
    timeout, shared_memory, bucket_mb, message_bytes = given
    if timeout is not None:
        if not isinstance(timeout, Real) or isinstance(timeout, bool):
            raise TypeError(f"timeout must be a number of seconds or None, not {type(timeout).__name__}")
        timeout = float(timeout)
        if not timeout > 0:
            raise LayoutError(f"timeout is {timeout:g}, but must be above 0; None waits for ever")
    if shared_memory is None:
        shared_memory = window.wanted_by_default()
    elif not isinstance(shared_memory, bool | np.bool_):
        raise TypeError(f"shared_memory must be True, False or None, not {shared_memory!r:.80}")
    if message_bytes is not None:  # a multiple of 64 never splits an element of a reduction
        message_bytes = min(as_int(message_bytes, "message_bytes", 64), LARGEST_MESSAGE) // 64 * 64
    return Settings(timeout, bool(shared_memory), buckets.read_sizes(bucket_mb), message_bytes)
