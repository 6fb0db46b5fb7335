"""Read the optimizer of a Universal checkpoint: a folder for each parameter, with a file for each of its states."""

from collections.abc import Mapping
from math import prod
from typing import Any

from layoutmath.checkpoint.contents.metadata import Shape, Tensor
from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.formats.common.torch_files import TorchFile
from layoutmath.checkpoint.formats.deepspeed import files
from layoutmath.checkpoint.formats.deepspeed.model_states import CONFIG, ModelStates, zero_setting
from layoutmath.checkpoint.formats.deepspeed.steps import Count, check_against_model, count_of, same_count
from layoutmath.checkpoint.parsing import blame, expect
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.training.state import MASTER, STEP, TrainingState
from layoutmath.checkpoint.transforms import reshape
from layoutmath.errors import LayoutError

SPARE_GROUP: dict[str, Any] = {"params": []}


def read_state(source: Source, model: ModelStates) -> TrainingState[Tensor]:
    home = source.location / files.PARAMETERS
    common = TorchFile(source.open(home / files.OPTIMIZER_STATE))
    with blame(common):
        saved = expect(common.tree, dict, "what it holds")
    groups = model.groups(common, saved.get("param_groups", []))
    state: TrainingState[Tensor] = TrainingState(groups=[group for group in groups if group != SPARE_GROUP])
    folders = {child.name: child for child in home.children() if child.is_dir()}
    counts = [count_of(common, group[STEP]) for group in state.groups if STEP in group]
    for number, shapes in enumerate(model.shapes):
        if absent := [name for name in shapes if name not in folders]:
            raise LayoutError(f"{home}/{absent[0]} is missing")
        own = _add_parameters(source, state, shapes, folders) or _counts_of_stage_3(common, saved, number)
        if own:
            counts.append(same_count(own))
            counts[-1].give_to(state, shapes)

    model.complete(state, saved)
    # What is not trained has a folder too, with a float32 copy of what the module has.
    source.explain(folder / f"{files.MASTER_STEM}.pt" for name, folder in folders.items() if name in state.weights)
    if zero_setting(model.saved.get(CONFIG), "round_robin_gradients") and (name := model.stale_master(state)):
        raise LayoutError(
            f"{home}: the master of {name!r} is not its weight, since ds_to_universal scrambles a run with"
            " round_robin_gradients; convert the ZeRO checkpoint that this was made from"
        )
    check_against_model(model, state, counts)
    return state


def _add_parameters(
    source: Source, state: TrainingState[Tensor], shapes: Mapping[str, Shape], folders: Mapping[str, Location]
) -> list[Count]:
    """Those of one flat buffer, which all have the same kinds of state. Return their counts of steps."""
    stems = {files.MASTER_STEM} | {file.path.stem for name in shapes for file in folders[name].files("*.pt")}
    counts = []
    for stem in sorted(stems):
        for name, shape in shapes.items():
            file = TorchFile(source.open(folders[name] / f"{stem}.pt"))
            if stem == STEP:
                counts.append(count_of(file, file.tree))
                continue
            tensor = file.tensor(name, file.tree.get("param") if isinstance(file.tree, dict) else file.tree)
            if tensor.shape not in (shape, (prod(shape),)):
                raise LayoutError(f"{file} has the shape {tensor.shape}, but the model's {name!r} has {shape}")
            state.states.setdefault(MASTER if stem == files.MASTER_STEM else stem, {})[name] = reshape(tensor, shape)
    return counts


def _counts_of_stage_3(common: TorchFile, saved: Mapping[str, Any], number: int) -> list[Count]:
    """From there, the count of each flat buffer is in the file that all parameters share."""
    match saved:
        case {"optimizer_state_dict": {"state": dict(tables)}} if isinstance(table := tables.get(number), dict):
            return [count_of(common, table[STEP])] if STEP in table else []
    return []
