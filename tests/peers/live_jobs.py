"""Jobs that save and load their own state under torchrun, where MPI cannot be imported."""

import json
import sys
import time
import warnings
from pathlib import Path

sys.modules["mpi4py"] = None

import pytest  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor  # noqa: E402

import layoutmath as lm  # noqa: E402
from layoutmath import checkpoint  # noqa: E402
from layoutmath.checkpoint.sinks.files import Writer  # noqa: E402
from tests.peers import checkpoint_jobs  # noqa: E402

WHOLE = torch.arange(35.0).view(7, 5)


def training(mesh):
    model, optimizer, step = checkpoint_jobs.training(mesh)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], gamma=0.3)

    def steps(numbers):
        return [(step(number), scheduler.step())[0] for number in numbers]

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, steps


def save(mesh):
    state, steps = training(mesh)
    checkpoint.save("untrained", state, comm=dist.group.WORLD)
    steps(range(3))
    checkpoint.save("dcp", state, format="dcp", comm=dist.group.WORLD)
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(*list(state.values())[:2]), strict=True)),
        checkpoint_id="torchs",
    )
    state["model"].unshard()  # as an evaluation leaves it
    handle = checkpoint.save("ours", dict(reversed(state.items())), comm=dist.group.WORLD, async_op=True)
    Path("losses.json").write_text(json.dumps(steps(range(3, 7))))
    handle.wait()

    torch.manual_seed(dist.get_rank())
    own = {"rng": checkpoint.PerRank(torch.get_rng_state())}
    checkpoint.save("rng", own, comm=dist.group.WORLD)
    drawn = torch.rand(3)
    torch.set_rng_state(checkpoint.load("rng", out=own, comm=dist.group.WORLD)["rng"].value)
    assert torch.equal(torch.rand(3), drawn)

    partial = DTensor.from_local(WHOLE, mesh, [Partial()])
    with pytest.raises(lm.LayoutError, match="no partial values"):
        checkpoint.save("partial", {"w": partial}, comm=dist.group.WORLD)
    columns = {"w": distribute_tensor(WHOLE, mesh, [Shard(1)])}
    with pytest.raises(lm.LayoutError, match="pass their process group as comm="):
        checkpoint.save("alone", columns)
    data_parallel()

    take = Writer.take  # this save is still running when the job destroys its group and exits
    Writer.take = lambda *arguments: time.sleep(1) or take(*arguments)
    checkpoint.save("last", columns, comm=dist.group.WORLD, async_op=True)


def data_parallel():
    """Plain tensors under DDP's wrapper, a tied weight, and the dicts that `state_dict` gives."""

    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
        model[2].weight = model[0].weight
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = make(0)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(torch.randn(4, 3) + dist.get_rank()).square().sum().backward()
    optimizer.step()
    checkpoint.save("objects", {"model": wrapped, "optimizer": optimizer}, comm=dist.group.WORLD)
    for buffer in model.buffers():  # the ranks' statistics differ, and DDP goes on with those of the first
        dist.broadcast(buffer, 0)
    checkpoint.save("dicts", {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, comm=dist.group.WORLD)
    assert "optimizer.state.0.weight.exp_avg" in checkpoint.inspect("objects").tensors
    for source in ("objects", "dicts"):
        new, its_optimizer = make(1)
        if source == "objects":
            checkpoint.load(source, out={"model": new, "optimizer": its_optimizer}, comm=dist.group.WORLD)
        else:
            state = {"model": new.state_dict(), "optimizer": its_optimizer.state_dict()}
            its_optimizer.load_state_dict(checkpoint.load(source, out=state, comm=dist.group.WORLD)["optimizer"])
        torch.testing.assert_close(new.state_dict(), model.state_dict(), rtol=0, atol=0)
        found, expected = its_optimizer.state_dict(), optimizer.state_dict()
        torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0)
        assert found["param_groups"] == expected["param_groups"]


def resume(mesh):
    expected = pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-12)
    for source in ("ours", "dcp"):
        state, steps = training(mesh)
        checkpoint.load(source, out=state, comm=dist.group.WORLD)
        assert steps(range(3, 7)) == expected

    state, steps = training(mesh)
    checkpoint.load("untrained", out=state, comm=dist.group.WORLD)
    assert steps(range(7))[3:] == expected

    # torch reads ours, and we read torch's into the dicts that it makes.
    for source, load in (("dcp", dcp.load), ("torchs", None)):
        state, steps = training(mesh)
        weights, moments = get_state_dict(state["model"], state["optimizer"])
        if load:
            load({"model": weights, "optimizer": moments}, checkpoint_id=source)
        else:
            checkpoint.load(source, out={"model": weights, "optimizer": moments}, comm=dist.group.WORLD)
        set_state_dict(state["model"], state["optimizer"], model_state_dict=weights, optim_state_dict=moments)
        checkpoint.load("ours", out=state, skip=["model", "optimizer"], comm=dist.group.WORLD)
        assert steps(range(3, 7)) == expected

    with pytest.raises(lm.LayoutError, match="each of 2 ranks, and cannot be given to 3"):
        checkpoint.load("rng", out={"rng": checkpoint.PerRank()}, comm=dist.group.WORLD)
    for placement in (Shard(0), Replicate()):
        out = {"w": distribute_tensor(torch.zeros(7, 5, dtype=torch.bfloat16), mesh, [placement])}
        checkpoint.load("last", out=out, cast=True, comm=dist.group.WORLD)
        assert torch.equal(out["w"].full_tensor(), WHOLE.bfloat16())

    wide = torch.arange(6000.0).reshape(100, 60)  # whose columns the ranks read as a team
    checkpoint.save("wide", {"w": wide}, comm=dist.group.WORLD)
    out = {"w": distribute_tensor(torch.zeros(100, 60, dtype=torch.bfloat16), mesh, [Shard(1)])}
    checkpoint.load("wide", out=out, cast=True, comm=dist.group.WORLD)
    assert torch.equal(out["w"].full_tensor(), wide.bfloat16())

    part, group = DeviceMesh("cpu", [1, 2]), dist.new_group([1, 2])
    cut = {"w": distribute_tensor(WHOLE, part, [Shard(0)], src_data_rank=None)}
    checkpoint.save("by all", cut, comm=dist.group.WORLD)
    if dist.get_rank():
        checkpoint.save("by two", cut, comm=group, async_op=True).wait()
        checkpoint.verify("by two", "by all")
        checkpoint.verify("by two", "last")


if __name__ == "__main__":
    warnings.filterwarnings("error", module="layoutmath|__main__", category=UserWarning)
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    dist.destroy_process_group()
