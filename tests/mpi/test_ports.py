"""A program of ChainerMN's and one of NNabla's, written with the calls that docs/frameworks.md gives for theirs.

Each trains a network of two layers in NumPy, and must reach the weights of one process that sees all the data.
"""

import numpy as np

from tests.mpi.clusters import one_node

CONFIGURATION = {"batch": 4, "rate": 0.1, "steps": 3, "out": "result"}


def dataset(ranks):
    """For each of so many ranks, a batch for each step."""
    rng, shape = np.random.default_rng(0), (ranks, CONFIGURATION["steps"], CONFIGURATION["batch"])
    return rng.normal(size=(*shape, 5)), rng.normal(size=(*shape, 2))


def initial_weights(seed):
    rng = np.random.default_rng(seed)
    return {"first": rng.normal(size=(5, 3)), "second": rng.normal(size=(3, 2))}


def loss_and_gradients(weights, x, y):
    hidden = np.tanh(x @ weights["first"])
    error = hidden @ weights["second"] - y
    inner = error @ weights["second"].T * (1 - hidden**2)
    return float((error**2).sum() / 2 / len(x)), {"first": x.T @ inner / len(x), "second": hidden.T @ error / len(x)}


def in_one_process(ranks):
    weights, (xs, ys) = initial_weights(0), dataset(ranks)
    for step in range(CONFIGURATION["steps"]):
        loss, gradients = loss_and_gradients(weights, np.concatenate(xs[:, step]), np.concatenate(ys[:, step]))
        for name, weight in weights.items():
            weight -= CONFIGURATION["rate"] * gradients[name]
    return weights, loss


def chainermn_dual_parallel(comm):
    """After train_mnist_dual_parallel.py: pairs of ranks have a layer each, and the pairs are data-parallel."""
    from layoutmath.mpi import Parameters

    options = comm.broadcast(CONFIGURATION if comm.rank == 0 else None)  # bcast_obj
    data_comm, model_comm = comm.split(comm.rank % 2, comm.rank), comm.split(comm.rank // 2, comm.rank)
    name = ("first", "second")[model_comm.rank]
    weight, parameters = initial_weights(data_comm.rank)[name], Parameters(data_comm)
    parameters.add(name, weight)
    parameters.broadcast()  # bcast_data
    batches = data_comm.scatter(list(dataset(data_comm.size)[model_comm.rank]) if data_comm.rank == 0 else None)

    for batch in batches:
        if name == "first":
            hidden = np.tanh(batch @ weight)
            model_comm.send(hidden, 1)
            loss, arriving = model_comm.recv(1)
            gradient = batch.T @ (arriving * (1 - hidden**2))
        else:
            hidden = model_comm.recv(0)
            error = hidden @ weight - batch
            loss, gradient = float((error**2).sum() / 2 / len(batch)), hidden.T @ error / len(batch)
            model_comm.send((loss, error @ weight.T / len(batch)), 0)
        averaged = parameters.average_gradients({name: gradient}, missing="zero")  # multi_node_mean_grad
        weight -= options["rate"] * averaged.arrays[name]
    report = data_comm.all_reduce({"main/loss": loss})  # allreduce_obj, as in create_multi_node_evaluator
    assert data_comm.mpi_comm.size == data_comm.size
    return {name: weight}, report["main/loss"] / data_comm.size


def nnabla_classification(comm):
    """After multi_device_multi_process_classification.py: the loss is divided beforehand, and gradients are summed."""
    from layoutmath.mpi import Parameters

    weights, parameters = initial_weights(0), Parameters(comm)
    gradients = {name: np.empty_like(weight) for name, weight in weights.items()}
    for name, weight in weights.items():  # add_context_and_parameters
        parameters.add(name, weight, gradient=gradients[name])
    comm.create_group("ends", [0, 2])  # new_group
    assert (comm.groups.get("ends", ()), comm.groups.get("other", ())) == ((0, 2), ())  # find_group
    comm.free_group("ends")
    comm.barrier()

    for step, batch in enumerate(zip(*(array[comm.rank] for array in dataset(comm.size)), strict=True)):
        loss, found = loss_and_gradients(weights, *batch)
        for name, gradient in gradients.items():
            gradient[...] = found[name] / comm.size
        arrays = list(gradients.values())
        share = comm.reduce_scatter(arrays, axis=None)
        if step % 2:
            parameters.sum_gradients()  # allreduce
        else:
            comm.all_reduce(arrays, out=arrays)
        assert (comm.all_gather(share, axis=0) == np.concatenate(arrays, axis=None)).all()
        for name, weight in weights.items():
            weight -= CONFIGURATION["rate"] * gradients[name]
    return weights, comm.all_reduce(loss, op="mean")  # division=True


def assert_as_in_one_process(results, replicas):
    expected, expected_loss = in_one_process(replicas)
    for weights, loss in results:
        np.testing.assert_allclose(loss, expected_loss, rtol=1e-12)
        for name, weight in weights.items():
            np.testing.assert_allclose(weight, expected[name], rtol=1e-12)


def test_chainermns_data_and_model_parallel_example(ranks):
    assert_as_in_one_process(one_node(6).run(ranks, chainermn_dual_parallel), 3)


def test_nnablas_data_parallel_example(ranks):
    assert_as_in_one_process(one_node(3).run(ranks, nnabla_classification), 3)
