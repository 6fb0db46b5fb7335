"""Pipeline schedules and their timing, from lists and dictionaries."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from layoutmath.errors import LayoutError


class Block(NamedTuple):
    kind: str
    micro: int
    piece: int
    slice: int = 0
    fused: bool = False


class Transfer(NamedTuple):
    """The result of a piece's forward ("F") or backward ("B") on its way. Both of its stages list the same value."""

    way: str
    micro: int
    piece: int
    slice: int


def orders(name: str, stages: int, micro_batches: int, chunks: int, slices: int) -> list[list[Block]]:
    """Each stage's blocks."""
    allowed = {"gpipe": 1, "1f1b": 1, "zbv": 2, "dualpipev": 2}
    allowed |= dict.fromkeys(["vpp", "vpp2", "seqpipe", "zero_bubble"], chunks)
    if min(stages, micro_batches, chunks, slices) < 1 or allowed.get(name) != chunks:
        raise LayoutError("no such schedule")
    if slices > 1 and name != "seqpipe":
        raise LayoutError("only seqpipe has slices")
    if name in ("zbv", "dualpipev"):
        return [_v_shaped(name, stage, stages, micro_batches) for stage in range(stages)]
    return [_looped(name, stage, stages, micro_batches, chunks, slices) for stage in range(stages)]


def forwards_alone(order: Sequence[Block]) -> list[Block]:
    """A stage's order in a step without backwards."""
    return [block._replace(fused=False) for block in order if block.kind == "F"]


