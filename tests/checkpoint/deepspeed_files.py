"""ZeRO checkpoints made with NumPy alone. `tests/peers` has those of the real engine."""

from math import prod
from pathlib import Path

import numpy as np

from tests.checkpoint.containers.archives import torch_save
from tests.checkpoint.files import BFLOAT16, arange, known, put

GROUPS = ({"embed.weight": (7, 3), "layer.weight": (3, 3)}, {"layer.bias": (3,), "gain": ()})
FROZEN, BUFFERS = {"frozen.weight": arange(2, 5, dtype=BFLOAT16)}, {"seen": arange(3, dtype="int64")}
TIES = {"head.weight": "embed.weight"}
KINDS = ("master", "exp_avg", "exp_avg_sq")


def contents(groups=GROUPS, step=2):
    """By kind and name. Masters have more digits than their weights."""
    random = np.random.default_rng(step)
    shapes = {name: shape for group in groups for name, shape in group.items()}
    found = {kind: {name: random.random(shape, np.float32) for name, shape in shapes.items()} for kind in KINDS}
    weights = {name: master.astype(known(BFLOAT16)) for name, master in found["master"].items()}
    ties = {alias: weights[owner] for alias, owner in TIES.items() if owner in weights}
    return found | {"weights": weights | ties | FROZEN | BUFFERS}


def _parts(array, ranks, multiple=1):
    """Equal parts of the flattened array, with zeros at the end."""
    return np.split(np.pad(array.ravel(), (0, -array.size % (multiple * ranks))), ranks)


def _flat_buffer(arrays, stage, ranks, gap):
    """Each rank's part."""
    if stage == 3:
        return [np.concatenate(own) for own in zip(*(_parts(array, ranks) for array in arrays), strict=True)]
    return _parts(np.concatenate([np.pad(array.ravel(), (0, gap)) for array in arrays]), ranks, 2)


def _optimizer_states(tensors, groups, stage, ranks, step, gap):
    """Each rank's."""
    flat = {
        kind: [_flat_buffer([tensors[kind][name] for name in group], stage, ranks, gap) for group in groups]
        for kind in KINDS
    }
    settings = [{"lr": 0.1 / (1 + number), "betas": (0.9, 0.95), "params": [number]} for number in range(len(groups))]
    used = [sum(prod(shape) + gap for shape in group.values()) for group in groups]
    for rank in range(ranks):
        states = {
            number: {"step": np.array(step, np.float32), **{kind: flat[kind][number][rank] for kind in KINDS[1:]}}
            for number in range(len(groups))
        }
        inner, masters = {"state": states, "param_groups": settings}, [parts[rank] for parts in flat["master"]]
        if stage == 3:
            yield {"partition_count": ranks, "fp32_flat_groups": masters, "optimizer_state_dict": inner}
        else:
            yield {
                "partition_count": [ranks] * len(groups),
                "single_partition_of_fp32_groups": [
                    part[: max(total - rank * len(part), 0)] for part, total in zip(masters, used, strict=True)
                ],
                "base_optimizer_state": inner,
                "param_alignment_paddings": [[gap] * len(group) for group in groups],
            }


def save(run, stage, ranks, *, groups=GROUPS, step=2, gap=0, encode=torch_save, **more):
    """Write the step's folder and return it. `more` goes into the model's files."""
    folder, tensors = Path(run, f"global_step{step}"), contents(groups, step)
    put(Path(run, "latest"), folder.name)
    for rank, saved in enumerate(_optimizer_states(tensors, groups, stage, ranks, step, gap)):
        put(folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", encode({"optimizer_state_dict": saved}))

    model = {"module": tensors["weights"], "param_shapes": list(groups), "buffer_names": list(BUFFERS)}
    model |= {"shared_params": TIES, "dp_world_size": ranks, "mp_world_size": 1, "global_steps": step, **more}
    if stage < 3:
        put(folder / "mp_rank_00_model_states.pt", encode(model))
        return folder
    model["module"] = {name: arange(0, dtype=BFLOAT16) for name in tensors["weights"]} | BUFFERS
    model["frozen_param_shapes"] = {name: array.shape for name, array in FROZEN.items()}
    for rank in range(ranks):
        model["frozen_param_fragments"] = {name: _parts(array, ranks)[rank] for name, array in FROZEN.items()}
        put(folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt", encode(model))
    return folder
