"""Named groups, and groups along the axes of a mesh."""

import time
from unittest import mock

import numpy as np
import pytest

import layoutmath as lm
from tests.mpi.clusters import Cluster, make, one_node
from tests.mpi.launch import mpi_name

FOUR = Cluster((0, 1, 0, 1))


def members(group, comm):
    return None if group is None else group.all_gather(np.array([comm.rank]), axis=0).tolist()


def named(_):
    comm = make(FOUR)
    group = comm.create_group("pair", [3, 1])
    assert members(group, comm) == ([3, 1] if comm.rank % 2 else None)
    assert comm.group("pair") is group
    assert comm.group("world") is comm
    assert comm.groups == {"world": (0, 1, 2, 3), "pair": (3, 1)}
    for expected, call in [
        ("a group named 'pair' already", lambda: comm.create_group("pair", [0])),
        ("a group named 'world' already", lambda: comm.create_group("world", [0])),
        ("rank 1 2 times", lambda: comm.create_group("new", [1, 1])),
        ("ranks has rank 4", lambda: comm.create_group("new", [4])),
        ("ranks is empty", lambda: comm.create_group("new", [])),
        (r"no group named 'new'; the groups are \['world', 'pair'\]", lambda: comm.group("new")),
        ("no group named 'new'", lambda: comm.free_group("new")),
        ("the communicator itself", lambda: comm.free_group("world")),
    ]:
        with pytest.raises(lm.LayoutError, match=expected):
            call()
    comm.free_group("pair")
    assert list(comm.groups) == ["world"]
    along = comm.along(lm.Mesh({"x": 4}), "x")
    comm.free()
    with pytest.raises(lm.LayoutError, match="has been freed"):
        comm.along(lm.Mesh({"x": 1}, ranks=[comm.rank]), "x")
    for freed in filter(None, (group, along, comm)):
        with pytest.raises(lm.LayoutError, match="has been freed"):
            freed.barrier()
        with pytest.raises(lm.LayoutError, match="has been freed"):
            freed.recv(0)


def test_named_groups(ranks):
    FOUR.run(ranks, named)


def along_axes(_):
    comm, mesh = make(FOUR), lm.Mesh({"dp": 2, "tp": 2}, ranks=[2, 0, 1, 3])
    found = [members(comm.along(mesh, axes), comm) for axes in ("tp", "dp", ["dp", "tp"])]
    assert comm.along(mesh, "tp") is comm.along(lm.Mesh({"a": 2, "b": 2}, ranks=[2, 0, 1, 3]), ["b"])
    comm.along(mesh, "tp").free()
    assert members(comm.along(mesh, "tp"), comm) == found[0]
    with pytest.raises(lm.LayoutError, match="'pp'"):
        comm.along(mesh, "pp")

    # A pipeline stage makes its groups while the others are elsewhere.
    stage = lm.Mesh({"tp": 2}, ranks=[2, 3])
    return found, None if comm.rank == 0 else members(comm.along(stage, "tp"), comm)


def test_groups_along_a_mesh(ranks):
    assert FOUR.run(ranks, along_axes) == [
        ([[2, 0], [0, 3], [2, 0, 1, 3]], None),
        ([[1, 3], [2, 1], [2, 0, 1, 3]], None),
        ([[2, 0], [2, 1], [2, 0, 1, 3]], [2, 3]),
        ([[1, 3], [0, 3], [2, 0, 1, 3]], [2, 3]),
    ]


def many_groups(comm):
    """MPICH has room for 2,046 communicators."""
    from mpi4py import MPI

    from layoutmath.mpi import Communicator

    for index in range(2100):
        comm.along(lm.Mesh({f"axis{index}": 1}), f"axis{index}")
        comm.create_group("passing", [0]).barrier()
        comm.free_group("passing")
        Communicator(MPI.COMM_SELF).all_reduce(np.ones(1))


def test_communicators_are_cached_or_given_back(ranks):
    one_node(1).run(ranks, many_groups)


def too_many(_):
    from mpi4py import MPI

    from layoutmath.mpi import Communicator

    held = []
    with pytest.raises(lm.LayoutError, match="MPI cannot make another communicator; free those"):
        while True:
            held.append(Communicator(MPI.COMM_SELF))
    del held[-4:]
    assert Communicator(MPI.COMM_SELF).all_reduce(np.ones(1)) == 1
    for comm in held:
        comm.free()
    for own in [MPI.COMM_SELF.Dup() for _ in range(len(held) - 50)]:
        own.Free()


