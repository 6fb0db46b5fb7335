"""Reshard, move and reduce arrays between MPI ranks.

    communicator     the public calls
    startup, groups  making a communicator, and smaller ones from it
    standoffs        notices that an `along` waits for ranks that will never come
    training/        a model's arrays, registered once for data-parallel training
    collectives/     what each collective does, as plain steps
    engine/          runs such steps on users' arrays
    point_to_point   `send` and `recv`, which involve two ranks only, and so do without the engine
    tickets          how a receiver keeps MPI moving until a crowded `send` is done

Nothing here links against MPI: every message goes through mpi4py's objects, so one build serves every MPI.
"""

try:
    from mpi4py import MPI as _MPI  # noqa: F401
except (ImportError, RuntimeError) as error:  # mpi4py raises RuntimeError when it finds no library
    raise ImportError(
        f"layoutmath.mpi needs mpi4py and an MPI library ({str(error).partition(chr(10))[0]}). "
        "Run `pip install mpi4py mpich` for both, or `pip install mpi4py` to use an MPI that is already installed."
    ) from error

from layoutmath.distributed.background import Handle
from layoutmath.mpi.collectives.prepared import Reshard
from layoutmath.mpi.collectives.whole_models import ModelReshard
from layoutmath.mpi.communicator import Communicator
from layoutmath.mpi.training.model import Gradients
from layoutmath.mpi.training.parameters import Parameters

__all__ = ["Communicator", "Gradients", "Handle", "ModelReshard", "Parameters", "Reshard"]
