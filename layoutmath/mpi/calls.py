"""What the ranks of a collective must agree on, and how to say where they do not."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from layoutmath.mpi.arguments import describe, names

SHOWN = 160  # characters of a value in an error


class Call(NamedTuple):
    """A collective's name, and `(what, value)` for each thing that must be equal on all ranks.

    A value's `str` must be the same in every process. One with a `_digest`, as a layout has, is only printed when
    ranks disagree.
    """

    name: str
    fields: tuple[tuple[str, Any], ...] = ()

    def digest(self) -> int:
        return digest_of(self.name, *(f"{what}={getattr(value, '_digest', value)}" for what, value in self.fields))


def digest_of(*texts: str) -> int:
    """64 bits that are the same in every process, and never all zero, which is a refusal."""
    return int.from_bytes(blake2b(ascii(texts).encode(), digest_size=8).digest(), "little") or 1


def array_fields(form: Any, arrays: Sequence[Any], name: str) -> tuple[tuple[str, Any], ...]:
    """The form of an argument, and the shape and dtype of each of its arrays or Specs."""
    fields: list[tuple[str, Any]] = [(name, describe(form))]
    for entry, array in zip(names(form, name), arrays, strict=True):
        fields += [(f"the shape of {entry}", array.shape), (f"the dtype of {entry}", array.dtype)]
    return tuple(fields)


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
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:8])
    return f"{'rank' if runs[0][0] == runs[-1][1] else 'ranks'} {listed}{', ...' * (len(runs) > 8)}"


def contrast(a: str, b: str) -> tuple[str, str]:
    """Two texts, cut down to the neighbourhood of their first difference."""
    alike = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    start = max(alike - SHOWN // 2, 0) if max(len(a), len(b)) > SHOWN else 0

    def cut(text: str) -> str:
        return "..." * bool(start) + text[start : start + SHOWN] + "..." * (len(text) > start + SHOWN)

    return cut(a), cut(b)
