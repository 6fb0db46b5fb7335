"""What the ranks of a DeepSpeed or FSDP2 job do on a CPU. `launch` starts them."""

import os
import sys
import tempfile
from argparse import Namespace
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from tests.mpi.launch import Ranks, load, locate

VOCABULARY, WIDTH, BATCH = 13, 7, 12
MOMENTS = ("exp_avg", "exp_avg_sq")
ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


@contextmanager
def launch(size):
    """Gives a function that calls `job(*arguments, **options)` on the ranks, and returns the first rank's result."""
    with tempfile.TemporaryDirectory() as meeting, Ranks(size, timeout=300, env=ENVIRONMENT) as ranks:

        def call(job, *arguments, on=None, **options):
            return ranks.call(_call, meeting, locate(job), arguments, options, on=on)[0]

        yield call


def _call(meeting, job, arguments, options):
    _join(meeting)
    return load(*job)(*arguments, **options)


@cache
def _join(meeting):
    import deepspeed
    import torch.distributed as dist
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
    first = MPI.COMM_WORLD.bcast(os.getpid())  # after a failure, new ranks meet
    dist.init_process_group("gloo", init_method=f"file://{meeting}/{first}", rank=rank, world_size=size)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # on any CPU, if slowly
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def make_model(seed):
    """Its sizes are odd, and it has tied weights, a frozen parameter and a buffer."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    hidden = nn.Linear(WIDTH, 11), nn.Tanh(), nn.Linear(11, WIDTH), nn.LayerNorm(WIDTH)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *hidden, nn.Linear(WIDTH, VOCABULARY, bias=False))
    model[-1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model.register_buffer("seen", torch.randint(1000, (3,)))
    return model


def make_optimizer(model, groups):
    import torch

    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if groups == 1:  # this one knows its parameters' names
        return torch.optim.AdamW(trained.items(), lr=0.02)
    matrices, vectors = ([own for own in trained.values() if own.ndim == ndim] for ndim in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=0.02)


def make_engine(model, config, groups=2, scheduled=False):
    import deepspeed
    import torch

    optimizer = make_optimizer(model, groups)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5) if scheduled else None
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    config = config | {"zero_optimization": buckets | config["zero_optimization"], "zero_force_ds_cpu_optimizer": False}
    config |= {"train_batch_size": BATCH, "gradient_clipping": 0.0}  # torch's optimizers do not clip
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def take_steps(model, update, steps):
    """The loss of each step. The batch is the same for any number of ranks."""
    import torch
    import torch.distributed as dist

    losses = []
    for step in steps:
        batch = torch.randint(VOCABULARY, (BATCH, 2), generator=torch.Generator().manual_seed(step))
        inputs, labels = batch.chunk(dist.get_world_size())[dist.get_rank()].T
        loss = torch.nn.functional.cross_entropy(model(inputs).float(), labels)
        update(loss)
        total = loss.detach() / dist.get_world_size()
        dist.all_reduce(total)
        losses.append(total.item())
    return losses


def train(engine, steps):
    def update(loss):
        engine.backward(loss)
        engine.step()

    return take_steps(engine, update, steps)


def as_array(tensor):
    import ml_dtypes
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16).copy()
    return np.array(tensor.detach().numpy())


def _whole_states(engine):
    for parameter, state in engine.basic_optimizer.state.items():
        for kind in MOMENTS if parameter in engine.param_names else ():  # under float16 it has masters instead
            yield kind, parameter, state[kind]


def _flat_states(engine):
    """Up to stage 2 a parameter is a view of its group's flat buffer, and its states lie alike in theirs."""
    import torch
    import torch.distributed as dist

    wrapper = engine.optimizer
    members = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups
    for parameters, group in zip(members, wrapper.optimizer.param_groups, strict=True):
        [master] = group["params"]
        for kind, part in sorted({"master": master.detach(), **wrapper.optimizer.state[master]}.items()):
            if kind != "step":
                parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
                dist.all_gather(parts, part)
                for own in parameters:
                    yield kind, own, torch.cat(parts).narrow(0, own.storage_offset(), own.numel()).view(own.shape)


