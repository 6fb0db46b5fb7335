"""MPI communicators of our own, so that our messages never match the user's, and when to give them back.

MPI hands a freed communicator's number to a later one, and with it any message that nobody received, such as the digest
of a rank that timed out. That would hang the later one, or be taken for its data. So a communicator rests for a while
before it is freed, and is never freed if a message has turned up by then.
"""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from mpi4py import MPI

from layoutmath.errors import LayoutError

RESTING = 32  # communicators at most; MPICH has 2,046 in all
_resting: deque[MPI.Intracomm] = deque()
_short = False  # whether MPI has just run out


class Duplicate(MPI.Intracomm):
    """It goes to rest with its last user."""

    _is_finalizing = staticmethod(sys.is_finalizing)  # by then, this module's names may be gone
    _is_ours = False  # mpi4py gives this class to whatever is derived from one, without calling `__init__`

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._is_ours = True

    def __del__(self) -> None:
        if self._is_ours and not self._is_finalizing() and self != MPI.COMM_NULL:
            _resting.append(MPI.Intracomm(self))


def give_back(keep: int = RESTING) -> None:
    """Free those that have rested longest."""
    while len(_resting) > keep:
        oldest = _resting.popleft()
        if not (oldest.Iprobe() or oldest.Iprobe()):  # the first may only fetch the message
            oldest.Free()


@contextmanager
def making_communicators() -> Iterator[None]:
    """Make room for new communicators, and explain it if MPI has none all the same."""
    global _short
    give_back(0 if _short else RESTING)
    try:
        yield
    except MPI.Exception as failure:
        _short = True
        reason = str(failure).strip().splitlines()[-1]
        raise LayoutError(
            f"MPI cannot make another communicator; free those that are no longer needed ({reason})"
        ) from None
    _short = False
