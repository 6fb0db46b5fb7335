"""Reshard, move and reduce arrays between MPI ranks.

One engine runs every collective:

    communicator   the public calls
    resharding, reductions, moves
                   check a call's arguments and describe it as an exchange, which is cached
    algorithms     who sends what to whom, as plain `steps` that need no MPI to be counted
    exchange       binds arrays to those steps, and turns any rank's refusal into every rank's error
    program        pumps the steps' bytes between `tapes` over the arrays and links to other ranks
    transport      the links, through a node's shared `window` or as messages, and the vote that opens each call

Nothing here links against MPI: every message goes through mpi4py's objects, so one build serves every MPI.
"""

try:
    from mpi4py import MPI as _MPI  # noqa: F401
except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError when it finds no library
    raise ImportError(
        f"layoutmath.mpi needs mpi4py and an MPI library ({str(error).partition(chr(10))[0]}). "
        'Run `pip install "layoutmath[mpich]"` for both, or `pip install "layoutmath[mpi]"` to use an MPI that is '
        "already installed."
    ) from error

from layoutmath.mpi.background import Handle
from layoutmath.mpi.communicator import Communicator
from layoutmath.mpi.entries import Reshard
from layoutmath.mpi.model import ModelReshard
from layoutmath.mpi.parameters import Gradients, Parameters

__all__ = ["Communicator", "Gradients", "Handle", "ModelReshard", "Parameters", "Reshard"]
