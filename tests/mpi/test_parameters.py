"""Registered parameters on real ranks."""

import ml_dtypes
import numpy as np
import pytest

import layoutmath as lm
from layoutmath.reference import collectives
from tests.mpi.clusters import Cluster, make, one_node
from tests.mpi.samples import assert_same, random_numbers, stored

SPECS = {
    "w": ((300, 70), np.float32),
    "b": ((70,), ml_dtypes.bfloat16),
    "mean": ((5,), np.float64),
    "steps": ((), "i8"),
}
KINDS = {"w": "weight", "b": "weight", "mean": "statistic", "steps": "constant"}


def values(seed, rank, names=SPECS):
    return {name: random_numbers([seed, rank], *SPECS[name]) for name in names}


def means(comm, seed, names):
    terms = [values(seed, rank) for rank in range(comm.size)]
    return {name: collectives.all_reduce([t[name] for t in terms], op="mean", nodes=comm.nodes)[0] for name in names}


def training(comm):
    from layoutmath.mpi import Parameters

    arrays = {name: stored(array, comm.rank) for name, array in values(0, comm.rank).items()}
    parameters, gradients = Parameters(comm), values(1, comm.rank, "wb")
    for name in list(SPECS)[:: -1 if comm.rank % 2 else 1]:
        parameters.add(name, arrays[name], kind=KINDS[name], gradient=gradients.get(name))
    assert (list(parameters), len(parameters), "w" in parameters) == (sorted(SPECS), 4, True)

    parameters.average_statistics()
    assert_same(arrays, values(0, comm.rank) | means(comm, 0, ["mean"]))
    parameters.broadcast(root=1, async_op=True).wait()
    assert_same(arrays, values(0, 1) | means(comm, 0, ["mean"]))
    assert parameters.average_gradients().arrays["w"] is gradients["w"]
    assert_same(gradients, means(comm, 1, "wb"))
    assert_same(
        parameters.average_gradients(values(2, comm.rank, "wb"), async_op=True).wait().arrays, means(comm, 2, "wb")
    )

    parameters.remove("b")
    assert_same(parameters.average_gradients(values(3, comm.rank, "w")).arrays, means(comm, 3, "w"))
    parameters.clear()
    assert parameters.average_gradients().arrays == {}


def test_weights_gradients_and_statistics(ranks, path):
    path.run(ranks, training)


def faults(comm):
    from layoutmath.mpi import Parameters

    parameters, odd = Parameters(comm), comm.rank == 1
    parameters.add("a", np.zeros(2, np.float32), gradient=np.full(2, 9, np.float32))
    parameters.add("b", np.zeros(2, np.float32))

    def gradients(a=3.0):
        return {"b": np.full(2, 6, np.float32)} | ({} if a is None else {"a": np.full(2, a, np.float32)})

    with pytest.raises(lm.LayoutError, match="average_gradients on rank 1: the gradient of 'a' is missing"):
        parameters.average_gradients(gradients(None if odd else 3))
    with pytest.raises(lm.LayoutError, match="average_gradients: the gradient of 'b' is missing"):
        parameters.average_gradients()
    for _ in range(2):
        averaged = parameters.average_gradients(gradients(None if odd else 3), missing="zero").arrays
        assert_same(averaged, gradients(2))

    mine = gradients(np.nan if odd else comm.rank)
    with pytest.raises(lm.LayoutError, match=r"on rank 1: gradients\['a'\] holds an infinity or a NaN"):
        parameters.average_gradients(mine, check_finite=True)
    assert_same(mine, gradients(np.nan if odd else comm.rank))
    with pytest.raises(lm.LayoutError, match=r"gradients\['a'\] was finite on every rank, but its sum has overflowed"):
        parameters.average_gradients(gradients(3e38), check_finite=True)
    with pytest.raises(lm.LayoutError, match="check_finite is True on rank 1"):
        parameters.average_gradients(gradients(), check_finite=odd)
    with pytest.raises(lm.LayoutError, match="gradients has the key 'c', which is not a registered weight"):
        parameters.average_gradients(gradients() | {"c": np.ones(1)})
    with pytest.raises(lm.LayoutError, match=r"gradients\['a'\] is float64 of shape \(2,\), but must be float32"):
        parameters.average_gradients(gradients() | {"a": np.ones(2)})

    for expected, call in [
        ("registered already", lambda: parameters.add("a", np.ones(1))),
        ("add it with kind='constant'", lambda: parameters.add("c", np.arange(1))),
        ("its gradient has shape", lambda: parameters.add("c", np.ones(1), gradient=np.ones(2))),
        ("kind is 'buffer'", lambda: parameters.add("c", np.ones(1), kind="buffer")),
        ("not registered", lambda: parameters.remove("c")),
    ]:
        with pytest.raises(lm.LayoutError, match=expected):
            call()
    if odd:
        parameters.remove("b")
    with pytest.raises(lm.LayoutError, match=r"parameters is a dict with the keys \['a'\] on rank 1"):
        parameters.broadcast()


