"""State that differs by rank, and so belongs to one world size."""

import json
from collections.abc import Sequence
from typing import Any

from layoutmath.checkpoint.contents import values
from layoutmath.checkpoint.parsing import parse_json_value
from layoutmath.errors import LayoutError

# It is stored as a plain value, which every format can hold: a tuple of this mark, and each rank's value as JSON.
MARK = "layoutmath.per_rank.1"
MAX_BYTES = 256 << 20  # of all ranks together, as JSON


class PerRank:
    """Marks a part of a state that each rank has its own of, such as a random generator's or a data loader's.

    `save` keeps every rank's `value`, and `load` gives each rank its own back. At another world size it is refused,
    unless `skip` leaves it out. The value is plain data and small arrays, or an object with `state_dict` and
    `load_state_dict`.

    >>> import pathlib, random, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"rng": checkpoint.PerRank(random.getstate())})
    ...     checkpoint.load(pathlib.Path(folder, "saved"))["rng"].value == random.getstate()
    True
    """

    __slots__ = ("value",)

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


def encode(value: Any) -> str:
    return json.dumps(values.encode(value), separators=(",", ":"))


def join(name: str, texts: Sequence[str | None]) -> tuple[str | None, ...]:
    """What is stored, from each rank's `encode`; None for a rank that gave nothing under this name."""
    if (size := sum(map(len, filter(None, texts)))) > MAX_BYTES:
        raise LayoutError(f"{name!r} takes {size:,} bytes on all ranks, but PerRank's limit is {MAX_BYTES:,}")
    return MARK, *texts


def is_stored(value: object) -> bool:
    return isinstance(value, tuple) and value[:1] == (MARK,)


def own_part(name: str, stored: tuple[Any, ...], rank: int, ranks: int) -> PerRank:
    texts = stored[1:]
    if len(texts) != ranks:
        raise LayoutError(
            f"{name!r} was saved for each of {len(texts)} ranks, and cannot be given to {ranks};"
            f" leave it out with skip=[{name!r}]"
        )
    text = texts[rank]
    return PerRank(None if text is None else values.decode(parse_json_value(str(text).encode())))
