"""vLLM's `sharded_state`: each worker's own state dict, in files that have its rank in their names.

The files record no layouts. `sharding/shipped/vllm.toml` has them, and what vLLM fuses and stacks.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from layoutmath.checkpoint import sharding as shardings
from layoutmath.checkpoint.contents.metadata import WHOLE, Checkpoint, Contents, stored_tensor
from layoutmath.checkpoint.formats import huggingface
from layoutmath.checkpoint.formats.base import FileLayout, Output, Source
from layoutmath.checkpoint.formats.common.samples import sample
from layoutmath.checkpoint.formats.common.torch_files import array_tensor
from layoutmath.checkpoint.formats.common.weight_files import finish_reading
from layoutmath.checkpoint.formats.safetensors import Safetensors
from layoutmath.checkpoint.parsing import blame, listing
from layoutmath.checkpoint.planner import CheckpointPlan
from layoutmath.checkpoint.sharding.language import documents
from layoutmath.checkpoint.sharding.rules.sharding import Rules
from layoutmath.checkpoint.storage.base import Location
from layoutmath.checkpoint.training.checkpoints import with_parameters
from layoutmath.checkpoint.training.state import EMBEDDING, HEAD
from layoutmath.checkpoint.transforms.casting import is_quantised
from layoutmath.errors import LayoutError
from layoutmath.models.batches import Ints, positions_by_value

_FILE = re.compile(r"model-(?:rank|pp-(?P<pp>[0-9]{1,4})-tp)-(?P<tp>[0-9]{1,4})-part-(?P<part>[0-9]{1,6})\.safetensors")
_SCALES = tuple(f".self_attn.attn._{kind}_scale" for kind in ("q", "k", "v", "prob"))  # of an FP8 cache
_OLDER_EXPERTS = re.compile(r"(?<=\.experts\.)(?=w(13|2)_weight$)")  # where newer releases have a module more

# vLLM wants exactly its own model's names. These types, with these tensors, are those whose source was followed.
_TYPES = ("llama", "mistral", "mixtral", "qwen3", "qwen3_moe")
_KNOWN = re.compile(
    r"(lm_head|model\.(embed_tokens|norm))\.weight"
    r"|model\.layers\.[0-9]+\.(\w+_layernorm|self_attn\.[qkvo]_(proj|norm)|mlp\.\w+_proj)\.(weight|bias)"
    r"|model\.layers\.[0-9]+\.(mlp|block_sparse_moe)\.(gate|experts\.[0-9]+\.\w+)\.weight"
)


class ShardedState(Safetensors):
    name = "vllm"
    needs_config = True

    def detect(self, location: Location) -> bool:
        return location.is_dir() and any(_FILE.fullmatch(file.name) for file in location.children())

    def read(self, source: Source) -> Checkpoint:
        """Without the caller's layouts, the tensors get transformers' names and shapes back."""
        pp, tp, files = _files_by_rank(source.location)
        config = documents.read_config(source.model)
        ranks = {rank: [self.read_file(source.open(file)) for file in own] for rank, own in enumerate(files)}
        parts = [part for own in ranks.values() for part in own]
        if sum(_drop_unused_scales(part) for part in parts):
            warnings.warn("the scales of vLLM's attention are 1, which is no scaling, and are left out", stacklevel=2)
        for own in ranks.values():
            _respell(own, is_tied=documents.ties_head(config))
        if any(name.endswith(".w13_weight") for part in parts for name in part.names):
            warnings.warn(
                "the experts are taken to be as vLLM's Triton kernels have them; it saves them reordered for"
                " FlashInfer and AITER, and nothing in the files tells that",
                stacklevel=2,
            )
        if source.spec is None:
            if config.get("quantization_config"):
                raise LayoutError(
                    f"{source.location}: vLLM saves quantised weights as its kernels want them; give a rule file for"
                    f" those with {source.option}"
                )
            source.spec = f"{'vllm_ep' if _deals_out_experts(ranks[0]) else 'vllm'}:pp={pp},tp={tp}"
        return finish_reading(source, self.name, ranks)

    def keeps_shards(self, plan: CheckpointPlan) -> bool:
        return False

    def layouts(self, given: shardings.Spec) -> shardings.Spec:
        return shardings.with_rules("tp=1" if given is None else given, "vllm")

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        """A tied matrix is there under both names, and the rules keep the one that each stage knows it by."""
        config = huggingface.required_config(checkpoint)
        weights = huggingface.weights_for_transformers(checkpoint, config)
        with blame(checkpoint.path):
            _check_model(weights, config)
            tensors = huggingface.tied_once(weights.tensors, config)
        if documents.ties_head(config) and EMBEDDING in tensors:
            tensors[HEAD] = tensors[EMBEDDING]
        one = array_tensor("scale", np.ones((), np.float32))
        layers = [name.partition(".self_attn.")[0] for name in tensors if name.endswith(".self_attn.o_proj.weight")]
        return with_parameters(weights, tensors | {layer + scale: one for layer in layers for scale in _SCALES}, {})

    def lay_out(self, output: Output) -> list[FileLayout]:
        rules = output.sharding
        if not isinstance(rules, Rules) or not rules.has_transforms:
            raise LayoutError('vLLM has its own layouts; give --to just sizes, or a rule file with extends = "vllm"')
        if output.only_rank is not None or output.lacks_replicas:
            raise LayoutError("vLLM's files are written together and in full; leave out --rank and --no-copies")
        pp, tp = rules.mesh.axes["pp"], rules.mesh.axes["tp"]
        if pp * tp != rules.ranks:
            raise LayoutError("vLLM's files are by pp and tp alone; to deal out the experts, give --to vllm_ep:tp=N")
        _check_even(output, tp)
        by_rank = positions_by_value(output.ranks)
        return self.lay_out_files(
            output, {_file_name(pp, *divmod(rank, tp)): output.items[own] for rank, own in by_rank}
        )

    def finish(self, output: Output, files: Sequence[FileLayout], crcs: Ints) -> Iterator[tuple[str, bytes]]:
        return huggingface.corrected_config(output.source)


def _file_name(pp: int, stage: int, rank: int, part: int = 0) -> str:
    worker = f"pp-{stage}-tp-{rank}" if pp > 1 else f"rank-{rank}"
    return f"model-{worker}-part-{part}.safetensors"


def _files_by_rank(folder: Location) -> tuple[int, int, list[list[Location]]]:
    """The sizes pp and tp, and each rank's parts. If the last ranks are missing, their shapes will tell."""
    named = {file: match for file in folder.children() if (match := _FILE.fullmatch(file.name))}
    if len({match["pp"] is None for match in named.values()}) > 1:
        raise LayoutError(f"{folder} has the files of two saves, with and without pipeline stages; keep those of one")
    workers: dict[tuple[int, int], dict[int, Location]] = {}
    for file, match in named.items():
        workers.setdefault((int(match["pp"] or 0), int(match["tp"])), {})[int(match["part"])] = file
    pp, tp = (max(numbers) + 1 for numbers in zip(*workers, strict=True))
    for stage, rank in product(range(pp), range(tp)):
        parts = workers.get((stage, rank), {})
        if absent := [part for part in range(max(len(parts), 1)) if part not in parts]:
            raise LayoutError(f"{folder / _file_name(pp, stage, rank, absent[0])} is missing")
    return pp, tp, [[file for _, file in sorted(workers[worker].items())] for worker in sorted(workers)]


