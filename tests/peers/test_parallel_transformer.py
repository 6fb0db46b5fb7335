"""The example's losses, under both launchers, beside those of the same model in one process and plain torch."""

import os
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch
import torch.nn.functional as F

from examples import parallel_transformer as example
from tests.mpi.clusters import one_node
from tests.mpi.launch import ROOT, TIMEOUT, finish, run_python


def plain_loss(w, inputs, targets):
    x = w["embedding"][inputs.T] + w["positions"]
    for layer in range(example.LAYERS):
        qkv = F.rms_norm(x, x.shape[-1:], w[f"{layer}.attention_norm"]) @ w[f"{layer}.qkv"]
        heads = [part.unflatten(2, (example.HEADS, -1)).transpose(1, 2) for part in qkv.chunk(3, 2)]
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2) @ w[f"{layer}.out"]
        x = x + F.gelu(F.rms_norm(x, x.shape[-1:], w[f"{layer}.mlp_norm"]) @ w[f"{layer}.up"]) @ w[f"{layer}.down"]
    return F.cross_entropy((x @ w["embedding"].T).transpose(1, 2), targets.T)


@pytest.fixture(scope="module")
def expected():
    weights = {name: weight.requires_grad_() for name, weight in example.initial_weights().items()}
    optimizer, losses = torch.optim.Adam(weights.values(), example.RATE), []
    for step in range(20):
        optimizer.zero_grad()
        loss = plain_loss(weights, *example.batch(step))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    return pytest.approx(losses, rel=1e-10)


def losses_in(printed):
    return [float(line.split()[-1]) for line in printed.splitlines()]


def printed_by(comm):
    with redirect_stdout(StringIO()) as printed:
        example.train(comm, comm.rank, comm.size)
    return printed.getvalue()


@pytest.mark.parametrize("size", [3, 4])
def test_over_mpi(ranks, expected, size):
    assert losses_in(one_node(size).run(ranks, printed_by)[0]) == expected


def test_under_mpiexec(expected):
    assert losses_in(run_python(2, example.__file__, env={"OMP_NUM_THREADS": "1"}).stdout) == expected


def test_under_torchrun(expected, tmp_path):
    """The ranks meet in files, and gloo stays on the loopback, so nothing listens on a network."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'rendezvous'}"]
    command += [example.__file__, (tmp_path / "store").as_uri()]
    env = os.environ | {"PYTHONPATH": str(ROOT), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    env["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    with (tmp_path / "printed").open("w") as stdout:
        assert finish(subprocess.Popen(command, env=env, stdout=stdout, start_new_session=True), TIMEOUT) == 0
    assert losses_in((tmp_path / "printed").read_text()) == expected
