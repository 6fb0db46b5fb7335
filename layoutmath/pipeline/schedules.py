"""A schedule: which blocks each stage runs, and in what order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.checks import as_int
from layoutmath.errors import LayoutError
from layoutmath.pipeline.events import order_events
from layoutmath.pipeline.orders import FIXED_CHUNKS, KINDS, NAMES, BlockTable, Recipe, build, read_recipe


class Block(NamedTuple):
    """One pass of one micro-batch, or of a slice of it, through one piece of the model.

    It prints as piece, kind and micro-batch.

    >>> from layoutmath import pipeline
    >>> block = pipeline.schedule("vpp", stages=2, micro_batches=4, chunks=2).order(1)[2]
    >>> str(block), block.chunk, block.phase
    ('3F0', 1, 'stable')
    """

    kind: str
    """F (forward), B (backward), or one half of a split backward: I for the input's gradient and W for the weights'."""
    micro: int
    """The micro-batch."""
    chunk: int
    """The piece's number among those of this stage."""
    piece: int
    """The piece's number along the model."""
    slice: int
    """The slice of the micro-batch, or 0."""
    phase: str
    """One of "warmup", "stable" and "cooldown"."""
    fused: bool
    """Whether it runs as one with the next block."""

    def __str__(self) -> str:
        return spell(self.piece, self.kind, self.micro, self.slice)


class Message(NamedTuple):
    """One side of a transfer. It prints as torch spells it.

    >>> from layoutmath import pipeline
    >>> message = pipeline.schedule("gpipe", stages=2, micro_batches=1).steps(1)[0]
    >>> str(message), message.kind, message.peer
    ('1RECV_F0', 'recv', 0)
    """

    kind: str
    """Either "send" or "recv"."""
    micro: int
    """The micro-batch."""
    piece: int
    """This stage's piece, which the value comes out of or goes into."""
    slice: int
    """The slice of the micro-batch, or 0."""
    gradient: bool
    """Whether it carries a gradient, and not an activation."""
    peer: int
    """The other stage."""

    def __str__(self) -> str:
        return spell(self.piece, f"{self.kind.upper()}_{'B' if self.gradient else 'F'}", self.micro, self.slice)


def spell(piece: int, kind: str, micro: int, part: int) -> str:
    return f"{piece}{kind}{micro}/{part}" if part else f"{piece}{kind}{micro}"