def test_running_out_of_communicators_is_an_error_that_passes(ranks):
    if mpi_name() != "MPICH":
        pytest.skip("Open MPI has 65,532")
    one_node(1).run(ranks, too_many)


def a_stage_that_does_not_meet(world):
    comm = make(one_node(3))
    if comm.rank < 2:
        with pytest.raises(lm.LayoutError, match="along: the members of this group differ on its ranks"):
            comm.along(lm.Mesh({"tp": 2}, ranks=[comm.rank, 1 - comm.rank]), "tp")
        assert members(comm.along(lm.Mesh({"tp": 2}), "tp"), comm) == [0, 1]
        with pytest.raises(lm.LayoutError, match="'pp'" if comm.rank else "or one has a bad argument"):
            comm.along(lm.Mesh({"a": 2, "b": 1}), "pp" if comm.rank else "b")
    if comm.rank == 1:
        comm._groups._timeout = 0.05
        with pytest.raises(TimeoutError, match=r"along on rank 1 has waited 0\.05 s for rank 2"):
            comm.along(lm.Mesh({"tp": 2}, ranks=[1, 2]), "tp")
    world.barrier()
    if comm.rank == 2:  # it finds the check that rank 1 has left, and must not go on into MPI's wait
        comm._groups._timeout = 0.05
        with pytest.raises(TimeoutError, match="making a group on rank 2"):
            comm.along(lm.Mesh({"tp": 2}, ranks=[1, 2]), "tp")


def test_a_group_of_some_ranks_is_checked_and_timed(ranks):
    one_node(3).run(ranks, a_stage_that_does_not_meet)


def splitting(comm):
    from mpi4py import MPI

    pair = comm.split(comm.rank % 2, key=-comm.rank)
    few = comm.split([5, None, MPI.UNDEFINED, 5][comm.rank])
    assert pair.mpi_comm.allgather(comm.rank) == members(pair, comm)
    with pytest.raises(lm.LayoutError, match="split on rank 3: color must be an integer"):
        comm.split("red" if comm.rank == 3 else 0)
    found = members(pair, comm), members(few, comm)
    pair.free()
    with pytest.raises(lm.LayoutError, match="has been freed"):
        pair.mpi_comm.Barrier()
    return found


def test_a_split_is_as_mpis(ranks):
    assert FOUR.run(ranks, splitting) == [
        ([2, 0], [0, 3]),
        ([3, 1], None),
        ([2, 0], None),
        ([3, 1], [0, 3]),
    ]


def one_takes_a_cached_group(world, axes, used):
    from layoutmath.mpi.engine import waiting

    comm, mesh = make(one_node(2)), lm.Mesh({"dp": 1, "tp": 2})
    group = comm.along(mesh, "tp")
    if used:
        group.barrier()
    with mock.patch.object(waiting, "PATIENCE", 0.05):
        if comm.rank == 1:
            with pytest.raises(lm.LayoutError) as caught:
                comm.along(mesh, axes)
            group.barrier()
            return str(caught.value)
        comm.along(mesh, "tp").barrier()


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize(("axes", "message"), [("dp", "rank 0 took a group from its cache instead"), ("pp", "'pp'")])
def test_a_rank_does_not_wait_for_ever_for_one_that_took_a_cached_group(ranks, axes, message, used):
    assert message in one_node(2).run(ranks, one_takes_a_cached_group, axes, used)[1]


def one_is_only_slow(world):
    from layoutmath.mpi.engine import waiting

    comm, mesh = make(one_node(3)), lm.Mesh({"tp": 2})
    group = comm.along(mesh, "tp")
    with mock.patch.object(waiting, "PATIENCE", 0.02):
        if group is not None:
            time.sleep(0.15 * comm.rank)
            comm.along(mesh, "tp").barrier()  # rank 0 sends a notice
        time.sleep(0.15 * (comm.rank == 0))
        return comm.along(lm.Mesh({"x": 3}), "x").size


def test_a_slow_rank_is_no_standoff(ranks):
    assert one_node(3).run(ranks, one_is_only_slow) == [3, 3, 3]
