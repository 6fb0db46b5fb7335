"""A model's arrays, registered once, so that each step of data-parallel training is one call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, final

from layoutmath.errors import LayoutError
from layoutmath.mpi.communicator import Communicator
from layoutmath.mpi.training.model import Gradients, ReplicatedModel, Request
from layoutmath.mpi.training.registry import Registry


@final
class Parameters:
    """Named arrays that the ranks of `comm` hold copies of. Every call works in place, on the arrays as registered.

    `add`, `remove` and `clear` do not communicate, and their order does not matter. The other calls are collectives,
    and check that all ranks have registered the same.

    With a `torch.nn.Module`, all ranks make this together. It registers the module's parameters and saved buffers, and
    gives them the values of rank 0. Each backward then averages the gradients while it runs, as torch's DDP does, and
    `average_gradients()` checks that none is missing and averages the buffers.

    >>> import numpy as np
    >>> from layoutmath.mpi import Communicator, Parameters
    >>> parameters = Parameters(Communicator())
    >>> parameters.add("weight", np.ones(2), gradient=np.array([0.5, 1.5]))
    >>> parameters.add("running_mean", np.zeros(2), kind="statistic")
    >>> parameters.broadcast()
    >>> parameters.average_gradients().arrays
    {'weight': array([0.5, 1.5])}
    >>> parameters.average_statistics()
    >>> parameters.remove("weight")
    >>> list(parameters)
    ['running_mean']
    >>> parameters.clear()
    """

    def __init__(self, comm: Communicator, module: Any = None) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a layoutmath Communicator, not {type(comm).__name__}")
        self._comm = comm
        self._model = ReplicatedModel(comm, module)
        if module is not None:
            self.broadcast()

    def __len__(self) -> int:
        return len(self._model.registry.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._model.registry.entries))

    def __contains__(self, name: object) -> bool:
        return name in self._model.registry.entries

    def add(
        self,
        name: str,
        array: Any,
        *,
        kind: Literal["weight", "statistic", "constant"] = "weight",
        gradient: Any = None,
        copies: int | None = None,
    ) -> None:
        """Register an array. A "weight" has a gradient, a "statistic" is averaged, and a "constant" is only broadcast.

        `gradient` is the array that will hold a weight's gradient, if that is always the same one. A torch tensor needs
        none, since its `.grad` is read at each step. `copies` is the number of ranks that hold this same array in the
        communicator given as `norms=`; by default, the size of `comm`.
        """
        self._change().add(name, array, kind, gradient, copies)

    def remove(self, name: str) -> None:
        """Forget one array."""
        self._change().remove(name)

    def clear(self) -> None:
        """Forget all arrays, and let go of the module."""
        self._comm._engine.queue.drain()
        if self._model.module is not None:
            self._model.module.detach()
        self._model = ReplicatedModel(self._comm)

    def broadcast(self, *, root: int = 0, async_op: bool = False) -> Any:
        """Give every array, of every kind, the value that it has on `root`."""
        return self._comm._engine.call(async_op, self._model.broadcast, root)

    def average_gradients(
        self,
        gradients: Mapping[str, Any] | None = None,
        *,
        missing: Literal["error", "zero"] = "error",
        check_finite: bool = False,
        norms: bool | Communicator = False,
        async_op: bool = False,
    ) -> Any:
        """Replace each weight's gradient by its mean over the ranks, and return them as `Gradients`.

        The gradients are those in `gradients`, by name, or else the registered ones. One that is absent or None is an
        error on all ranks, or with `missing="zero"` counts as zero and gets a new array. `check_finite` raises on all
        ranks at an infinity or a NaN. `norms=True` adds the norms; for a model that is sharded too, pass instead the
        communicator of all its ranks.
        """
        fixed = self._model.registry.fixed_average
        if fixed and gradients is None and missing == "error" and check_finite is norms is async_op is False:
            exchange, arrays, by_name = fixed
            exchange.run(arrays, arrays)
            return Gradients(by_name.copy())
        request = Request("average_gradients", "mean", gradients, missing, check_finite, norms)
        return self._model.reduce_gradients(request, async_op)

    def sum_gradients(
        self,
        gradients: Mapping[str, Any] | None = None,
        *,
        missing: Literal["error", "zero"] = "error",
        check_finite: bool = False,
        norms: bool | Communicator = False,
        async_op: bool = False,
    ) -> Any:
        """`average_gradients` without the division.

        >>> import numpy as np
        >>> parameters = Parameters(Communicator())
        >>> parameters.add("w", np.zeros(2), gradient=np.ones(2))
        >>> parameters.sum_gradients().arrays
        {'w': array([1., 1.])}
        """
        request = Request("sum_gradients", "sum", gradients, missing, check_finite, norms)
        return self._model.reduce_gradients(request, async_op)

    def average_statistics(self, *, check_finite: bool = False, async_op: bool = False) -> Any:
        """Replace each statistic by its mean over the ranks."""
        return self._comm._engine.call(async_op, self._model.average_statistics, check_finite)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which a module's backward does not communicate, so that gradients add up on each rank.

        >>> with Parameters(Communicator()).no_sync():
        ...     pass  # loss.backward()
        """
        module = self._model.module
        if module is None or module.buckets.paused:
            yield
            return
        module.buckets.paused = True
        try:
            yield
        finally:
            module.buckets.paused = False

    # For a sharded optimizer. The weights are laid end to end in the order of their names, and each rank has a share.

    def weight_share(self) -> Any:
        """A copy of this rank's share of all the weights, as one flat array. Shares differ by at most one element.

        >>> import numpy as np
        >>> parameters = Parameters(Communicator())
        >>> parameters.add("w", np.array([[1.0, 2.0]]), gradient=np.ones((1, 2)))
        >>> share = parameters.weight_share()
        >>> parameters.all_gather_weights(share - 0.5 * parameters.reduce_scatter_gradients())
        >>> parameters.weight_share()
        array([0.5, 1.5])
        """
        return self._comm._engine.call(False, self._model.weight_share)

    def reduce_scatter_gradients(
        self,
        gradients: Mapping[str, Any] | None = None,
        *,
        op: str = "mean",
        missing: Literal["error", "zero"] = "error",
        async_op: bool = False,
    ) -> Any:
        """The reduced gradient of `weight_share()`, as a new flat array. The gradients themselves are only read.

        >>> import numpy as np
        >>> parameters = Parameters(Communicator())
        >>> parameters.add("w", np.zeros((1, 2)))
        >>> parameters.reduce_scatter_gradients({"w": np.ones((1, 2))})
        array([1., 1.])
        """
        return self._comm._engine.call(async_op, self._model.reduce_scatter, gradients, op, missing)

    def all_gather_weights(self, share: Any, *, async_op: bool = False) -> Any:
        """Write every rank's flat `share` into the weights.

        >>> import numpy as np
        >>> parameters, weight = Parameters(Communicator()), np.zeros((1, 2))
        >>> parameters.add("w", weight)
        >>> parameters.all_gather_weights(np.ones(2))
        >>> weight
        array([[1., 1.]])
        """
        return self._comm._engine.call(async_op, self._model.all_gather_weights, share)

    def _change(self) -> Registry:
        if self._model.module is not None:
            raise LayoutError("these parameters follow a module; change the module, or register others in new ones")
        self._comm._engine.queue.drain()
        return self._model.registry
