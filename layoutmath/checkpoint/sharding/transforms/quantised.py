"""Refuse a transform after which a quantised weight's scales would be for other elements."""

from collections.abc import Mapping, Sequence

from layoutmath.checkpoint.contents.metadata import Shape, Tensor
from layoutmath.checkpoint.sharding.rules.scales import block_of, scales_of
from layoutmath.checkpoint.sharding.transforms.operations import Run
from layoutmath.errors import LayoutError

_KEEP_BLOCKS = ("rename", "stack", "unstack", "transpose")


def check_scales_follow(runs: Sequence[Run], tensors: Mapping[str, Tensor], block: Shape | None) -> None:
    """`runs` are those of one step, which ran on these `tensors`."""
    taken = {tensor.name for run in runs for tensor in run.taken}
    for run in runs:
        for weight in (tensor for tensor in run.taken if tensor._kind.dtype.bits <= 8):
            for scales in map(tensors.__getitem__, scales_of(weight.name, tensors)):
                if scales.name not in taken:
                    raise LayoutError(
                        f"it would part {weight.name!r} from its scales, {scales.name!r}; let its pattern match both,"
                        " or give --dequantize"
                    )
                if run.kind not in _KEEP_BLOCKS and not _moves_whole_blocks(run, weight, scales, block):
                    raise LayoutError(f"it would break up the blocks of {weight.name!r}; give --dequantize")


def _moves_whole_blocks(run: Run, weight: Tensor, scales: Tensor, stated: Shape | None) -> bool:
    dim = run.options.get("dim", 0) % len(weight.shape)
    if len(scales.shape) != len(weight.shape) or run.kind == "reshape":
        return False
    if scales.shape[dim] == weight.shape[dim]:
        return True
    grain = block_of(weight.shape, scales.shape, stated)[dim - len(weight.shape)] * run.options.get("groups", 1)
    return run.kind in ("fuse", "split") and not any(part.shape[dim] % grain for part in (*run.taken, *run.made))
