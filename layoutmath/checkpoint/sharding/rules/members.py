"""The tensors of a module beside its weight: its bias, its LoRA factors, and what quantisation makes of it.

Each member's dims are said in terms of the weight's, so that it is cut where the weight is. A block of 128 rows has one
row of scales, so that dim has a `grain` of 128, and no cut may fall inside it.
"""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from math import ceil, prod
from typing import Any, NamedTuple

from layoutmath.checkpoint.contents.metadata import Shape
from layoutmath.checkpoint.parsing import expect, integer, integers
from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.layout import Layout
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

OUT, IN = 0, 1


class Dim(NamedTuple):
    """A dim with one element for each `grain` of the weight's output or input features."""

    feature: int
    grain: int | Fraction = 1
    is_cut: bool = True


class Member(NamedTuple):
    """A member's dims, after those that stack experts. An integer is a length of its own, with -1 for any.

    `None` stands for a value of the whole module, of any shape. The dims of a member that is `like_weight` are swapped
    if the weight's are.
    """

    dims: Sequence[Dim | int] | None
    like_weight: bool = False


WEIGHTS = ("", ".weight", ".base_layer.weight")
_WHOLE = Member(None)
_PER_OUTPUT = Member([Dim(OUT)])
_BIASES = dict.fromkeys((".bias", "_bias", ".base_layer.bias"), _PER_OUTPUT)
ADAPTERS = {
    ending.format(adapter): member
    for adapter in ("", ".default")
    for ending, member in {
        ".lora_A{}.weight": Member([-1, Dim(IN)]),
        ".lora_B{}.weight": Member([Dim(OUT), -1]),
        ".lora_B{}.bias": _PER_OUTPUT,
        ".lora_magnitude_vector{}": _PER_OUTPUT,
        ".lora_magnitude_vector{}.weight": _PER_OUTPUT,
        ".lora_embedding_A{}": Member([-1, Dim(OUT)]),  # an embedding's rows are its tokens
        ".lora_embedding_B{}": Member([Dim(IN), -1]),
    }.items()
}
ACTIVATION_SCALES = (
    *(".input_scale", ".input_scale_ub", ".input_zero_point", ".activation_scale", "_activation_scale"),
    *(".k_scale", ".v_scale", ".kv_scale"),
)


def members(quantization: Mapping[str, Any] | None, has_group_indices: Callable[[], bool]) -> dict[str, Member]:
    """By the ending of their names, for a model with this `quantization_config`."""
    table = {**_BIASES, **ADAPTERS}
    if quantization is not None:
        table |= dict.fromkeys(ACTIVATION_SCALES, _WHOLE) | _quantised(quantization, has_group_indices)
    return table


def block_size(settings: Mapping[str, Any]) -> Shape | None:
    """The rows and columns that share one scale of an FP8 weight, if the configuration says."""
    size = settings.get("weight_block_size")
    return None if size is None else _pair(size, "weight_block_size")


def _pair(value: object, what: str) -> Shape:
    pair = integers(value, what, 1)
    if len(pair) != 2:
        raise LayoutError(f"{what} must have two lengths, not {value!r:.80}")
    return pair


def _blocks(size: Shape | None) -> Member:
    return _WHOLE if size is None else Member([Dim(OUT, size[0]), Dim(IN, size[1])], like_weight=True)


def _per_word(bits: object) -> Fraction:
    return Fraction(32, integer(bits, "the bits of a quantised weight", 1, 32))


def _groups(size: object, is_cut: bool = True) -> Dim | int:
    """The dim of groups of inputs. Without a size, they all make one group."""
    return 1 if size in (None, -1) else Dim(IN, integer(size, "group_size", 1), is_cut)


def _quantised(settings: Mapping[str, Any], has_group_indices: Callable[[], bool]) -> dict[str, Member]:
    match settings.get("quant_method"):
        case "fp8":
            scales = _blocks(block_size(settings))
            return {".weight_scale_inv": scales, "_scale_inv": scales, ".weight_scale": scales}
        case "fbgemm_fp8":
            return {".weight_scale": Member([Dim(OUT), 1])}
        case "bitsandbytes" if settings.get("load_in_8bit"):
            return {".SCB": _PER_OUTPUT, ".weight_format": _WHOLE}
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case "gptq":
            # g_idx numbers the groups of the whole weight, so it needs all their scales.
            word, groups = _per_word(settings.get("bits")), _groups(settings.get("group_size"), not has_group_indices())
            return {
                ".qweight": Member([Dim(IN, word), Dim(OUT)]),
                ".qzeros": Member([groups, Dim(OUT, word)]),
                ".scales": Member([groups, Dim(OUT)]),
                ".g_idx": Member([Dim(IN)]),
            }
        case "awq" if str(settings.get("format") or settings.get("version") or "gemm").lower() == "gemm":
            word, groups = _per_word(settings.get("bits")), _groups(settings.get("group_size"))
            return {
                ".qweight": Member([Dim(IN), Dim(OUT, word)]),
                ".qzeros": Member([groups, Dim(OUT, word)]),
                ".scales": Member([groups, Dim(OUT)]),
            }
        case "mxfp4":
            return {"_blocks": Member([Dim(OUT), Dim(IN, 32), 16]), "_scales": Member([Dim(OUT), Dim(IN, 32)])}
    return {}