class Schedule:
    """Every stage's order of work for one step: complete, free of deadlock, and immutable.

    `schedule`, `check` and `read_csv` make one. `len` counts its blocks. Two are equal when their stages do the same.

    >>> from layoutmath import pipeline
    >>> s = pipeline.schedule("zbv", stages=2, micro_batches=4)
    >>> s.name, s.stages, s.micro_batches, s.chunks, s.slices, s.placement, len(s)
    ('zbv', 2, 4, 2, 1, (0, 1, 1, 0), 48)
    """

    _name: str
    _micro_batches: int
    _slices: int
    _placement: tuple[int, ...]
    _blocks: NDArray[np.void]  # stage after stage
    _offsets: NDArray[np.int64]  # where each stage's blocks begin, then their count
    _warmups: NDArray[np.int64]

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a Schedule with pipeline.schedule, pipeline.check or pipeline.read_csv")

    @classmethod
    def _trusted(cls, name: str, table: BlockTable, warmups: NDArray[np.int64]) -> Schedule:
        """The compiled loops index by these arrays unchecked, so only the builders and the checker may come here."""
        self = cls.__new__(cls)
        self._name, self._micro_batches, self._slices = name, table.micro_batches, table.slices
        self._blocks, self._offsets, self._placement = table.blocks, table.offsets, table.placement
        self._warmups = warmups
        self._blocks.flags.writeable = self._offsets.flags.writeable = False
        return self

    @property
    def name(self) -> str:
        """The name that it was built by, given to `check`, or of its file."""
        return self._name

    @property
    def stages(self) -> int:
        """The number of stages."""
        return len(self._warmups)

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in a step."""
        return self._micro_batches

    @property
    def forward_only(self) -> bool:
        """Whether it has no backwards, as in evaluation."""
        return KINDS[int(self._blocks[-1]["kind"])] == "F"  # otherwise every stage ends with a backward

    @property
    def chunks(self) -> int:
        """The most pieces that any stage holds."""
        return int(self._chunk_of.max()) + 1

    @property
    def slices(self) -> int:
        """The number of slices that each micro-batch is cut into."""
        return self._slices

    @property
    def placement(self) -> tuple[int, ...]:
        """The stage of each piece of the model, from its input to its loss."""
        return self._placement

    def order(self, stage: int) -> list[Block]:
        """The blocks of one stage.

        >>> from layoutmath import pipeline
        >>> print(*pipeline.schedule("1f1b", stages=2, micro_batches=3).order(0))
        0F0 0F1 0B0 0F2 0B1 0B2
        """
        records = self._blocks[self._span(stage)]
        warmup = int(self._warmups[stage])
        cooldown = int(np.flatnonzero(records["kind"] == KINDS.index("F"))[-1]) + 1
        phases = ["warmup"] * warmup + ["stable"] * (cooldown - warmup) + ["cooldown"] * (len(records) - cooldown)
        chunks = self._chunk_of[records["piece"]].tolist()
        return [
            Block(KINDS[kind], micro, chunk, piece, part, phase, bool(fused))
            for (micro, piece, part, kind, fused), chunk, phase in zip(records.tolist(), chunks, phases, strict=True)
        ]

    def steps(self, stage: int) -> list[Block | Message]:
        """The blocks of one stage with its sends and receives, in an order that cannot deadlock even if they block.

        Any two stages list the messages between them in the same order, so these need no tags.

        >>> from layoutmath import pipeline
        >>> print(*pipeline.schedule("gpipe", stages=2, micro_batches=1).steps(0))
        0F0 0SEND_F0 0RECV_B0 0B0
        """
        stage = as_int(stage, "stage")
        span, blocks = self._span(stage), iter(self.order(stage))
        index, receiver = self._events.T
        mine = (receiver == stage) | ((span.start <= index) & (index < span.stop))
        records = self._blocks[index[mine]].tolist()
        steps: list[Block | Message] = []
        for (micro, piece, part, kind, _), target in zip(records, receiver[mine].tolist(), strict=True):
            gradient = KINDS[kind] != "F"
            if target < 0:
                steps.append(next(blocks))
            elif target == stage:
                consumer = piece - 1 if gradient else piece + 1
                steps.append(Message("recv", micro, consumer, part, gradient, self._placement[piece]))
            else:
                steps.append(Message("send", micro, piece, part, gradient, target))
        return steps

    def _span(self, stage: int) -> slice:
        stage = as_int(stage, "stage")
        if stage >= self.stages:
            raise LayoutError(f"stage is {stage}, but the schedule has stages 0 to {self.stages - 1}")
        return slice(int(self._offsets[stage]), int(self._offsets[stage + 1]))

    def _without_backwards(self) -> Schedule:
        """Forwards wait only for forwards, so what is left cannot deadlock either."""
        kept = np.flatnonzero(self._blocks["kind"] == KINDS.index("F"))
        blocks, offsets = self._blocks[kept], np.searchsorted(kept, self._offsets).astype(np.int64)
        blocks["fused"] = False
        table = self._table._replace(blocks=blocks, offsets=offsets, forward_only=True)
        return Schedule._trusted(self._name, table, np.diff(offsets))

    @property
    def _table(self) -> BlockTable:
        sizes = self._micro_batches, self._slices
        return BlockTable(self._blocks, self._offsets, self._placement, *sizes, self.forward_only)

    @cached_property
    def _chunk_of(self) -> NDArray[np.intp]:
        held, chunks = [0] * self.stages, []
        for stage in self._placement:
            chunks.append(held[stage])
            held[stage] += 1
        return np.array(chunks, np.intp)

    @cached_property
    def _events(self) -> NDArray[np.int32]:
        return order_events(self._table)

    def __len__(self) -> int:
        return len(self._blocks)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schedule):
            return NotImplemented
        return self._placement == other._placement and np.array_equal(self._blocks, other._blocks)

    def __hash__(self) -> int:
        return hash((self._placement, self._micro_batches, self._slices))

    def __repr__(self) -> str:
        sizes = f"stages={self.stages}, micro_batches={self.micro_batches}, chunks={self.chunks}, slices={self.slices}"
        return f"<Schedule {self.name!r}: {sizes}{', forward only' if self.forward_only else ''}>"


def require_schedule(value: object) -> None:
    if not isinstance(value, Schedule):
        raise TypeError(f"schedule must come from pipeline.schedule, check or read_csv, not be {value!r:.80}")


def read_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.80}")
    return bool(value)


def schedule(
    name: str,
    *,
    stages: int,
    micro_batches: int,
    chunks: int | None = None,
    slices: int = 1,
    forward_only: bool = False,
) -> Schedule:
    """Build `gpipe`, `1f1b`, `vpp`, `vpp2`, `seqpipe`, `zero_bubble`, `zbv` or `dualpipev`.

    `chunks` is the number of pieces of the model on each stage: by default 1, or the 2 that `zbv` and `dualpipev` need.
    `seqpipe` cuts each micro-batch into `slices` along its tokens. Every schedule takes any number of micro-batches.
    `forward_only` leaves the backwards out, for evaluation.

    >>> from layoutmath import pipeline
    >>> print(*pipeline.schedule("vpp", stages=2, micro_batches=2, chunks=2).order(1))
    1F0 1F1 3F0 3B0 3F1 3B1 1B0 1B1
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__} {name!r:.80}")
    recipe = read_recipe(str(name), stages, micro_batches, chunks, slices)
    return from_recipe(recipe, read_flag(forward_only, "forward_only"))


def from_recipe(recipe: Recipe, forward_only: bool) -> Schedule:
    built = Schedule._trusted(recipe.name, *build(recipe))
    return built._without_backwards() if forward_only else built


def read_recipes(
    names: Sequence[str] | None, stages: int, micro_batches: int, chunks: int, slices: int
) -> list[Recipe]:
    """Each schedule gets as much of `chunks` and `slices` as it leaves open. None stands for all that differ."""
    if names is None:
        names = [name for name in NAMES if name != "seqpipe" or as_int(slices, "slices", 1) > 1]
    return [
        read_recipe(name, stages, micro_batches, FIXED_CHUNKS.get(name, chunks), slices if name == "seqpipe" else 1)
        for name in names
    ]
