"""Train a small transformer with tensor, sequence and zigzag context parallelism, and a sharded optimizer.

    mpiexec -n 4 python examples/parallel_transformer.py
    torchrun --nproc-per-node 4 examples/parallel_transformer.py [INIT_METHOD]

Every exchange is a reshard that autograd sees, so nothing here says what backward must send. No size divides evenly,
and any number of ranks prints the losses of one process. The model learns to count in steps that it must infer.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

import layoutmath as lm
from layoutmath.interop.torch.autograd import prepare

VOCABULARY, TOKENS, BATCH, LAYERS, HEADS, HEAD, HIDDEN = 11, 23, 3, 2, 5, 3, 37
WIDTH = HEADS * HEAD
STEPS, RATE = 20, 0.01


def weight_table():
    """Each weight's shape, and how tensor parallelism cuts it."""
    block = {
        "attention_norm": ((WIDTH,), ()),
        "qkv": ((WIDTH, 3 * WIDTH), (None, lm.Cut("tp", parts=(WIDTH,) * 3, unit=HEAD))),
        "out": ((WIDTH, WIDTH), (lm.Cut("tp", unit=HEAD),)),
        "mlp_norm": ((WIDTH,), ()),
        "up": ((WIDTH, HIDDEN), (None, "tp")),
        "down": ((HIDDEN, WIDTH), ("tp",)),
    }
    blocks = {f"{layer}.{name}": entry for layer in range(LAYERS) for name, entry in block.items()}
    return {"embedding": ((VOCABULARY, WIDTH), ()), "positions": ((TOKENS, WIDTH), ()), **blocks}


def initial_weights():
    torch.manual_seed(0)
    return {
        name: torch.ones(shape).double() if "norm" in name else torch.randn(shape).double() / WIDTH**0.5
        for name, (shape, _) in weight_table().items()
    }


def batch(step):
    """Inputs and targets, each of shape (TOKENS, BATCH)."""
    start, stride = torch.randint(VOCABULARY, (2, BATCH), generator=torch.Generator().manual_seed(step))
    text = (start + (1 + stride % 2) * torch.arange(TOKENS + 1)[:, None]) % VOCABULARY
    return text[:-1], text[1:]


class Transformer:
    """One rank's part of the model. Activations have the shape (TOKENS, BATCH, WIDTH)."""

    def __init__(self, mesh, rank, comm):
        def layout(*dims, **options):
            return lm.Layout(mesh, dims, uneven="balanced", **options)

        # Attention and the MLP see a zigzag of the tokens. Between them, "tp" cuts that once more.
        zigzag = lm.Cut("cp", zigzag=True)
        context, self.sequence = layout(zigzag), layout((zigzag, "tp"))
        activations, terms = (TOKENS, BATCH, WIDTH), context.replace(partial="tp")
        self.gather_sequence = prepare(activations, self.sequence, context, grad=terms, comm=comm)
        self.scatter_sequence = prepare(activations, terms, self.sequence, comm=comm)

        # A rank's queries attend to the keys and values of all tokens.
        own, every = layout(zigzag, None, None, "tp"), layout(None, None, None, "tp")
        self.gather_context = prepare(
            (TOKENS, BATCH, 2, HEADS, HEAD), own, every, grad=every.replace(partial="cp"), comm=comm
        )
        self.mask = context.shard(torch.arange(TOKENS), rank)[:, None] >= torch.arange(TOKENS)
        self.total = prepare((), layout(partial=("cp", "tp")), layout(), comm=comm)

        # The optimizer has a flat share of each weight. Forward gathers the shares, so backward reduce-scatters.
        self.rank, self.shares, self.gather_weight = rank, {}, {}
        for name, whole in initial_weights().items():
            _, dims = weight_table()[name]
            used = layout(*dims)
            stored = layout(*dims, flat=lm.Cut(used.copy_axes))
            self.shares[name] = stored.shard(whole, rank).requires_grad_()
            gradients = used.replace(partial=used.copy_axes)
            self.gather_weight[name] = prepare(whole.shape, stored, used, grad=gradients, comm=comm)

    def weight(self, name):
        return self.gather_weight[name](self.shares[name])

    def attention(self, x, layer):
        qkv = (x @ self.weight(f"{layer}.qkv")).unflatten(2, (3, -1, HEAD))
        keys, values = self.gather_context(qkv[:, :, 1:]).unbind(2)
        by_head = (tensor.permute(1, 2, 0, 3) for tensor in (qkv[:, :, 0], keys, values))
        attended = F.scaled_dot_product_attention(*by_head, attn_mask=self.mask)
        return attended.permute(2, 0, 1, 3).flatten(2) @ self.weight(f"{layer}.out")

    def mlp(self, x, layer):
        return F.gelu(x @ self.weight(f"{layer}.up")) @ self.weight(f"{layer}.down")

    def loss(self, inputs, targets):
        inputs, targets, places = (self.sequence.shard(x, self.rank) for x in (inputs, targets, torch.arange(TOKENS)))
        embedding = self.weight("embedding")
        x = embedding[inputs] + self.weight("positions")[places, None]
        for layer in range(LAYERS):
            for part in (self.attention, self.mlp):
                normed = F.rms_norm(x, (WIDTH,), self.weight(f"{layer}.{part.__name__}_norm"))
                x = x + self.scatter_sequence(part(self.gather_sequence(normed), layer))
        own = F.cross_entropy((x @ embedding.T).flatten(0, 1), targets.flatten(), reduction="sum")
        return self.total(own) / (TOKENS * BATCH)


def train(comm, rank, size):
    tp = 2 if size % 2 == 0 else 1
    model = Transformer(lm.Mesh({"cp": size // tp, "tp": tp}), rank, comm)
    optimizer = torch.optim.Adam(model.shares.values(), RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model.loss(*batch(step))
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.12f}", flush=True)


def main(init_method="env://"):
    if dist.is_torchelastic_launched():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", init_method, rank=rank, world_size=size)
        train(dist.group.WORLD, rank, size)
        dist.destroy_process_group()
    else:
        from layoutmath.mpi import Communicator

        comm = Communicator()
        train(comm, comm.rank, comm.size)


if __name__ == "__main__":
    main(*sys.argv[1:])
