"""Arguments that are wrong by themselves, whatever the other ranks pass."""

import os
import re
from unittest import mock

import numpy as np
import pytest

import layoutmath as lm
from tests.mpi.clusters import make, one_node


def check(cases):
    for kind, expected, call in cases:
        with pytest.raises(kind, match=re.escape(expected)):
            call()


def bad_collectives(comm):
    x, mesh, bad = np.ones(4), lm.Mesh({"x": 2}), lm.LayoutError
    move = comm.prepare((4,), x.dtype, lm.Layout(mesh), lm.Layout(mesh))
    check(
        [
            (TypeError, "out[1] must be an array, not None", lambda: comm.all_reduce([x, x], out=[x, None])),
            (TypeError, "out[1] must be an array, not None", lambda: comm.all_gather(x, out=[x, None])),
            (TypeError, "buckets must be a size in MB, not bool", lambda: comm.all_reduce([x], buckets=True)),
            (bad, "buckets is -1, but must be a size in MB", lambda: comm.all_reduce([x], buckets=-1)),
            (bad, "displs is given without counts", lambda: comm.reduce_scatter(x, displs=[0, 2])),
            (bad, "counts has length 1, but", lambda: comm.reduce_scatter(x, counts=[4])),
            (bad, "displs[1] + counts[1] is 5, but", lambda: comm.reduce_scatter(x, counts=[2, 2], displs=[0, 3])),
            (bad, "x is a list, which is divided already", lambda: comm.scatter([x, x], axis=1)),
            (bad, "x must be an array, or a list with an entry for each rank", lambda: comm.scatter({"a": x})),
            (TypeError, "x must be a list with an entry for each rank, not ndarray", lambda: comm.all_to_all(x)),
            (TypeError, "src must be a Layout, not Mesh", lambda: comm.reshard(x, (4,), mesh, mesh)),
            (bad, "local is None, but must be float64 of shape (4,)", lambda: move(None)),
            (TypeError, "name must be a string, not int", lambda: comm.create_group(1, [0])),
            (TypeError, "mesh must be a Mesh, not dict", lambda: comm.along({"x": 2}, "x")),
            (TypeError, "axes must be an axis name or a list of them, not 0", lambda: comm.along(mesh, 0)),
        ]
    )
    assert (comm.all_reduce(x) == 2).all()


def test_collectives(ranks):
    one_node(2).run(ranks, bad_collectives)


def bad_parameters(comm):
    from layoutmath.mpi import Parameters

    x, parameters, bad = np.ones(4), Parameters(comm), lm.LayoutError
    parameters.add("w", x, gradient=x.copy(), copies=3)
    average = parameters.average_gradients
    check(
        [
            (TypeError, "comm must be a layoutmath Communicator", lambda: Parameters(None)),
            (TypeError, "name must be a string, not int", lambda: parameters.add(0, x)),
            (bad, "'n' is a constant, which has no", lambda: parameters.add("n", x, kind="constant", gradient=x)),
            (bad, "missing is 'skip', but must be", lambda: average(missing="skip")),
            (TypeError, "norms must be True, False or a Communicator, not int", lambda: average(norms=2)),
            (TypeError, "gradients must be a dict from names to arrays, not list", lambda: average([x])),
            (bad, "'w' has 3 copies, but norms has only 2 ranks", lambda: average(norms=make(one_node(2)))),
        ]
    )


def test_parameters(ranks):
    one_node(2).run(ranks, bad_parameters)


def bad_starts(comm):
    from mpi4py import MPI

    from layoutmath.mpi import Communicator

    bad = lm.LayoutError
    check(
        [
            (TypeError, "comm must be an mpi4py intracommunicator, not Communicator", lambda: Communicator(comm)),
            (bad, "comm is COMM_NULL", lambda: Communicator(MPI.Intracomm())),
            (TypeError, "timeout must be a number of seconds", lambda: Communicator(MPI.COMM_SELF, timeout="5")),
        ]
    )
    with mock.patch.dict(os.environ, LAYOUTMATH_SHARED_MEMORY="off"):
        check([(bad, "LAYOUTMATH_SHARED_MEMORY is 'off', but must be 0 or 1", lambda: Communicator(MPI.COMM_SELF))])
    for variable in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"):
        with (
            mock.patch.object(MPI, "COMM_WORLD", MPI.COMM_SELF),
            mock.patch.dict(os.environ, {variable: "2"}, clear=True),
        ):
            check([(bad, f"2 processes ({variable}=2), but MPI sees this one alone", Communicator)])
            assert Communicator(MPI.COMM_SELF).size == 1
    with mock.patch.object(MPI, "Is_finalized", lambda: True):
        check([(bad, "MPI is not running", Communicator)])
    with mock.patch.object(MPI, "Query_thread", lambda: MPI.THREAD_FUNNELED):
        check([(bad, "needs MPI to be started with MPI_THREAD_MULTIPLE", lambda: comm.barrier(async_op=True))])


def test_starting(ranks):
    one_node(1).run(ranks, bad_starts)
