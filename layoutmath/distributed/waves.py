"""The order in which a rank opens its messages, when its staging memory does not hold them all at once.

Every message has a *turn*, which its two ends work out alike. Each rank opens its messages in the order of their turns,
a *wave* at a time, and ends its waves where its own memory runs out. The first unfinished turn is then always open at
both ends, so nobody waits for ever.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, TypeVar

_Message = TypeVar("_Message")


def ring_distance(sender: int, receiver: int, size: int) -> int:
    """A turn in which every rank has one message to send and one to receive, so that none is idle."""
    return (receiver - sender) % size


def in_waves(messages: Iterable[tuple[Any, int, _Message]], staging_bytes: int) -> list[list[_Message]]:
    """Waves, from each message's turn, the staging bytes that it needs, and itself. A turn is never split."""
    waves: list[list[_Message]] = []
    used = 0
    for _, entries in groupby(sorted(messages, key=_turn), key=_turn):
        turn = list(entries)
        needed = sum(nbytes for _, nbytes, _ in turn)
        if not waves or (used and used + needed > staging_bytes):
            waves.append([])
            used = 0
        waves[-1] += [message for _, _, message in turn]
        used += needed
    return waves


def _turn(entry: tuple[Any, int, object]) -> Any:
    return entry[0]