def _compressed_tensors(settings: Mapping[str, Any]) -> dict[str, Member]:
    groups = expect(settings.get("config_groups") or {"default": {}}, dict, "config_groups")
    schemes = [
        expect(expect(group, dict, "a config group").get("weights") or {}, dict, "weights") for group in groups.values()
    ]
    scheme = schemes[0]
    if any(other != scheme for other in schemes):  # which module has which is not in the tensors' names
        return {}
    match scheme.get("strategy", "channel"):
        case "tensor":
            scales = _WHOLE
        case "channel" | "group":
            scales = Member([Dim(OUT), _groups(scheme.get("group_size"))])
        case "block":
            scales = _blocks(_pair(scheme.get("block_structure"), "block_structure"))
        case _:
            return {}
    if settings.get("format") != "pack-quantized":
        return {".weight_scale": scales, ".weight_zero_point": scales}
    word = _per_word(scheme.get("num_bits"))
    return {
        ".weight_packed": Member([Dim(OUT), Dim(IN, word)]),
        ".weight_scale": scales,
        ".weight_zero_point": Member([Dim(OUT, word), _groups(scheme.get("group_size"))]),
        ".weight_shape": _WHOLE,
    }


def follow(member: Member, layout: Layout, shape: Shape, features: Shape, ndim: int) -> tuple[Layout, Shape | None]:
    """The layout and the shape of a member that has `ndim` dims, from the weight's.

    `features` are the weight's dims of outputs and of inputs. Any before them stack experts.
    """
    cuts = [*layout.dims, *[()] * len(shape)]
    stacked = min(features)
    if member.dims is None:
        return Layout(layout.mesh, cuts[: min(stacked, ndim)]), None
    dims = member.dims[::-1] if member.like_weight and features[OUT] > features[IN] else member.dims
    new_cuts, new_shape = cuts[:stacked], list(shape[:stacked])
    for dim in dims:
        if isinstance(dim, int):
            new_cuts.append(())
            new_shape.append(dim)
            continue
        if features[dim.feature] >= len(shape):
            raise LayoutError(f"it belongs to a matrix, but its rule is for the shape {shape}")
        steps, length = cuts[features[dim.feature]], shape[features[dim.feature]]
        new_cuts.append(_coarser(steps, layout.mesh, length, Fraction(dim.grain)) if dim.is_cut else ())
        new_shape.append(-1 if length == -1 else ceil(length / Fraction(dim.grain)))
    return Layout(layout.mesh, new_cuts), tuple(new_shape)


def _coarser(
    steps: tuple[Cut | Interleave, ...], mesh: Mesh, length: int, grain: Fraction
) -> tuple[Cut | Interleave, ...]:
    """The same cuts, of a dim that has one element for each `grain`."""
    if grain == 1 or not steps:
        return steps
    cut = steps[0]
    if steps[1:] or not isinstance(cut, Cut) or any((cut.sizes, cut.cyclic, cut.zigzag, cut.halo, cut.uneven == "pad")):
        raise LayoutError("a quantised weight takes one plain cut for each dim, with at most parts, a unit and repeats")
    ways = cut.ways or prod(mesh.axes[axis] for axis in cut.axes)
    if ways == 1:
        return ()
    if length == -1:
        raise LayoutError("the configuration does not give its weight's shape, so a cut could fall inside a block")
    unit, count = cut.unit or 1, cut.parts if isinstance(cut.parts, int) else 1
    sections = cut.parts if isinstance(cut.parts, tuple) else (length // count,) * count
    is_repeated = cut.uneven == "repeat" and min(sections) < unit * ways
    for section in sections:
        piece = unit if is_repeated else Fraction(section, ways)
        if piece % unit or piece % grain.numerator:
            raise LayoutError(
                f"its weight is quantised in blocks or words of {grain.numerator}, and {section} features cut {ways}"
                f" ways would divide one; choose a size of {', '.join(cut.axes)} that gives each rank whole blocks"
            )
    parts = [int(section / grain) for section in sections] if cut.parts else None
    if is_repeated:
        return (Cut(cut.axes, uneven="repeat", unit=int(unit / grain), parts=parts, ways=cut.ways),)
    return (Cut(cut.axes, uneven="error", parts=parts, ways=cut.ways),)
