"""Read a checkpoint's table of contents."""

from collections.abc import Collection

from layoutmath.checkpoint.contents.metadata import Checkpoint
from layoutmath.checkpoint.opening import Skip, open_checkpoint
from layoutmath.checkpoint.sharding import Spec
from layoutmath.checkpoint.storage import PathLike


def inspect(
    source: PathLike, *, src: Spec = None, model: PathLike | None = None, skip: Collection[str] = ()
) -> Checkpoint:
    """Read the names, shapes, dtypes and layouts of a checkpoint from its headers alone.

    `src`, `model` and `skip` are as for `reshard`. A missing rank, a gap or a truncated file is refused here already.

    >>> import numpy as np, pathlib, tempfile
    >>> from layoutmath import checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(pathlib.Path(folder, "saved"), {"w": np.zeros((4, 2))})
    ...     print(checkpoint.inspect(pathlib.Path(folder, "saved")).tensors)
    {'w': Tensor(name='w', shape=(4, 2))}
    """
    wanted = Skip(skip)
    checkpoint = open_checkpoint(source, src, model, wanted)
    wanted.warn_of_unused(checkpoint)
    return checkpoint