def test_missing_and_bad_gradients(ranks):
    one_node(3).run(ranks, faults)


def norms(_):
    """Two replicas of a model, with one weight cut in two and one that all four ranks hold."""
    from layoutmath.mpi import Parameters

    world = make(Cluster((0, 1, 0, 1)))
    replica, shard = divmod(world.rank, 2)
    parameters = Parameters(world.along(lm.Mesh({"dp": 2, "tp": 2}), "dp"))
    parameters.add("cut", np.zeros(1), gradient=np.array([(3.0, 4.0)[shard] * 2 * replica]))
    parameters.add("whole", np.zeros(1), gradient=np.array([12.0]), copies=4)
    return parameters.average_gradients(norms=world)[1:]


def test_norms_count_copies_once(ranks):
    assert one_node(4).run(ranks, norms) == [((12, 12, 180**0.5, 208**0.5), 13)] * 4


def norms_that_could_go_wrong(_):
    from layoutmath.mpi import Parameters

    world = make(Cluster((0, 1, 0, 1)))
    replicas = world.along(lm.Mesh({"dp": 2, "tp": 2}), "dp")
    parameters, tied = Parameters(replicas), np.array([np.nan if world.rank == 3 else 12.0])
    for name in ("embedding", "head"):
        parameters.add(name, np.zeros(1), gradient=tied, copies=4)

    # The group that is sound must not wait for the one that is not.
    with pytest.raises(lm.LayoutError, match=r"norms on ranks 1, 3: .* on rank 1: gradients\['embedding'\] holds"):
        parameters.average_gradients(check_finite=True, norms=world)
    tied[:] = 12
    for over in (world, replicas, True):
        assert parameters.average_gradients(norms=over).global_norm == 12
    with pytest.raises(lm.LayoutError, match="drop async_op"):
        parameters.average_gradients(norms=world, async_op=world.rank == 0)

    with pytest.raises(lm.LayoutError, match="copies is 1, but the 2 ranks"):
        parameters.add("bias", np.zeros(1), copies=1)
    parameters.add("bias", np.zeros(1), gradient=np.zeros(1), copies=2 + 2 * replicas.rank)
    with pytest.raises(lm.LayoutError, match=r"copies is \{'bias': 4"):
        parameters.average_gradients(norms=world)


def test_norms_over_a_sharded_model_are_right_or_fail_on_all_its_ranks(ranks):
    one_node(4).run(ranks, norms_that_could_go_wrong)


def tied_and_missing(comm):
    from layoutmath.mpi import Parameters

    parameters, gradient = Parameters(comm), np.array([2.0])
    for name in ("embedding", "head"):
        parameters.add(name, np.zeros(1))
    given = dict.fromkeys(parameters, gradient) if comm.rank else {}
    return parameters.average_gradients(given, missing="zero", norms=True)[1:]


def test_tied_weights_count_once_also_where_a_rank_has_no_gradient(ranks):
    assert one_node(2).run(ranks, tied_and_missing) == [((0, 2), 1)] * 2


def sharded_optimizer(comm):
    from layoutmath.mpi import Parameters

    parameters, weights = Parameters(comm), {"w": np.arange(6.0).reshape(2, 3).T, "b": np.array([6.0, 7.0])}
    for name, weight in weights.items():
        parameters.add(name, weight, gradient=weight * comm.rank)
    parameters.add("steps", np.zeros(1, int), kind="constant")
    share = parameters.weight_share()
    assert share.tolist() == [[6, 7, 0], [3, 1, 4], [2, 5]][comm.rank]
    assert_same(parameters.reduce_scatter_gradients(), share)
    parameters.all_gather_weights(share + parameters.reduce_scatter_gradients(op="sum", async_op=True).wait())
    assert_same(weights, {"w": 4 * np.arange(6.0).reshape(2, 3).T, "b": np.array([24.0, 28.0])})
    assert parameters.sum_gradients().arrays["b"].tolist() == [18, 21]
    with pytest.raises(lm.LayoutError, match="all_gather_weights on rank 2: share is float64 of shape"):
        parameters.all_gather_weights(np.ones(3))
    with pytest.raises(lm.LayoutError, match=r"gradients\['w'\] has shape \(2, 3\), but its weight has \(3, 2\)"):
        parameters.reduce_scatter_gradients({"w": np.ones((2, 3))}, missing="zero")


def test_sums_and_flat_shares(ranks):
    one_node(3).run(ranks, sharded_optimizer)
