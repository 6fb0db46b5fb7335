"""What `reshard --explain` prints."""

from collections import defaultdict
from collections.abc import Sequence

from layoutmath.checkpoint.api.conversion.explaining import Explanation
from layoutmath.cli.checkpoints import counted, in_units
from layoutmath.cli.text import printable


def show(explanations: Sequence[Explanation]) -> None:
    for entry in explanations:
        print(printable(f"{entry.pattern}: {counted(entry.tensors, 'tensor')}, {entry.dtype} {entry.shape}"))
        print(printable(f"  rule   {entry.rule}"))
        print(printable(f"  cut    {entry.cut}"))
        _show_shares(entry.bytes)
    print("in all")
    _show_shares([sum(column) for column in zip(*(entry.bytes for entry in explanations), strict=True)])


def _show_shares(sizes: Sequence[int]) -> None:
    """A line for the ranks that get as much as each other."""
    ranks: defaultdict[int, list[int]] = defaultdict(list)
    for rank, size in enumerate(sizes):
        ranks[size].append(rank)
    ranks.pop(0, None)
    for size, own in ranks.items():
        who = "rank" if len(own) == 1 else "each of ranks"
        print(f"  bytes  {in_units(size)} ({size / sum(sizes):.1%}) on {who} {_in_ranges(own)}")


def _in_ranges(numbers: Sequence[int]) -> str:
    """As in `0-3, 8`."""
    members = set(numbers)
    firsts = [number for number in numbers if number - 1 not in members]
    lasts = [number for number in numbers if number + 1 not in members]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
