"""A transformer block on a grid of ranks, in which only the input and the weights are given a layout.

    mpiexec -n 4 python examples/transformer_block.py

`Tensor` is a tiny DTensor. For each operation it asks `propagate` which layouts the operands need, moves them there,
and runs plain NumPy on the shards. No size divides evenly, and the result equals that of one process.
"""

from typing import NamedTuple

import numpy as np
from mpi4py import MPI

import layoutmath as lm
from layoutmath.mpi import Communicator

BATCH, SEQUENCE, HEADS, HEAD = 3, 7, 5, 4
WIDTH = HEADS * HEAD


class Tensor(NamedTuple):
    local: np.ndarray
    shape: tuple
    layout: lm.Layout


class Operations:
    """The operations of a block, on this rank's shards. `moves` lists the collective that each move amounts to."""

    def __init__(self, comm):
        self.comm, self.moves = comm, []

    def move(self, x, layout):
        if layout == x.layout:
            return x.local
        self.moves.append(lm.plan(x.shape, x.layout, layout).collective)
        return self.comm.reshard(x.local, x.shape, x.layout, layout)

    def apply(self, function, equation, *operands, linear=False):
        inputs, output = lm.propagate(
            equation, [x.shape for x in operands], [x.layout for x in operands], linear=linear
        )
        terms, result = equation.split("->")
        lengths = dict(zip(terms.replace(",", ""), [n for x in operands for n in x.shape], strict=True))
        local = function(*map(self.move, operands, inputs))
        return Tensor(local, tuple(lengths[label] for label in result), output)

    def einsum(self, equation, *operands):
        return self.apply(lambda *shards: np.einsum(equation, *shards), equation, *operands, linear=True)

    def reshape(self, x, shape):
        layout = x.layout.reshape(x.shape, shape)
        return Tensor(x.local.reshape(layout.local_shape(shape, self.comm.rank)), shape, layout)


def block(ops, x, weights):
    def normalized(x):
        mean_square = ops.apply(lambda x: np.mean(x**2, axis=-1), "bsd->bs", x)
        return ops.apply(lambda x, m: x / np.sqrt(m[..., None]), "bsd,bs->bsd", x, mean_square)

    def softmax(scores):
        exponentials = ops.apply(lambda scores: np.exp(scores / HEAD**0.5), "bhqk->bhqk", scores)
        sums = ops.einsum("bhqk->bhq", exponentials)
        return ops.apply(lambda e, sums: e / sums[..., None], "bhqk,bhq->bhqk", exponentials, sums)

    h = normalized(x)
    projected = [ops.einsum("bsd,de->bse", h, weights[name]) for name in ("query", "key", "value")]
    query, key, value = (ops.reshape(each, (BATCH, SEQUENCE, HEADS, HEAD)) for each in projected)
    attention = softmax(ops.einsum("bqhd,bkhd->bhqk", query, key))
    heads = ops.reshape(ops.einsum("bhqk,bkhd->bqhd", attention, value), x.shape)
    x = ops.apply(np.add, "bsd,bsd->bsd", x, ops.einsum("bse,ed->bsd", heads, weights["out"]))

    hidden = ops.apply(np.tanh, "bsf->bsf", ops.einsum("bsd,df->bsf", normalized(x), weights["up"]))
    return ops.apply(np.add, "bsd,bsd->bsd", x, ops.einsum("bsf,fd->bsd", hidden, weights["down"]))


def run(comm):
    """The block's whole result on rank 0, and the moves that it took."""
    mesh = lm.Mesh(dict(zip(("tp", "dp"), MPI.Compute_dims(comm.size, 2), strict=True)))
    rng, by_heads = np.random.default_rng(0), lm.Cut("tp", unit=HEAD)

    def tensor(shape, *dims):
        layout = lm.Layout(mesh, dims, uneven="ceil")
        return Tensor(layout.shard(rng.normal(size=shape) / WIDTH**0.5, comm.rank), shape, layout)

    weights = {name: tensor((WIDTH, WIDTH), None, by_heads) for name in ("query", "key", "value")}
    weights["out"] = tensor((WIDTH, WIDTH), by_heads)
    weights["up"], weights["down"] = tensor((WIDTH, 51), None, "tp"), tensor((51, WIDTH), "tp")
    ops = Operations(comm)
    y = block(ops, tensor((BATCH, SEQUENCE, WIDTH), "dp"), weights)
    return comm.gather_whole(y.local, y.shape, y.layout, root=0), ops.moves


def main(comm):
    result, moves = run(comm)
    alone = comm.split(comm.rank)
    if comm.rank == 0:
        print("moves:", ", ".join("uneven" if move is None else move.kind for move in moves))
        print(f"on {comm.size} ranks, the largest difference from one process is", np.abs(result - run(alone)[0]).max())


if __name__ == "__main__":
    main(Communicator())
