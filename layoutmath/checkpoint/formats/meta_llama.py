"""Llama as Meta publishes it: `consolidated.NN.pth` for each tensor-parallel rank. No file records how they are cut."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from layoutmath.checkpoint import transforms
from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, Naming, Placement, Tensor
from layoutmath.checkpoint.formats.base import Format, Source
from layoutmath.checkpoint.formats.common import torch_ranks
from layoutmath.checkpoint.formats.common.torch_files import TorchFile
from layoutmath.checkpoint.formats.common.torch_ranks import Part, Shard
from layoutmath.checkpoint.formats.common.weight_files import finish_reading
from layoutmath.checkpoint.formats.containers.torch_archive import ArchivedTensor
from layoutmath.checkpoint.parsing import MAX_HEADER, blame, integer, parse_json
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.training.checkpoints import with_parameters
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

_RANK_FILE = re.compile(r"consolidated\.([0-9]{2,4})\.pth", re.IGNORECASE)
_NAME = re.compile(r"(layers\.[0-9]+\.|)(.+)\.weight")
_EMBEDDING, _QUERY, _KEY = "tok_embeddings", "attention.wq", "attention.wk"
# For each module, the dim that is cut and its name in transformers. The embedding's dim depends on the release.
_MODULES = {
    _EMBEDDING: (None, "embed_tokens"),
    _QUERY: (0, "self_attn.q_proj"),
    _KEY: (0, "self_attn.k_proj"),
    "attention.wv": (0, "self_attn.v_proj"),
    "attention.wo": (1, "self_attn.o_proj"),
    "feed_forward.w1": (0, "mlp.gate_proj"),
    "feed_forward.w2": (1, "mlp.down_proj"),
    "feed_forward.w3": (0, "mlp.up_proj"),
    "attention_norm": (None, "input_layernorm"),
    "ffn_norm": (None, "post_attention_layernorm"),
    "norm": (None, "norm"),
    "output": (0, "lm_head"),
}


def _rank_files(folder: Location) -> dict[int, Location]:
    return {int(match[1]): file for file in folder.children() if (match := _RANK_FILE.fullmatch(file.name))}


class MetaLlama(Format):
    name = "meta-llama"

    def detect(self, location: Location) -> bool:
        """The Hub's folders may have the model for transformers too, which is then the one to read."""
        return location.is_dir() and bool(_rank_files(location)) and not location.files("*.safetensors")

    def read(self, source: Source) -> Checkpoint:
        folder, files = source.location, _rank_files(source.location)
        archives = {rank: TorchFile(source.open(file)) for rank, file in files.items()}
        source.origin.naming = _MetaNaming()
        source.explain(folder.files("checklist.chk"))
        if source.spec is not None:
            return finish_reading(source, self.name, {rank: [archive.contents()] for rank, archive in archives.items()})
        first = next(iter(archives.values()))
        width, count = _width_and_ranks(folder, first)
        if absent := [rank for rank in range(min(count, len(files) + 1)) if rank not in files]:
            raise LayoutError(f"{folder / f'consolidated.{absent[0]:02}.pth'} is missing, one of {count} files")
        if len(files) > count:
            raise LayoutError(f"{files[max(files)]} is one too many: {first} is of a model in {count} files")
        return torch_ranks.merge(source, self.name, list(archives.values()), partial(_split, width, count))


def _width_and_ranks(folder: Location, archive: TorchFile) -> tuple[int, int]:
    """The model's width, and the number of its ranks, by the share of the query heads that one has."""
    query = archive.tree.get(f"layers.0.{_QUERY}.weight") if isinstance(archive.tree, dict) else None
    if not isinstance(query, ArchivedTensor) or len(query.shape) != 2 or not query.span:
        raise LayoutError(f"{archive} is not a Llama whose cuts layoutmath knows; give a rule file with --from")
    rows, width = query.shape
    heads_width = width
    if (location := folder / "params.json").is_file():
        with blame(location):
            params = parse_json(location.read_all(MAX_HEADER))
            if params.get("head_dim"):
                heads_width = integer(params["head_dim"], "head_dim") * integer(params.get("n_heads"), "n_heads")
    if heads_width % rows:
        raise LayoutError(f"{archive} has {rows} rows of the query's {heads_width}, which is no rank's even share")
    return width, heads_width // rows


def _split(width: int, count: int, name: str, parts: Sequence[Part]) -> Tensor | None:
    match, first = _NAME.fullmatch(name), parts[0].leaf
    if not all(isinstance(leaf, ArchivedTensor) for _, leaf in parts) or count == 1:
        return None
    if match is None or match[2] not in _MODULES:
        if len(first.shape) > 1:
            raise LayoutError("nothing tells how it is cut; give a rule file with --from, or leave it out with --skip")
        return None
    if len(parts) < count:
        raise LayoutError(f"only {len(parts)} of the {count} files have it, such as {parts[0].archive}")
    dim = _MODULES[match[2]][0]
    if match[2] == _EMBEDDING:
        dim = 0 if first.shape[1:] == (width,) else 1
    if dim is not None and len(first.shape) != 2:
        raise LayoutError(f"its shard has the shape {first.shape}, which is no matrix")
    shape = tuple(length * count if own == dim else length for own, length in enumerate(first.shape))
    layout = Layout(Mesh({"tp": count}), () if dim is None else (*[None] * dim, "tp"))
    shards = [Shard(rank, *part) for rank, part in enumerate(parts)]
    return torch_ranks.sharded_tensor(name, shape, Placement(layout), shards)


class _MetaNaming(Naming):
    def to_transformers(self, weights: Checkpoint, config: dict[str, Any]) -> Checkpoint:
        heads = integer(config.get("num_attention_heads"), "num_attention_heads in config.json", 1)
        key_heads = integer(config.get("num_key_value_heads") or heads, "num_key_value_heads in config.json", 1)
        tensors = {}
        for name, tensor in weights.tensors.items():
            match = _NAME.fullmatch(name)
            if match is None or match[2] not in _MODULES:
                if not name.endswith("rope.freqs"):  # which transformers computes
                    tensors[name] = tensor
                continue
            layer, module = match.groups()
            if module in (_QUERY, _KEY):
                tensor = _pairs_to_halves(tensor, heads if module == _QUERY else key_heads)
            tensors[f"{'' if module == 'output' else 'model.'}{layer}{_MODULES[module][1]}.weight"] = tensor
        return with_parameters(weights, tensors, {})


def _pairs_to_halves(tensor: Tensor, heads: int) -> Tensor:
    """Meta rotates neighbouring rows of a head together, and transformers a row of each half."""
    if len(tensor.shape) != 2 or tensor.shape[0] % (2 * heads):
        raise LayoutError(f"tensor {tensor.name!r} of shape {tensor.shape} is not the {heads} heads of config.json")
    rows, width = tensor.shape
    pairs = transforms.reshape(tensor, (heads, rows // heads // 2, 2, width))
    return transforms.reshape(transforms.extract(pairs, tensor.name, WHOLE._replace(axes=(0, 2, 1, 3))), tensor.shape)


FORMAT = MetaLlama()
