"""What the ranks of a call must agree on, and the error that all of them raise when they do not."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import zip_longest
from typing import Any, NamedTuple

from layoutmath.errors import LayoutError, LayoutOSError

SHOWN = 160  # characters of a value in an error
REFUSAL = 0  # what a rank shows in place of a digest if it will not take part in a call


class Call(NamedTuple):
    """A collective's name, and `(what, value)` for each thing that must be equal on all ranks.

    A value's `str` must be the same in every process. One with a `_digest`, as a layout has, is only printed when
    ranks disagree. The name is empty for a part of some larger work, whose errors speak for themselves.
    """

    name: str
    fields: tuple[tuple[str, Any], ...] = ()

    def digest(self) -> int:
        return digest_of(self.name, *(f"{what}={getattr(value, '_digest', value)}" for what, value in self.fields))

    def report(self) -> dict[str, Any]:
        return {"name": self.name, "fields": [[what, str(value)] for what, value in self.fields]}


class Refusal(NamedTuple):
    """A rank's reason for not making the call `name`."""

    name: str
    error: Exception

    def digest(self) -> int:
        return digest_of(*self.report().values())

    def report(self) -> dict[str, Any]:
        for kind in (LayoutOSError, LayoutError, TypeError, OSError):
            if isinstance(self.error, kind):
                return {"name": self.name, "kind": kind.__name__, "error": str(self.error)}
        return {"name": self.name, "kind": "unexpected", "error": repr(self.error)}


class LayoutTypeError(LayoutError, TypeError):
    """Some ranks passed a wrong type, so for the others the call is one that cannot be made."""


class LayoutRuntimeError(LayoutError, RuntimeError):
    """A rank met an error of a kind that cannot be rebuilt on the others."""


_RAISED: dict[str, type[Exception]] = {
    "LayoutError": LayoutError,
    "TypeError": LayoutTypeError,
    "OSError": OSError,
    "LayoutOSError": LayoutOSError,
    "unexpected": LayoutRuntimeError,
}


def digest_of(*texts: str) -> int:
    """64 bits that are the same in every process. They are never `REFUSAL`, and the lowest is free for a flag."""
    bits = int.from_bytes(blake2b(ascii(texts).encode(), digest_size=8).digest(), "little")
    return bits & ~1 or 2


def refusal_error(report: Any, ranks: Sequence[int], others: Sequence[int], size: int) -> Exception:
    """For a call that `ranks`, of `size` in all, refused with this report, and `others` for other reasons."""
    name, text = report["name"], report["error"]
    if len(ranks) == size:
        kind = TypeError if report["kind"] == "TypeError" else _RAISED[report["kind"]]
        return kind(f"{name}: {text}" if name else text)
    where = f"{name} on {name_ranks(ranks)}" if name else name_ranks(ranks)
    also = f" (it also failed on {name_ranks(others)})" if others else ""
    return _RAISED[report["kind"]](f"{where}: {text}{also}")


def disagreement_error(
    usual: Any, usual_ranks: Sequence[int], odd: Any, odd_ranks: Sequence[int], others: Sequence[int]
) -> Exception:
    """For the reports of the two most common calls. `others` made different ones again."""
    name, few, many = usual["name"], name_ranks(odd_ranks), name_ranks(usual_ranks)
    also = f" (and it is different again on {name_ranks(others)})" if others else ""
    if name != odd["name"]:
        return LayoutError(
            f"the call is {odd['name'] or 'another'} on {few} but {name or 'another'} on {many}{also}; "
            "all ranks must make the same calls in the same order"
        )
    for (what, expected), (odd_what, found) in zip_longest(usual["fields"], odd["fields"], fillvalue=("", "")):
        if what != odd_what or expected == found:
            continue
        if not name:
            return LayoutError(f"rank {odd_ranks[0]} and rank {usual_ranks[0]} disagree on {what}")
        found, expected = _contrast(found, expected)
        return LayoutError(
            f"{name}: {what} is {found} on {few} but {expected} on {many}{also}; it must be the same on all ranks"
        )
    return LayoutError(f"the arguments of {name or 'a call'} on {few} differ from those on {many}{also}")


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in words, such as "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    if not runs:
        return "the other ranks"
    listed = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if len(listed) > 8:
        listed[8:] = ["..."]
    noun = "rank" if runs[0][0] == runs[-1][1] else "ranks"
    return f"{noun} {', '.join(listed)}"


def _contrast(a: str, b: str) -> tuple[str, str]:
    """Two texts, cut down to the neighbourhood of their first difference."""
    alike = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    start = max(alike - SHOWN // 2, 0) if max(len(a), len(b)) > SHOWN else 0

    def cut(text: str) -> str:
        before = "..." if start else ""
        after = "..." if len(text) > start + SHOWN else ""
        return before + text[start : start + SHOWN] + after

    return cut(a), cut(b)
