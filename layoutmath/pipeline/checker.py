"""Hold orders written by hand, or by another tool, to the rules of a schedule."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product
from typing import NamedTuple

import numpy as np

from layoutmath.core.checks import as_int
from layoutmath.errors import LayoutError
from layoutmath.pipeline.orders import BLOCK, KINDS, MAX_BLOCKS, MAX_COUNT, BlockTable
from layoutmath.pipeline.schedules import Block, Message, Schedule, read_flag, spell

FAULTS_SHOWN = 8
TRANSFERS = "RECV_F", "SEND_F", "RECV_B", "SEND_B"
ACTION = re.compile(r"([0-9]{1,9})([FBIW]|(?:SEND|RECV)_[FB])([0-9]{1,9})(?:/([0-9]{1,9}))?")
PAIR = re.compile(r"\(\s*([^;\s]+)\s*;\s*([^;\s]+)\s*\)\s*OVERLAP_F_B")
# torch's actions on sharded weights. They neither wait for a block nor hold one up.
UNRELATED = re.compile(r"[0-9]+(UNSHARD|RESHARD)")
REDUCTION = re.compile(r"([0-9]{1,9})REDUCE_GRAD")
# Spaces, punctuation and quotes part the words, except within a fused pair.
WORD = re.compile(r'\([^()]{0,80}\)\s?[^\s,;|"]*|[^\s,;|"]+')


class Action(NamedTuple):
    """A block, one side of a transfer, or torch's reduction of a piece's gradients."""

    piece: int
    kind: str
    micro: int
    slice: int

    def __str__(self) -> str:
        return f"{self.piece}{self.kind}" if self.kind == "REDUCE_GRAD" else spell(*self)

    def other_side(self) -> Action:
        """The receive of a send, or the send of a receive."""
        side, way = self.kind.split("_")
        onwards = 1 if way == "F" else -1
        if side == "SEND":
            return self._replace(piece=self.piece + onwards, kind=f"RECV_{way}")
        return self._replace(piece=self.piece - onwards, kind=f"SEND_{way}")


# What a stage starts in one go: an action, or a fused pair.
Entry = tuple[Action, ...]


def check(
    orders: Sequence[str | Sequence[str | Block | Message]],
    *,
    micro_batches: int | None = None,
    name: str = "custom",
    forward_only: bool = False,
) -> Schedule:
    """Make a schedule from each stage's order, or raise a `LayoutError` that says what is wrong with them.

    An order is a list of blocks or of their printed forms, or one string of those. `2F5` is the forward of piece 2 for
    micro-batch 5, `2F5/1` its slice 1, and `(0F3;3B1)OVERLAP_F_B` a fused pair. Sends and receives may be left out;
    any that are given are checked as torch runs them: they do not block, and pair up in order. Without `micro_batches`,
    the highest one seen is the last. With `forward_only`, the backwards may be left out too, and are not kept.

    >>> from layoutmath import LayoutError, pipeline
    >>> pipeline.check(["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"]).micro_batches
    2
    >>> try:
    ...     pipeline.check(["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"])
    ... except LayoutError as error:
    ...     print(error)
    deadlock: stage 0 waits at 0B0 for 1B0 of stage 1; stage 1 waits at 1F1 for 0F1 of stage 0
    """
    if not isinstance(orders, list | tuple):
        raise TypeError(f"orders must be a list with an order for each stage, not {type(orders).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__} {name!r:.80}")
    entries = [read_order(order, f"orders[{stage}]") for stage, order in enumerate(orders)]
    return assemble(entries, micro_batches, name, forward_only)


def read_order(order: str | Sequence[str | Block | Message], where: str) -> list[Entry]:
    if isinstance(order, str):
        return parse(order, where)
    if not isinstance(order, list | tuple):
        raise TypeError(f"{where} must be a string or a list of blocks, not {type(order).__name__} {order!r:.80}")
    steps: list[Entry] = []
    entries = enumerate(order)
    for i, entry in entries:
        if not isinstance(entry, str | Block | Message):
            raise TypeError(f"{where}[{i}] must be a block or a string, not {type(entry).__name__} {entry!r:.80}")
        if isinstance(entry, Block) and entry.fused:
            entry = f"({entry};{next(entries, (i, ''))[1]})OVERLAP_F_B"
        steps += parse(str(entry), f"{where}[{i}]")
    return steps


def parse(text: str, where: str) -> list[Entry]:
    """The steps in a piece of text, which `where` names in an error."""
    steps: list[Entry] = []
    for word in WORD.findall(text):
        if UNRELATED.fullmatch(word.upper()):
            continue
        if reduction := REDUCTION.fullmatch(word.upper()):
            steps.append((Action(int(reduction[1]), "REDUCE_GRAD", 0, 0),))
            continue
        pair = PAIR.fullmatch(word.upper())
        matches = [ACTION.fullmatch(part) for part in (pair.groups() if pair else [word.upper()])]
        step = tuple(Action(int(m[1]), m[2], int(m[3]), int(m[4] or 0)) for m in matches if m)
        if len(step) < len(matches):
            raise LayoutError(
                f"{where} has {word!r:.80}, which is not a block; write a piece, F, B, I or W, and a micro-batch: 2F0"
            )
        if pair and sorted(action.kind for action in step) not in (["B", "F"], ["F", "I"]):
            raise LayoutError(f"{where} has {word!r:.80}, but a fused pair is one forward and one backward")
        steps.append(step)
    return steps


def assemble(orders: list[list[Entry]], micro_batches: int | None, name: str, forward_only: bool) -> Schedule:
    rules = Rules(orders, micro_batches, read_flag(forward_only, "forward_only"))
    raise_faults(rules.faults())
    if cycle := rules.deadlock():
        raise LayoutError("deadlock: " + "; ".join(cycle))
    raise_faults(chain(rules.crossed_messages(), rules.early_reductions()))

    records: list[tuple[int, ...]] = []
    offsets, warmups = [0], []
    for order in orders:
        blocks = [(a, a is not step[-1]) for step in order for a in step if a.kind in KINDS]
        records += [(a.micro, a.piece, a.slice, KINDS.index(a.kind), fused) for a, fused in blocks]
        offsets.append(len(records))
        warmups.append(next((i - 1 for i, (action, _) in enumerate(blocks) if action.kind != "F"), len(blocks)))
    placement = tuple(rules.placement[piece] for piece in range(rules.pieces))
    arrays = np.array(records, BLOCK), np.array(offsets, np.int64)
    table = BlockTable(*arrays, placement, rules.micro_batches, rules.slices, not rules.has_backwards)
    checked = Schedule._trusted(name, table, np.array(warmups, np.int64))
    return checked._without_backwards() if forward_only else checked


def raise_faults(faults: Iterator[str]) -> None:
    if first := list(islice(faults, FAULTS_SHOWN + 1)):
        raise LayoutError("; ".join(first[:FAULTS_SHOWN]) + ("; and more" if len(first) > FAULTS_SHOWN else ""))


class Rules:
    """What a set of orders must hold, and what each of its actions waits for."""

    def __init__(self, orders: list[list[Entry]], micro_batches: int | None, forward_only: bool) -> None:
        if not 1 <= len(orders) <= MAX_COUNT:
            raise LayoutError(f"the schedule has {len(orders)} stages, but must have from 1 to {MAX_COUNT}")
        self.orders = orders
        self.counts = Counter(chain.from_iterable(chain.from_iterable(orders)))
        self.placement: dict[int, int] = {}
        for stage, order in enumerate(orders):
            if not order:
                raise LayoutError(f"stage {stage} has no blocks; every stage needs a piece of the model")
            for action in chain.from_iterable(order):
                if self.placement.setdefault(action.piece, stage) != stage:
                    raise LayoutError(
                        f"stage {stage} has {action}, but piece {action.piece} is on stage"
                        f" {self.placement[action.piece]}; a piece stays on one stage"
                    )
        self.pieces = max(self.placement) + 1
        if self.pieces > len(self.placement):
            absent = next(piece for piece in range(self.pieces) if piece not in self.placement)
            raise LayoutError(f"no stage has piece {absent}, though there is a piece {self.pieces - 1}")
        self.slices = max(action.slice for action in self.counts) + 1
        highest = max(self.counts, key=lambda action: action.micro)
        self.micro_batches = highest.micro + 1 if micro_batches is None else as_int(micro_batches, "micro_batches", 1)
        if highest.micro >= self.micro_batches:
            raise LayoutError(f"there is a {highest}, but micro_batches is {self.micro_batches}")
        blocks = sum(action.kind in KINDS for action in self.counts)
        if self.slices > MAX_COUNT or blocks > MAX_BLOCKS:
            raise LayoutError(
                f"the schedule has {self.slices} slices and {blocks:,} blocks; the limits are {MAX_COUNT} and"
                f" {MAX_BLOCKS:,}"
            )
        kinds = {action.kind for action in self.counts}
        self.has_transfers = not kinds.isdisjoint(TRANSFERS)
        self.has_backwards = not forward_only or not kinds <= {"F", "SEND_F", "RECV_F", "REDUCE_GRAD"}

    def faults(self) -> Iterator[str]:
        """The repeated, missing and surplus actions. Lazy, as one mistyped number can leave a billion missing."""
        for action, count in self.counts.items():
            if count > 1:
                yield f"stage {self.placement[action.piece]} repeats {action}, {count} times in all"
        for micro in range(self.micro_batches):
            for piece, part in product(range(self.pieces), range(self.slices)):
                present = {kind for kind in (*KINDS, *TRANSFERS) if (piece, kind, micro, part) in self.counts}
                needed = self.needed(piece, is_split="B" not in present and not present.isdisjoint("IW"))
                for kind in sorted(needed ^ present):
                    action, stage = Action(piece, kind, micro, part), self.placement[piece]
                    if kind in needed:
                        yield f"stage {stage} is missing {action}"
                    elif kind in KINDS:
                        yield f"stage {stage} has {action}, whose work {action._replace(kind='B')} already does"
                    else:
                        yield f"stage {stage} has {action}, but that result does not cross between stages"

    def needed(self, piece: int, *, is_split: bool) -> set[str]:
        """The kinds of action that each slice needs on a piece."""
        kinds = {"F", "I", "W"} if is_split else {"F", "B"}
        if self.crosses(piece, piece - 1):
            kinds |= {"RECV_F", "SEND_B"}
        if self.crosses(piece, piece + 1):
            kinds |= {"SEND_F", "RECV_B"}
        return kinds if self.has_backwards else kinds & {"F", "RECV_F", "SEND_F"}

    def crossed_messages(self) -> Iterator[str]:
        """Messages have no tags, so a stage's nth receive from another gets that one's nth send, whatever its name."""
        sent: dict[tuple[int, int], list[Action]] = defaultdict(list)  # by sender and receiver
        received: dict[tuple[int, int], list[Action]] = defaultdict(list)
        for action in self.counts:  # which keeps each stage's order
            if action.kind in TRANSFERS:
                stage, peer = self.placement[action.piece], self.placement[action.other_side().piece]
                (sent[stage, peer] if action.kind.startswith("SEND") else received[peer, stage]).append(action)
        for (sender, receiver), sends in sent.items():
            for send, receive in zip(sends, received[sender, receiver], strict=True):
                if send.other_side() != receive:
                    yield (
                        f"{receive} of stage {receiver} would get what {send} of stage {sender} sends, as messages pair"
                        f" up in order; receive {send.other_side()} first"
                    )
                    break

    def early_reductions(self) -> Iterator[str]:
        """torch sums and scales a piece's gradients at its REDUCE_GRAD, so it misses what comes later."""
        reduced: set[int] = set()
        for action in self.counts:
            if action.kind == "REDUCE_GRAD":
                reduced.add(action.piece)
            elif action.kind in ("B", "W") and action.piece in reduced:
                stage = self.placement[action.piece]
                yield f"stage {stage} has {action} after {action.piece}REDUCE_GRAD, which misses it"
        if reduced:
            for piece in sorted(self.placement.keys() - reduced):
                yield f"stage {self.placement[piece]} is missing {piece}REDUCE_GRAD, which other pieces have"

    def crosses(self, piece: int, neighbour: int) -> bool:
        """Whether the orders should hold sends and receives between two pieces."""
        return self.has_transfers and self.placement.get(neighbour, self.placement[piece]) != self.placement[piece]

    def inputs(self, action: Action) -> Iterator[Action]:
        piece, kind, micro, part = action

        def backward(piece: int, part: int) -> Action:
            whole = Action(piece, "B", micro, part)
            return whole if whole in self.counts else whole._replace(kind="I")

        def result(piece: int, way: str, part: int) -> Action:
            return Action(piece, "F", micro, part) if way == "F" else backward(piece, part)

        if kind == "W":
            yield backward(piece, part)
        elif kind.startswith("SEND"):
            yield result(piece, kind[-1], part)
        elif kind in KINDS:
            # With causal attention, the slices of a micro-batch follow each other as the pieces do.
            way, before = ("F", -1) if kind == "F" else ("B", 1)
            if way == "B":
                yield result(piece, "F", part)
            if 0 <= part + before < self.slices:
                yield result(piece, way, part + before)
            if self.crosses(piece, piece + before):
                yield Action(piece, f"RECV_{way}", micro, part)
                yield Action(piece + before, f"SEND_{way}", micro, part)
            elif 0 <= piece + before < self.pieces:
                yield result(piece + before, way, part)

    def deadlock(self) -> list[str]:
        """A cycle of stages that wait for each other; empty if every order can run to its end."""
        done: set[Action] = set()
        cursors = [0] * len(self.orders)
        stuck: dict[int, tuple[Action, Action]] = {}
        sleepers: dict[Action, list[int]] = defaultdict(list)
        awake = list(range(len(self.orders)))
        while awake:
            stage = awake.pop()
            stuck.pop(stage, None)
            while cursors[stage] < len(self.orders[stage]):
                step = self.orders[stage][cursors[stage]]
                wait = next(((a, needed) for a in step for needed in self.inputs(a) if needed not in done), None)
                if wait:
                    stuck[stage] = wait
                    sleepers[wait[1]].append(stage)
                    break
                cursors[stage] += 1
                for action in step:
                    done.add(action)
                    awake += sleepers.pop(action, [])
        if not stuck:
            return []

        # Each stuck stage waits for a stuck stage, so following the waits must come round.
        stage, path = min(stuck), {}
        while stage not in path:
            action, needed = stuck[stage]
            owner = self.placement[needed.piece]
            whose = ", which it has not yet run" if owner == stage else f" of stage {owner}"
            path[stage] = f"stage {stage} waits at {action} for {needed}{whose}"
            stage = owner
        return list(path.values())[list(path).index(stage) :]
