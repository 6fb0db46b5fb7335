"""The formats. Each is one module or folder and one line of `FORMATS`, and no other code knows any by name.

- `base`: what a format provides, and what it is given.
- `common`: what several share: files for each rank, indexes, training steps, and our manifest.
- `containers`: parsers and writers of the encodings inside files, which know nothing of checkpoints.
"""

import importlib
from typing import TYPE_CHECKING, NamedTuple

from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from layoutmath.checkpoint.formats.base import Format


class Registration(NamedTuple):
    """A format, which is the `FORMAT` of `module`. That is imported only if some file's name matches `marks`."""

    name: str
    module: str
    marks: tuple[str, ...]
    others: tuple[str, ...] = ()  # the other files that belong to such a checkpoint
    writes: bool = False
    suffix: str | None = None  # of its files, if each is named arrays and can be read alone
    replaceable: bool = True  # whether its files are known by their names, so that an output may replace them

    def load(self) -> "Format":
        found: Format = importlib.import_module(f"{__name__}.{self.module}").FORMAT
        return found


TORCH_FILES = ("*.pt", "*.pth", "*.bin", "*.ckpt", "*.pth.tar", "*.bin.index*.json")
_SAFETENSORS_FILES = ("*.safetensors", "*.safetensors.index*.json")
_ACCELERATE_FILES = ("optimizer.pt", "optimizer.bin", "pytorch_model_fsdp_0")
_DEEPSPEED_FILES = ("latest", "latest_universal", "*_model_states.pt", "*_optim_states.pt")
_MEGATRON_FILES = ("latest_checkpointed_iteration.txt", "metadata.json", "mp_rank_*")
_VLLM_FILES = ("model-rank-*-part-*.safetensors", "model-pp-*-part-*.safetensors")

# The first that detects a checkpoint reads it.
FORMATS = (
    Registration("dcp-safetensors", "dcp.safetensors", ("shard-*-model-*-of-*.safetensors",)),
    Registration("megatron", "megatron", _MEGATRON_FILES, writes=True, replaceable=False),
    Registration("distcp", "dcp", (".metadata", "__*.metadata"), ("*.distcp",)),
    Registration("layoutmath", "native", ("layoutmath.json", "layoutmath.rank.json")),
    Registration("unified", "mindspore_unified", ("param_name_map.json",)),
    Registration("deepspeed", "deepspeed", _DEEPSPEED_FILES, writes=True, replaceable=False),
    Registration("vllm", "vllm", _VLLM_FILES, writes=True),
    Registration("orbax", "orbax", ("_metadata", "_checkpoint_metadata"), replaceable=False),
    Registration("meta-llama", "meta_llama", ("consolidated.*.pth",), replaceable=False),
    Registration("accelerate", "accelerate", _ACCELERATE_FILES, replaceable=False),
    Registration("torch", "torch_save", TORCH_FILES, replaceable=False),
    Registration("safetensors", "safetensors", _SAFETENSORS_FILES, writes=True, suffix=".safetensors"),
    Registration("ckpt", "ckpt", ("*.ckpt",), writes=True, suffix=".ckpt"),
    # These are only written. What they write is read by one of the above.
    Registration("huggingface", "huggingface", (), writes=True),
    Registration("dcp", "dcp.writer", (), writes=True),
)

WRITTEN = tuple(entry.name for entry in FORMATS if entry.writes)
DEFAULT = "safetensors"


def default_for(source: str) -> str:
    """What is written if the caller does not say: files of named arrays stay in their format."""
    return next((entry.name for entry in FORMATS if entry.name == source and entry.writes and entry.suffix), DEFAULT)


def writer_of(name: str) -> "Format":
    if name not in WRITTEN:
        raise LayoutError(f"format is {name!r:.40}, but must be {' or '.join(map(repr, WRITTEN))}")
    return next(entry for entry in FORMATS if entry.name == name).load()
