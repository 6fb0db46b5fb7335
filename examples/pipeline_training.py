"""Train a small NumPy network through a pipeline, a stage on each rank, and compare with one process.

    mpiexec -n 3 python examples/pipeline_training.py [SCHEDULE ...]

Each piece of the model is one layer. A layer sees the running sum of the tokens up to its own, so that, as with causal
attention, a slice of a micro-batch depends on the slices before it.
"""

import sys

import numpy as np

from layoutmath import pipeline
from layoutmath.mpi import Communicator

MICRO_BATCHES, TOKENS, WIDTH, STEPS, RATE = 5, 6, 8, 3, 0.5
SIZES = {
    "gpipe": {},
    "1f1b": {},
    "vpp": {"chunks": 2},
    "vpp2": {"chunks": 3},
    "seqpipe": {"chunks": 2, "slices": 3},
    "zero_bubble": {"chunks": 2},
    "zbv": {},
    "dualpipev": {},
}
INPUTS, TARGETS = np.random.default_rng(0).uniform(-0.5, 0.5, (2, MICRO_BATCHES, TOKENS, WIDTH))


def initial_weights(piece):
    return np.random.default_rng(piece + 1).normal(0, 0.5 / np.sqrt(WIDTH), (WIDTH, WIDTH))


class Stage:
    """The layers of one rank."""

    def __init__(self, schedule, rank):
        self.last, self.length = len(schedule.placement) - 1, TOKENS // schedule.slices
        self.weights = {piece: initial_weights(piece) for piece, at in enumerate(schedule.placement) if at == rank}

    def start_step(self):
        self.gradients = {piece: np.zeros((WIDTH, WIDTH)) for piece in self.weights}
        self.earlier, self.later = {}, {}  # by piece and micro-batch: what one slice hands to the next, and back

    def forward(self, block, x):
        tokens, key = slice(block.slice * self.length, (block.slice + 1) * self.length), (block.piece, block.micro)
        x = INPUTS[block.micro, tokens] if block.piece == 0 else x
        context = self.earlier.get(key, 0) + np.cumsum(x, axis=0)
        self.earlier[key] = context[-1]
        y = np.tanh(context @ self.weights[block.piece])
        saved = {"context": context, "y": y}
        if block.piece < self.last:
            return y, saved
        saved["error"] = y - TARGETS[block.micro, tokens]
        return np.sum(saved["error"] ** 2) / TARGETS.size, saved

    def backward(self, block, saved, dy):
        key = block.piece, block.micro
        dy = 2 * saved["error"] / TARGETS.size if block.piece == self.last else dy
        saved["dz"] = dy * (1 - saved["y"] ** 2)
        dx = self.later.get(key, 0) + np.cumsum((saved["dz"] @ self.weights[block.piece].T)[::-1], axis=0)[::-1]
        self.later[key] = dx[0]
        return dx

    def weight(self, block, saved, dy):
        self.gradients[block.piece] += saved["context"].T @ saved["dz"]


def one_process(weights):
    """The loss and every layer's gradient, on the whole batch at once."""
    x, tape, gradients = INPUTS, [], []
    for w in weights:
        context = np.cumsum(x, axis=1)
        x = np.tanh(context @ w)
        tape.append((w, context, x))
    dy = 2 * (x - TARGETS) / TARGETS.size
    for w, context, y in reversed(tape):
        dz = dy * (1 - y**2)
        gradients.insert(0, np.einsum("mti,mto->io", context, dz))
        dy = np.cumsum((dz @ w.T)[:, ::-1], axis=1)[:, ::-1]
    return np.mean((x - TARGETS) ** 2), gradients


def train(comm, name):
    schedule = pipeline.schedule(name, stages=comm.size, micro_batches=MICRO_BATCHES, **SIZES[name])
    stage, losses = Stage(schedule, comm.rank), []
    whole = [initial_weights(piece) for piece in range(len(schedule.placement))]
    for _ in range(STEPS):
        stage.start_step()
        outputs = pipeline.run(schedule, comm, forward=stage.forward, backward=stage.backward, weight=stage.weight)
        losses.append(comm.all_reduce(np.array(sum(outputs), float)))

        loss, gradients = one_process(whole)
        np.testing.assert_allclose(losses[-1], loss)
        for piece, gradient in stage.gradients.items():
            np.testing.assert_allclose(gradient, gradients[piece], atol=1e-14)
            stage.weights[piece] -= RATE * gradient
        whole = [w - RATE * gradient for w, gradient in zip(whole, gradients, strict=True)]
    if comm.rank == 0:
        print(f"{name:<12} loss {losses[0]:.4f} -> {losses[-1]:.4f}, with the gradients of one process")


if __name__ == "__main__":
    world = Communicator()
    for name in sys.argv[1:] or SIZES:
        train(world, name)