def _looped(name: str, stage: int, stages: int, micro_batches: int, chunks: int, slices: int) -> list[Block]:
    count = max(1, micro_batches // stages)
    if name in ("seqpipe", "zero_bubble"):
        sizes = [len(range(group, micro_batches, count)) for group in range(count)]
    else:
        sizes = [micro_batches - (count - 1) * stages] + [stages] * (count - 1)
    groups = [range(sum(sizes[:group]), sum(sizes[: group + 1])) for group in range(count)]
    pieces = range(stage, stages * chunks, stages)

    def blocks(kind: str, step: int) -> list[Block]:
        return [
            Block(kind, micro, piece, part)
            for group in groups
            for piece, micro, part in product(pieces[::step], group, range(slices)[::step])
        ]

    forwards, backwards = blocks("F", 1), blocks("I" if name == "zero_bubble" else "B", -1)
    depth = 2 if chunks > 1 and name in ("vpp", "seqpipe") else 1
    # The last stage turns round as soon as it can, and each stage before it runs `depth` forwards further ahead.
    warmup = forwards.index(backwards[0]._replace(kind="F")) + depth * (stages - 1 - stage)
    if name == "gpipe":
        warmup = len(forwards)
    order, forwards, owed = forwards[:warmup], forwards[warmup:], []
    for i, backward in enumerate(backwards):
        order += [*forwards[i : i + 1], backward]
        if backward.kind == "I":
            owed.append(backward._replace(kind="W"))
        if len(owed) > stage:
            order.append(owed.pop(0))
    return order + owed


def _v_shaped(name: str, stage: int, stages: int, micro_batches: int) -> list[Block]:
    """Spelt as words: a kind, then `a` or `b` for the chunk, then `+` if fused. `W?` serves the oldest I."""
    s, u = stage, stages - 1 - stage
    if name == "zbv":
        full = max(micro_batches, 2 * stages - 1)
        text = "Fa " * (2 * u + 1) + "Fb Fa " * s + "Fb Ib Wb " * (u + 1) + "Fa Ia Wa Fb Ib Wb " * (full - stages)
        text += "Ia Ib " * s + "Ia Wa " * (u + 1) + "Wb " * s + "Wa " * s
    else:
        full = max(micro_batches, 2 * stages)
        steady = "Fa+ Bb Fb+ Ba " * (full - 2 * stages + s + 1)
        text = "Fa " * 2 * u + "Fa Fb " * (s + 1) + "Ib W? Fb " * u + (steady if u else steady.replace("+", "", 1))
        last = zip("B" * (s + 1) + "I" * (s + 1), "ba" * (s + 1), strict=True)
        text += "Bb Fb+ Ba " * u + "".join(f"{kind}{chunk} " for kind, chunk in last) + "W? Ia " * u + "W? " * (s + 1)

    seen: Counter[str] = Counter()
    order: list[Block] = []
    owed: list[Block] = []
    for word in text.split():
        if word == "W?":
            order += [owed.pop(0)] if owed else []
            continue
        series = word[:2].replace("I", "B")
        block = Block(word[0], seen[series], s if word[1] == "a" else 2 * stages - 1 - s, 0, word.endswith("+"))
        seen[series] += 1
        if block.micro < micro_batches:
            order.append(block)
            owed += [block._replace(kind="W")] if block.kind == "I" else []
    return order


def _needs(block: Block, pieces: int, slices: int) -> list[tuple[str, int, int, int]]:
    """The (way, micro, piece, slice) of every pass that must have ended before the block starts."""
    _, micro, piece, part, _ = block
    if block.kind == "F":
        needs = [("F", micro, piece - 1, part), ("F", micro, piece, part - 1)]
    elif block.kind == "W":
        needs = [("B", micro, piece, part)]
    else:
        needs = [("F", micro, piece, part), ("B", micro, piece + 1, part), ("B", micro, piece, part + 1)]
    return [need for need in needs if 0 <= need[2] < pieces and 0 <= need[3] < slices]


def timeline(
    steps: Sequence[Sequence[Block | Transfer]],
    duration: Callable[[Block], float],
    latency: Callable[[int, int], float],
) -> list[list[tuple[float, float]]]:
    """Each stage's (start, end) for each of its blocks. If the steps have transfers, those hold up both stages.

    `latency` takes the sending and the receiving stage.
    """
    stage_of = {step.piece: stage for stage, row in enumerate(steps) for step in row if isinstance(step, Block)}
    slices = max(step.slice for row in steps for step in row) + 1
    blocking = any(isinstance(step, Transfer) for row in steps for step in row)
    left, now = [list(row) for row in steps], [0.0] * len(steps)
    times: list[list[tuple[float, float]]] = [[] for _ in steps]
    known: list[dict[tuple[str, int, int, int], float]] = [{} for _ in steps]  # by stage: when a result is there

    def advance(stage: int) -> bool:
        step = left[stage][0]
        if isinstance(step, Transfer):
            both = [other for other, row in enumerate(left) if row and isinstance(row[0], Transfer) and row[0] == step]
            if len(both) < 2 or step not in known[stage_of[step.piece]]:
                return False
            sender = stage_of[step.piece]
            (receiver,) = set(both) - {sender}
            end = max(now[sender], now[receiver]) + latency(sender, receiver)
            for other in both:
                now[other] = end
                known[other].setdefault(left[other].pop(0), end)  # type: ignore[arg-type]
            return True
        group = [block for block in left[stage][: 1 + step.fused] if isinstance(block, Block)]
        needs = [need for block in group for need in _needs(block, len(stage_of), slices)]
        if not all(need in known[stage] for need in needs):
            return False
        now[stage] = max([now[stage]] + [known[stage][need] for need in needs])
        for block in group:
            times[stage].append((now[stage], now[stage] + duration(block)))
            now[stage] += duration(block)
        for block, other in product(group, [stage] if blocking else range(len(steps))):
            result = block.kind.replace("I", "B"), block.micro, block.piece, block.slice
            known[other][result] = now[stage] + (latency(stage, other) if other != stage else 0)
        del left[stage][: len(group)]
        return True

    while any(left):
        if not any(advance(stage) for stage in range(len(steps)) if left[stage]):
            raise LayoutError("deadlock")
    return times


def peak_memory(order: Sequence[Block], activation: Callable[[Block], float], parameters: Mapping[int, float]) -> float:
    """The most that a stage holds, from what each forward keeps and each piece's parameters."""
    forward_only = all(block.kind == "F" for block in order)
    held: dict[tuple[int, int, int], float] = {}
    peak = 0.0
    for block in order:
        key = block.piece, block.micro, block.slice
        if block.kind == "F":
            held[key] = activation(block)
        peak = max(peak, sum(held.values()))
        if forward_only or block.kind in ("B", "W"):
            del held[key]
    return peak + sum(parameters[piece] for piece in {block.piece for block in order})
