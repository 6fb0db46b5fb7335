"""The files of a DeepSpeed run: which folder is the step to read, and which file there is which rank's."""

import re

from layoutmath.checkpoint.formats.base import Source
from layoutmath.checkpoint.parsing import blame, listing
from layoutmath.checkpoint.storage.base import Location
from layoutmath.errors import LayoutError
from layoutmath.text import decode_text

LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"
MODEL_STATES = "mp_rank_00_model_states.pt"  # stages 0 to 2 have one
RANK_MODEL_STATES = "zero_pp_rank_{}_mp_rank_00_model_states.pt"  # stage 3 has one for each rank
RANK_OPTIMIZER_STATES = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
# Of a Universal checkpoint: the folder with a folder for each parameter, and two kinds of file in it.
PARAMETERS, OPTIMIZER_STATE, MASTER_STEM = "zero", "optimizer_state.pt", "fp32"

_STATE_FILES = ("*_model_states.pt", "*_optim_states.pt")
_RANK = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]{1,7})_mp_rank_00_(model|optim)_states\.pt")
_SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")  # which the engine copies beside its steps
_MAX_TAG = 4096
_NOT_READ = {
    r"layer_[0-9]+-.*": "pipeline parallelism",
    r"(layer_[0-9]+_)?expert_.*|expp_rank_.*": "expert parallelism",
    r".*mp_rank_0*[1-9][0-9]*_(model|optim)_states\.pt": "tensor or pipeline parallelism",
    r"offloaded_tensors": "offload to NVMe",
}


def is_step(folder: Location) -> bool:
    return folder.is_dir() and bool(folder.files(*_STATE_FILES))


def is_run(folder: Location) -> bool:
    """Whether it has steps, and names one. Models are often published with the name but without the step."""
    return folder.is_dir() and bool(folder.files(LATEST, LATEST_UNIVERSAL)) and any(map(is_step, folder.children()))


def enter_step(source: Source) -> None:
    """Go from a run's folder to the step that it names. The configuration stays beside the steps."""
    given = source.location
    if not is_step(given):
        source.location = _latest(given)
        source.origin.step = f"{source.location.name} "
        source.explain(given.files(LATEST, LATEST_UNIVERSAL, *_SCRIPTS))
    elif source.model == given and not given.files("config.json") and given.parent.files(LATEST, LATEST_UNIVERSAL):
        source.model = given.parent
        source.explain(given.parent.files(*_SCRIPTS))
    for child in source.location.children():
        for pattern, feature in _NOT_READ.items():
            if child.matches("*") and re.fullmatch(pattern, child.name):
                raise LayoutError(f"{child} comes from DeepSpeed's {feature}, which layoutmath does not read")


def _latest(run: Location) -> Location:
    """A job that has resumed from a Universal checkpoint goes on in `latest`, so that comes first."""
    steps = {child.name: child for child in run.children() if is_step(child)}
    tags = {file: _tag(file) for file in run.files(LATEST, LATEST_UNIVERSAL)}
    for tag in tags.values():
        if tag in steps:
            return steps[tag]
    file, tag = next(iter(tags.items()))
    raise LayoutError(f"{file} names the step {tag!r:.80}, which is not there; give the folder of {listing(steps)}")


def _tag(file: Location) -> str:
    with blame(file):
        return decode_text(file.read_all(_MAX_TAG)).strip()


def by_rank(step: Location, kind: str) -> dict[int, Location]:
    """The files of a `kind`, "model" or "optim", that are there."""
    found: dict[int, Location] = {}
    for file in step.children():
        match = _RANK.fullmatch(file.name)
        if match and match[2] == kind and found.setdefault(int(match[1]), file) != file:
            raise LayoutError(f"{found[int(match[1])]} and {file} are for one rank, so they are of two saves; keep one")
    return found


def of_all_ranks(step: Location, kind: str, ranks: int) -> list[Location]:
    """One file of a `kind` for each rank, and no more."""
    found = by_rank(step, kind)
    if found and (last := max(found)) >= ranks:
        raise LayoutError(f"{found[last]} is left from another save, since this one has {ranks} ranks; move it away")
    if len(found) < ranks:
        absent = next(rank for rank in range(ranks) if rank not in found)
        name = (RANK_MODEL_STATES if kind == "model" else RANK_OPTIMIZER_STATES).format(absent)
        prefix = "bf16_" if any(file.name.startswith("bf16_") for file in found.values()) else ""
        raise LayoutError(f"{step / (prefix + name)} is missing; the checkpoint was saved by {ranks} ranks")
    return [found[rank] for rank in range(ranks)]


def written_by_us(run: Location) -> list[str] | None:
    """The files of the Universal checkpoint in `run`, if it is ours. DeepSpeed never saves both kinds of model file."""
    if not (run / LATEST_UNIVERSAL).is_file() or not is_run(run):
        return None
    step = next((child for child in run.children() if child.name == _tag(run / LATEST_UNIVERSAL)), run)
    own = [step / MODEL_STATES, step / RANK_MODEL_STATES.format(0), step / PARAMETERS / OPTIMIZER_STATE]
    if not all(file.is_file() for file in own):
        return None
    own += [file for folder in (step / PARAMETERS).children() if folder.is_dir() for file in folder.files("*.pt")]
    return [LATEST_UNIVERSAL, *(file.path.relative_to(run.path).as_posix() for file in own)]
