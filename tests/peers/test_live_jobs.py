"""Real trainers save their state and resume from it: FSDP2 and DDP under torchrun, and JAX with optax."""

import os
import socket
import subprocess
import sys

from tests.mpi.launch import ROOT, finish, run_python


def torchrun(ranks, module, job, folder):
    options = ["--nproc-per-node", str(ranks), "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr", "127.0.0.1"]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.Popen([*command, "-m", module, job], cwd=folder, env=env, start_new_session=True)
    assert finish(process, 200) == 0


def test_fsdp2_saves_on_two_ranks_and_resumes_on_three(tmp_path):
    torchrun(2, "tests.peers.live_jobs", "save", tmp_path)
    torchrun(3, "tests.peers.live_jobs", "resume", tmp_path)


JAX = """
import dataclasses, sys
import jax, numpy as np, optax
from layoutmath import checkpoint, mpi

comm = mpi.Communicator()
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, comm.rank, coordinator_bind_address=sys.argv[1])
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("dp", "tp"))

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class TrainState:
    params: dict
    opt_state: tuple
    key: jax.Array
    step: int

def whole(start):
    return np.arange(start, start + 32, dtype="float32").reshape(8, 4)

def state(start, *spec):
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    params = {"dense": {"kernel": jax.make_array_from_callback((8, 4), sharding, whole(start).__getitem__)}}
    adam, *rest = optax.adam(0.1).init({"dense": {"kernel": whole(0)}})
    adam = adam._replace(count=adam.count + start, mu=params)
    return TrainState(params, (adam, *rest), jax.random.key(start), start)

checkpoint.save("saved", state(5, ("dp", "tp")), comm=comm, async_op=True).wait()
assert checkpoint.inspect("saved").tensors["opt_state.0.mu.dense.kernel"].layout.mesh.size == 2
for spec in [("tp", "dp"), (None, "tp"), ()]:
    empty = state(0, *spec)
    empty.params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), empty.params)
    loaded = checkpoint.load("saved", out=empty, comm=comm)
    assert jax.tree.structure(loaded) == jax.tree.structure(empty)
    assert (loaded.step, loaded.opt_state[0].count, loaded.key) == (5, 5, jax.random.key(5))
    for kernel in (loaded.params["dense"]["kernel"], loaded.opt_state[0].mu["dense"]["kernel"]):
        assert kernel.sharding.spec == jax.P(*spec)
        assert all((shard.data == whole(5)[shard.index]).all() for shard in kernel.addressable_shards)
checkpoint.save("average", {"params": state(1).params, "average": state(2).params}, comm=comm)
loaded = checkpoint.load("average", out=dict.fromkeys(["params", "average"], state(0).params), comm=comm)
assert [tree["dense"]["kernel"].addressable_data(0)[0, 0] for tree in loaded.values()] == [1, 2]
try:
    checkpoint.save("apart", state(5, ("tp", "dp")), comm=comm)
    sys.exit("saved parts that are not one box")
except ValueError as error:
    assert "not one box" in str(error)
checkpoint.reshard("saved", "moments", only="exp_avg", comm=comm)
assert (checkpoint.load("moments")["dense.kernel"] == whole(5)).all()
"""


def test_a_jax_pytree_on_two_processes_comes_back_in_any_sharding(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_python(2, "-c", JAX, address, cwd=tmp_path, env={"JAX_PLATFORMS": "cpu"})
