import contextlib
from datetime import timedelta
from itertools import product

import numpy as np
import pytest

from layoutmath import pipeline
from tests.pipeline.cases import NAMES, build
from tests.pipeline.runs import CHECKS

torch = pytest.importorskip("torch")

from torch.distributed.pipelining import PipelineStage  # noqa: E402
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime  # noqa: E402

from tests.peers.torch_schedules import build_order_alone, stand_in_stages  # noqa: E402


@pytest.mark.parametrize(
    ("name", "kind", "chunk_counts"),
    [
        ("vpp", "ScheduleInterleaved1F1B", [2, 3]),
        ("zero_bubble", "ScheduleInterleavedZeroBubble", [1, 2, 3]),
        ("zbv", "ScheduleZBVZeroBubble", [2]),
        ("dualpipev", "ScheduleDualPipeV", [2]),
    ],
)
def test_orders_equal_torchs(name, kind, chunk_counts):
    compared = 0
    for stages, micro_batches, chunks in product(range(1, 6), range(1, 17), chunk_counts):
        if name == "vpp" and micro_batches > 2 * stages and micro_batches % stages:
            continue  # torch spreads the remainder over the groups; vpp gives it to the first
        theirs = None
        with contextlib.suppress(ValueError):
            theirs = build_order_alone(kind, stages, micro_batches, chunks)
        if theirs:
            orders = [[str(action) for action in theirs[stage] if action] for stage in range(stages)]
            assert pipeline.check(orders) == build(name, stages, micro_batches, chunks)
            compared += 1
    assert compared > 50


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 4), (4, 3), (3, 7)])
def test_torch_loads_our_files_and_we_load_its(tmp_path, name, stages, micro_batches):
    ours = build(name, stages, micro_batches, slices=1)
    for form in ("compute_only", "compute_comms"):
        pipeline.write_csv(ours, tmp_path / "ours.csv", transfers=form == "compute_comms")
        runtime = _PipelineScheduleRuntime(stand_in_stages(stages, len(ours.placement)), micro_batches)
        runtime._load_csv(tmp_path / "ours.csv", form)
        assert runtime.stage_index_to_group_rank == dict(enumerate(ours.placement))
        runtime._dump_csv(tmp_path / "theirs.csv", "compute_comms")
        assert pipeline.read_csv(tmp_path / "theirs.csv") == ours


def train_on_gloo(rank, folder):
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    for name, form in product(["vpp2", "zbv", "dualpipev"], ["compute_only", "compute_comms"]):
        schedule, path = build(name, 2, 3), folder / f"{rank}.csv"
        pipeline.write_csv(schedule, path, transfers=form == "compute_comms")
        torch.manual_seed(0)
        pieces = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(4)]
        x, target = torch.randn(2, 6, 4)
        torch.nn.functional.mse_loss(torch.nn.Sequential(*pieces)(x), target).backward()
        mine = [index for index, stage in enumerate(schedule.placement) if stage == rank]
        expected = [pieces[index][0].weight.grad for index in mine]
        torch.nn.Sequential(*pieces).zero_grad()

        stages = [PipelineStage(pieces[index], index, 4, torch.device("cpu")) for index in mine]
        runtime = _PipelineScheduleRuntime(stages, 3, loss_fn=torch.nn.functional.mse_loss)
        runtime._load_csv(path, form)
        runtime.step(*([x] if 0 in mine else []), target=target if 3 in mine else None)
        torch.testing.assert_close([pieces[index][0].weight.grad for index in mine], expected)
    torch.distributed.destroy_process_group()


def test_torch_trains_by_our_files_at_sizes_that_it_cannot_build(tmp_path):
    torch.multiprocessing.spawn(train_on_gloo, (tmp_path,), nprocs=2)


def run_on_gloo(rank, folder):
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=4, rank=rank)
    for i, (check, arguments) in enumerate(row for name, row in CHECKS.items() if name not in NAMES[:5]):
        check(torch.distributed.group.WORLD, rank, torch.tensor, *arguments, blocking=i % 3 == 1)
    odd = torch.distributed.new_group([1, 3])
    if rank % 2:
        values_arrive_as_they_left(odd)
        autograd_gives_the_gradients_of_one_process(odd)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def values_arrive_as_they_left(group):
    tensors = [
        torch.arange(6.0).view(2, 3).T.bfloat16(),
        torch.tensor(True),
        torch.empty(0, 2),
        torch.tensor([1j]).conj(),
    ]
    tensors += [torch.arange(9)[3::6], torch.ones(1).expand(3)]
    value = {"tensors": tensors, 1: (None, 2.5, "text", True), "array": np.arange(4, dtype="f2")[::-1]}
    outputs = pipeline.run(build("gpipe", 2, 1), group, forward=lambda block, x: (value if x is None else x, None))
    assert repr(outputs) == repr([value] if group.rank() else [])


def autograd_gives_the_gradients_of_one_process(group):
    torch.manual_seed(0)
    schedule, batch = build("zbv", 2, 3), torch.randn(3, 5, 4)
    pieces = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(4)))
    pieces[0].requires_grad_(False)
    expected = torch.autograd.grad(pieces(batch).square().sum(), [piece.weight for piece in pieces[1:]])

    def forward(block, x):
        x = batch[block.micro] if x is None else x["hidden"][0].requires_grad_(block.piece > 1)
        y = pieces[block.piece](x)
        y = y.square().sum() if block.piece == 3 else y
        assert x.is_leaf  # also from piece 1 to piece 2, which share a stage
        return {"hidden": [y]}, (x, y)

    def backward(block, saved, dy):
        x, y = saved
        y.backward(dy)
        return x.grad

    pipeline.run(schedule, group, forward=forward, backward=backward)
    for piece, gradient in enumerate(expected, 1):
        if schedule.placement[piece] == group.rank():
            torch.testing.assert_close(pieces[piece].weight.grad, gradient)


def test_our_runner_over_a_torch_group(tmp_path):
    torch.multiprocessing.spawn(run_on_gloo, (tmp_path,), nprocs=4)
