"""A layout written down: as the Python that makes it, and as a versioned dict of plain values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from layoutmath.core.cuts import Cut, Interleave
from layoutmath.core.mesh import Mesh
from layoutmath.errors import LayoutError

VERSION = 2
_STEP_KEYS = {Cut: {"axis", "uneven", "unit", "sizes", "parts", "cyclic", "ways"}, Interleave: {"parts", "groups"}}
# A layout that uses none of these, nor "partial", is written as version 1, which every release reads.
_STEP_KEYS_OF_VERSION_2 = {Cut: {"zigzag", "halo", "periodic"}, Interleave: {"blocks"}}


class Described(Protocol):
    """What this module reads of a `Layout`, whose own module imports this one."""

    mesh: Mesh
    dims: tuple[tuple[Cut | Interleave, ...], ...]
    flat: Cut | None
    partial: dict[str, str]
    shape: tuple[int, ...] | None

    def boxes(self, shape: tuple[int, ...]) -> Any: ...


def to_text(layout: Described) -> str:
    if layout.shape is not None:
        pairs = zip(layout.mesh.ranks, layout.boxes(layout.shape).tolist(), strict=True)
        boxes = {rank: list(map(tuple, box)) for rank, box in pairs}
        return f"Layout.from_boxes({layout.shape}, {boxes}{_partial_argument(layout)})"
    dims = [tuple(map(_shortened, steps)) for steps in layout.dims]
    text = f"Layout({layout.mesh}"
    if dims:
        text += f", {tuple(steps[0] if len(steps) == 1 else steps or None for steps in dims)}"
    if layout.flat is not None:
        text += f", flat={_shortened(layout.flat)!r}"
    return f"{text}{_partial_argument(layout)})"


def _partial_argument(layout: Described) -> str:
    if not layout.partial:
        return ""
    if "sum" not in layout.partial.values():
        return f", partial={layout.partial}"
    axes = tuple(layout.partial)
    return f", partial={axes[0] if len(axes) == 1 else axes!r}"


def _shortened(step: Cut | Interleave) -> str | Cut | Interleave:
    if isinstance(step, Cut) and len(step.axes) == 1 and step._options == {"uneven": "error"}:
        return step.axes[0]
    return step


def digest(layout: Described) -> int:
    import hashlib  # a millisecond that only ranks which compare layouts need to pay

    return int.from_bytes(hashlib.blake2b(ascii(to_dict(layout)).encode(), digest_size=8).digest(), "little")


def to_dict(layout: Described) -> dict[str, Any]:
    data = _placement_to_dict(layout)
    if layout.partial:
        data["partial"] = layout.partial
    steps = [step for steps in data.get("dims", ()) for step in steps] + [data.get("flat", {})]
    newer_keys = set().union(*_STEP_KEYS_OF_VERSION_2.values())
    is_newer = layout.partial or any(newer_keys.intersection(step) for step in steps)
    return {"version": 2 if is_newer else 1, **data}


def _placement_to_dict(layout: Described) -> dict[str, Any]:
    mesh = layout.mesh
    if layout.shape is not None:
        boxes = layout.boxes(layout.shape).tolist()
        return {"shape": list(layout.shape), "ranks": list(mesh.ranks), "boxes": boxes}
    # Axes are pairs and not an object, because their order matters and JSON tools sort keys.
    data: dict[str, Any] = {"axes": [[name, size] for name, size in mesh.axes.items()]}
    if not isinstance(mesh.ranks, range):
        data["ranks"] = list(mesh.ranks)
    elif mesh.ranks != range(mesh.size):
        data["rank_range"] = [mesh.ranks.start, mesh.ranks.stop, mesh.ranks.step]
    data["dims"] = [[_step_to_dict(step) for step in steps] for steps in layout.dims]
    if layout.flat is not None:
        data["flat"] = _step_to_dict(layout.flat)
    return data


def _step_to_dict(step: Cut | Interleave) -> dict[str, Any]:
    if isinstance(step, Interleave):
        blocks = {"blocks": step.blocks} if step.blocks > 1 else {}
        return {"parts": list(step.parts), "groups": step.groups, **blocks}
    options = {"axis": step.axes, **step._options}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}


def from_dict(layout_type: Any, data: Mapping[str, Any]) -> Any:
    if not isinstance(data, Mapping):
        raise TypeError(f"data must be a dict from Layout.to_dict(), not {type(data).__name__} {data!r:.80}")
    if data.get("version") not in range(1, VERSION + 1):
        raise LayoutError(
            f"data has version {data.get('version')!r:.40}, but this release reads versions 1 to {VERSION};"
            " if a later release wrote it, upgrade layoutmath"
        )
    known = {"shape", "boxes"} if "boxes" in data else {"axes", "rank_range", "dims", "flat"}
    if unknown := set(data) - known - {"version", "ranks", "partial"}:
        raise LayoutError(f"data has the key {unknown.pop()!r:.40}, which Layout.to_dict() does not write")
    if "ranks" in data and "rank_range" in data:
        raise LayoutError("data has both 'ranks' and 'rank_range', but Layout.to_dict() writes at most one; drop one")
    try:
        if "boxes" in data:
            boxes = _unique(list(zip(data["ranks"], data["boxes"], strict=True)))
            return layout_type.from_boxes(data["shape"], boxes, partial=data.get("partial", ()))
        ranks = range(*data["rank_range"]) if "rank_range" in data else data.get("ranks")
        dims = [[_step_from_dict(step) for step in steps] for steps in data["dims"]]
        flat: Any = _step_from_dict(data["flat"]) if "flat" in data else None
        return layout_type(Mesh(_unique(data["axes"]), ranks=ranks), dims, flat=flat, partial=data.get("partial", ()))
    except LayoutError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise LayoutError(f"data is not as Layout.to_dict() writes it: {type(error).__name__}: {error}") from None


def _step_from_dict(data: Mapping[str, Any]) -> Cut | Interleave:
    kind = Interleave if "groups" in data else Cut
    if unknown := set(data) - _STEP_KEYS[kind] - _STEP_KEYS_OF_VERSION_2[kind]:
        raise LayoutError(f"a {kind.__name__} in data has the key {unknown.pop()!r:.40}, which it does not take")
    return kind(**data)


def _unique(pairs: list[Any]) -> dict[Any, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise LayoutError("data names an axis or a rank twice")
    return mapping
