"""Train a small network on scikit-learn's digits, data-parallel, with uneven batches and a sharded optimizer.

    mpiexec -n 3 python examples/data_parallel_digits.py [WEIGHTS.npz]

Every rank has the whole model and a different share of each batch, but Adam's state for only its own range of the
weights. A step is a reduce-scatter of the gradient, an update of that range, and an all-gather of the weights. Any
number of ranks reaches the same weights, within float32 rounding. Without a sharded optimizer, a step would
need only `parameters.average_gradients()`.
"""

import sys
from math import prod

import numpy as np

import layoutmath as lm
from layoutmath.mpi import Communicator, Parameters

PIXELS, HIDDEN, CLASSES = 64, 31, 10
SHAPES = {"w1": (PIXELS, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}
SIZE = sum(map(prod, SHAPES.values()))  # 2,335, which neither 2 nor 3 divides
TRAIN, BATCH, EPOCHS = 1501, 100, 6  # an epoch ends with a batch of one image, so some ranks get none
RATE, BETA1, BETA2, EPSILON, MAX_NORM = 0.01, 0.9, 0.999, 1e-6, 1.0


def read_digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return (images[order] / 16).astype(np.float32), labels[order]


def named_views(flat):
    parts = np.split(flat, np.cumsum([prod(shape) for shape in SHAPES.values()])[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(SHAPES.items(), parts, strict=True)}


def forward(weights, images):
    hidden = np.tanh(images @ weights["w1"] + weights["b1"])
    logits = hidden @ weights["w2"] + weights["b2"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def backward(weights, gradients, images, labels):
    """Write the gradient of the loss, summed over these images, and return that loss."""
    hidden, error = forward(weights, images)
    right = np.arange(len(labels)), labels
    loss = -np.log(error[right]).sum()
    error[right] -= 1
    inner = error @ weights["w2"].T * (1 - hidden**2)
    gradients["w1"][:], gradients["b1"][:] = images.T @ inner, inner.sum(axis=0)
    gradients["w2"][:], gradients["b2"][:] = hidden.T @ error, error.sum(axis=0)
    return loss


class ShardedAdam:
    """Adam on a flat vector of weights, of which each rank updates one range."""

    def __init__(self, comm, weights):
        ranges = lm.Layout(lm.Mesh({"dp": comm.size}), ("dp",), uneven="balanced")
        self.comm, self.weights, self.steps = comm, weights, 0
        self.counts = [ranges.local_shape(weights.shape, rank)[0] for rank in range(comm.size)]
        self.mine = ranges.slices(weights.shape, comm.rank)
        self.mean, self.square = np.zeros((2, self.counts[comm.rank]), np.float32)

    def step(self, summed_gradient, batch_size):
        # A mean over the ranks would weigh the images of a small share more, so sum and divide by the whole batch.
        gradient = self.comm.reduce_scatter(summed_gradient, counts=self.counts, op="sum") / batch_size
        norm = np.sqrt(self.comm.all_reduce(np.array([gradient @ gradient]))[0])
        gradient *= MAX_NORM / max(norm, MAX_NORM)

        self.steps += 1
        self.mean += (1 - BETA1) * (gradient - self.mean)
        self.square += (1 - BETA2) * (gradient**2 - self.square)
        mean, square = self.mean / (1 - BETA1**self.steps), self.square / (1 - BETA2**self.steps)
        updated = self.weights[self.mine] - RATE * mean / (np.sqrt(square) + EPSILON)
        self.comm.all_gather(updated, axis=0, out=self.weights)


def my_share(comm, rows):
    """Rank r takes a share in proportion to r + 1, as if the later ranks were faster."""
    ends = np.cumsum(range(comm.size + 1))
    start, stop = len(rows) * ends[comm.rank : comm.rank + 2] // ends[-1]
    return rows[start:stop]


def main(comm, path=None):
    images, labels = comm.broadcast(read_digits() if comm.rank == 0 else None)

    flat_weights = np.random.default_rng(comm.rank).normal(0, 0.1, SIZE).astype(np.float32)
    flat_gradient = np.zeros_like(flat_weights)
    weights, gradients = named_views(flat_weights), named_views(flat_gradient)
    parameters = Parameters(comm)
    for name, weight in weights.items():
        parameters.add(name, weight)
    parameters.broadcast()  # each rank drew its own; start from those of rank 0
    optimizer = ShardedAdam(comm, flat_weights)

    for epoch in range(1, EPOCHS + 1):
        order, loss = np.random.default_rng(epoch).permutation(TRAIN), 0.0
        for batch in np.split(order, range(BATCH, TRAIN, BATCH)):
            rows = my_share(comm, batch)
            loss += float(backward(weights, gradients, images[rows], labels[rows]))
            optimizer.step(flat_gradient, len(batch))

        rows = my_share(comm, np.arange(TRAIN, len(labels)))
        right = np.sum(forward(weights, images[rows])[1].argmax(axis=1) == labels[rows])
        totals = comm.all_reduce({"loss": np.array(loss), "right": np.array(right)})
        if comm.rank == 0:
            accuracy = totals["right"] / (len(labels) - TRAIN)
            print(f"epoch {epoch:2}: loss {totals['loss'] / TRAIN:.4f}, held-out accuracy {accuracy:.3f}")

    if path is not None and comm.rank == 0:
        np.savez(path, **weights)


if __name__ == "__main__":
    main(Communicator(), *sys.argv[1:])  # once that exists, an uncaught exception on one rank ends the whole job
