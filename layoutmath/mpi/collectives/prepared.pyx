"""A reshard that is ready to run."""

cimport cython

from layoutmath.core.arrays cimport deliver, device_of
from layoutmath.mpi.engine.exchange cimport Exchange

from functools import partial


@cython.final
cdef class Reshard:
    """A reshard that `Communicator.prepare` has checked and planned. All ranks call it together, any number of times.

    `move(local, out=None, async_op=False)` takes and returns what `Communicator.reshard` does.

    >>> import numpy as np, layoutmath as lm
    >>> from layoutmath.mpi import Communicator
    >>> mesh = lm.Mesh({"tp": 1})
    >>> move = Communicator().prepare((2, 3), "int64", lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp")))
    >>> move.src_shape, move.dst_shape
    ((2, 3), (2, 3))
    >>> move(np.arange(6).reshape(2, 3))
    array([[0, 1, 2],
           [3, 4, 5]])
    """

    def __cinit__(self, Exchange exchange not None, device):
        self.exchange, self.device = exchange, device

    @property
    def src_shape(self):
        """The shape of this rank's input, or None if it is outside the source's mesh."""
        return getattr(self.exchange.inputs[0], "shape", None)

    @property
    def dst_shape(self):
        """The shape of this rank's result, or None if it is outside the target's mesh."""
        return getattr(self.exchange.outputs[0], "shape", None)

    def __call__(self, local, *, out=None, async_op=False):
        if async_op:
            return self.exchange.engine.submit(partial(self, local, out=out))
        return self.run(local, out)

    cdef object run(self, local, out):
        cdef list arrays = [local, out]
        self.exchange.engine.begin(self.exchange.name)
        if out is not None:
            self.exchange.execute(arrays)
            return out
        try:
            device = arrays[1] = self.device if local is None else device_of(local)
        except Exception:  # `execute` says what is wrong with `local`
            device = None
        self.exchange.execute(arrays)
        return None if arrays[1] is None else deliver(arrays[1], device)