def _partitioned_states(engine):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    for parameter in engine.module.parameters():
        if parameter.requires_grad:
            yield "master", parameter, safe_get_full_fp32_param(parameter)
            for kind in MOMENTS if any(engine.optimizer.optimizer.state.values()) else ():
                yield kind, parameter, safe_get_full_optimizer_state(parameter, kind)


def engine_tensors(engine):
    """Whole, by kind and name."""
    import deepspeed

    found = {}
    stage = engine.zero_optimization_stage()
    states = _partitioned_states(engine) if stage == 3 else _flat_states(engine) if stage else _whole_states(engine)
    for kind, own, state in states:
        found.setdefault(kind, {})[engine.param_names[own]] = as_array(state)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        found["weights"] = {name: as_array(weight) for name, weight in engine.module.state_dict().items()}
    return found


def engine_values(engine):
    optimizer = engine.basic_optimizer
    return {
        "steps": (engine.global_steps, engine.skipped_steps),
        "adam_steps": {float(state["step"]) for state in optimizer.state.values() if state},
        "groups": [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups],
        "scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
        "loss_scale": getattr(engine.optimizer, "cur_scale", None),
    }


def run_engine(folder, config, saves=(2,), then=(), **options):
    """Train, and save after these counts of steps. Give the last save's state, and the losses of the steps `then`."""
    engine = make_engine(make_model(0), config, **options)
    for count in saves:
        train(engine, range(engine.global_steps, count))
        engine.save_checkpoint(str(folder), client_state={"epoch": 5})
    return Namespace(tensors=engine_tensors(engine), values=engine_values(engine), losses=train(engine, then))


def resume_engine(folder, config, then=(), load_optimizer_states=True, **options):
    """As the manual does it."""
    import torch

    model = make_model(1)
    step = Path(folder, Path(folder, "latest_universal").read_text())
    module = torch.load(step / "mp_rank_00_model_states.pt", weights_only=False)["module"]
    model.load_state_dict({name: weight for name, weight in module.items() if weight.numel()}, strict=False)
    model.seen.zero_()  # the engine restores buffers itself
    engine = make_engine(model, config | {"checkpoint": {"load_universal": True}}, **options)
    _, client = engine.load_checkpoint(str(folder), load_optimizer_states=load_optimizer_states)
    for state in engine.optimizer.optimizer.state.values():
        if "step" in state:
            state["step"] = torch.as_tensor(state["step"], dtype=torch.float32).clone()
    found = Namespace(tensors=engine_tensors(engine), values=engine_values(engine), epoch=client.get("epoch"))
    found.losses = train(engine, then)
    return found


def resume_fsdp2(source, output, first, then):
    """Load, take the steps `first`, save, and go on. Give the state that was loaded and the one that was saved."""
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    model = fully_shard(make_model(2), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = make_optimizer(model, 2)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def tensors():
        current = state()
        tables = {kind: {name: own[kind] for name, own in current["optimizer"]["state"].items()} for kind in MOMENTS}
        return {
            kind: {
                name: as_array(own.full_tensor() if isinstance(own, DTensor) else own) for name, own in table.items()
            }
            for kind, table in (tables | {"weights": current["model"]}).items()
        }

    def update(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    dcp.load(loaded := state(), checkpoint_id=source)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    found = Namespace(loaded=tensors(), losses=take_steps(model, update, first), saved=tensors())
    dcp.save(state(), checkpoint_id=output)
    found.losses += take_steps(model, update, then)
    return found


def ds_to_universal(step, output):
    from deepspeed.checkpoint.ds_to_universal import main

    options = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    main(
        Namespace(
            input_folder=str(step), output_folder=str(output), num_extract_workers=1, num_merge_workers=1, **options
        )
    )