def _drop_unused_scales(part: Contents) -> int:
    """And count them."""

    def is_unused(row: int, name: str) -> bool:
        dtype, shape = part.specs[part.spec_of[row]]
        if not name.endswith(_SCALES) or shape or dtype.bits < 8:
            return False
        return bool(sample(stored_tensor(name, dtype, (), WHOLE, {0: part.table.address(row)}))[0] == 1)

    before = len(part.names)
    part.keep([row for row, name in enumerate(part.names) if not is_unused(row, name)])
    return before - len(part.names)


def _respell(parts: Sequence[Contents], *, is_tied: bool) -> None:
    """Of two names for one tensor, a worker saves the one that sorts first."""
    tied = {HEAD: EMBEDDING} if is_tied and not any(EMBEDDING in part.names for part in parts) else {}
    for part in parts:
        part.names = [tied.get(name) or _OLDER_EXPERTS.sub("routed_experts.", name) for name in part.names]


def _deals_out_experts(parts: Sequence[Contents]) -> bool:
    """Whether a worker has fewer experts than its routers choose from."""

    def lengths(ending: str) -> set[tuple[int, ...]]:
        specs = (
            (name, part.specs[spec]) for part in parts for name, spec in zip(part.names, part.spec_of, strict=True)
        )
        return {shape[:1] for name, (_, shape) in specs if name.endswith(ending)}

    return bool(lengths(".w13_weight") - lengths(".gate.weight"))


def _check_model(weights: Checkpoint, config: Mapping[str, Any]) -> None:
    if (kind := config.get("model_type")) not in _TYPES:
        raise LayoutError(
            f"the names that vLLM has for a {kind!r:.60} are not known, but only for {', '.join(_TYPES)}; have it load"
            " the output of --format huggingface"
        )
    if quantised := [name for name, tensor in weights.tensors.items() if is_quantised(tensor)]:
        raise LayoutError(f"vLLM keeps quantised weights, such as {quantised[0]!r}, as each of its kernels wants them")
    if foreign := [name for name in weights.tensors if not _KNOWN.fullmatch(name)]:
        raise LayoutError(
            f"vLLM's files have no place for {listing(foreign, 3)}; leave it out with --skip, or have vLLM load the"
            " output of --format huggingface"
        )


def _check_even(output: Output, tp: int) -> None:
    """vLLM would only warn of a shard that is too small, and fill a corner of its parameter."""
    for members in output.plan.grouping.members():
        tensor, name, placement = output.plan.placed[members[0]]
        shapes = {placement.layout.local_shape(tensor.shape, rank) for rank in placement.layout.mesh.ranks}
        if len({shape[1:] if "routed_experts" in name else shape for shape in shapes}) > 1:
            raise LayoutError(f"vLLM cuts {name!r} of shape {tensor.shape} evenly, which tp={tp} cannot")


FORMAT = ShardedState()
