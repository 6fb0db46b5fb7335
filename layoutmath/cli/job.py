"""Whether this process is one of several that a launcher started to share the work, and joining them if so.

A launcher's variables reach every descendant of a rank, and a lone task too, so they do not tell that alone.
"""

import os
import re
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layoutmath.distributed.group import as_group
from layoutmath.errors import LayoutError

if TYPE_CHECKING:
    from layoutmath.mpi import Communicator

_RANKS = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_PROGRAM = re.compile(rb"/(libmpi[._]|python[0-9.]*$)", re.MULTILINE)  # and not a shell, `timeout` or the like


def is_one_of_several() -> bool:
    sizes = [os.environ[name] for name in _SIZES if name in os.environ]
    if not sizes and "PMIX_RANK" in os.environ:
        sizes = [os.environ.get("SLURM_STEP_NUM_TASKS", "unknown")]
    return any(size != "1" for size in sizes) and _has_connection() and not _is_child_of_a_rank()


def _has_connection() -> bool:
    """MPICH's launcher gives each rank a socket, which is closed for the programs that a rank starts."""
    try:
        return "PMI_FD" not in os.environ or stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (OSError, ValueError):
        return False


def _is_child_of_a_rank() -> bool:
    """Whether a program was started as this rank, and has started this one in turn. Only Linux can tell."""
    marks = {f"{name}={os.environ[name]}".encode() for name in _RANKS if name in os.environ}
    process = Path("/proc", str(os.getppid()))
    try:
        while marks and marks <= set((process / "environ").read_bytes().split(b"\0")):
            if _PROGRAM.search((process / "maps").read_bytes()):
                return True
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            process = Path("/proc", parent.decode())
    except OSError:  # there is no /proc, or the ancestor is another user's, as a launcher may be
        pass
    return False


def join(target_rank: int | None, *, refused: bool = False) -> "Communicator | None":
    """The ranks that share this conversion, or None if this process does it alone.

    Every rank of a job calls this, also one whose arguments were `refused`, so that no other waits for it.
    Ranks that each write another `target_rank` have nothing to share.
    """
    if not is_one_of_several():
        return None
    try:
        from layoutmath.mpi import Communicator

        comm = Communicator()
    except (ImportError, RuntimeError) as error:
        if refused or target_rank is not None:
            return None
        raise LayoutError(
            f"sharing the work among ranks needs MPI (pip install mpi4py), or else give --no-mpi: {error}"
        ) from None
    intents: list[Any] = as_group(comm).share({"refused": refused, "rank": target_rank})
    if not refused and (failed := [rank for rank, intent in enumerate(intents) if intent["refused"]]):
        raise LayoutError(f"rank {failed[0]} could not read its arguments, so no rank has started")
    targets = {intent["rank"] for intent in intents}
    return None if None not in targets and len(targets) == len(intents) else comm
