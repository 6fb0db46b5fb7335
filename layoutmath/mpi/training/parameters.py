"""A model's arrays, registered once, so that each step of data-parallel training is one call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, final

import numpy as np

from layoutmath.core.arrays import deliver, device_of
from layoutmath.distributed.background import snapshot
from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import flat, reductions
from layoutmath.mpi.communicator import Communicator
from layoutmath.mpi.engine.arguments import as_operands, read_rank
from layoutmath.mpi.engine.exchange import Engine
from layoutmath.mpi.training.modules import ModuleBinding
from layoutmath.mpi.training.norms import first_not_finite, gather_norms, repeats, squared_norms, total
from layoutmath.mpi.training.registry import Registry, missing_gradient, read_missing


class Gradients(NamedTuple):
    """What `Parameters.average_gradients` returns. The norms are None unless they were asked for.

    `local_norms` has each rank's L2 norm before averaging, and `global_norm` is that of the averages. A module's
    gradients are averaged during backward, so it has no `local_norms`.

    >>> import numpy as np
    >>> from layoutmath.mpi import Communicator, Parameters
    >>> parameters = Parameters(Communicator())
    >>> parameters.add("w", np.zeros(2))
    >>> parameters.average_gradients({"w": np.array([3.0, 4.0])}, norms=True)
    Gradients(arrays={'w': array([3., 4.])}, local_norms=(5.0,), global_norm=5.0)
    """

    arrays: dict[str, Any]
    """The averaged gradients, by name."""
    local_norms: tuple[float, ...] | None = None
    global_norm: float | None = None


class _Request(NamedTuple):
    """The arguments of a call that reduces the gradients in place."""

    name: str
    op: str
    given: Any
    missing: str
    check_finite: bool
    norms: Any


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
        self._registry = Registry(comm.size)
        self._module = None if module is None else ModuleBinding(comm, module)
        if module is not None:
            self.broadcast()

    def __len__(self) -> int:
        return len(self._registry.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._registry.entries))

    def __contains__(self, name: object) -> bool:
        return name in self._registry.entries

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
        if self._module is not None:
            self._module.detach()
        self._registry, self._module = Registry(self._comm.size), None

    def broadcast(self, *, root: int = 0, async_op: bool = False) -> Any:
        """Give every array, of every kind, the value that it has on `root`."""
        return self._comm._run(async_op, self._broadcast, root)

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
        fixed = self._registry.fixed_average
        if fixed and gradients is None and missing == "error" and check_finite is norms is async_op is False:
            exchange, arrays, by_name = fixed
            exchange.run(arrays, arrays)
            return Gradients(by_name.copy())
        return self._start(_Request("average_gradients", "mean", gradients, missing, check_finite, norms), async_op)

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
        return self._start(_Request("sum_gradients", "sum", gradients, missing, check_finite, norms), async_op)

    def average_statistics(self, *, check_finite: bool = False, async_op: bool = False) -> Any:
        """Replace each statistic by its mean over the ranks."""
        return self._comm._run(async_op, self._average_statistics, check_finite)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which a module's backward does not communicate, so that gradients add up on each rank.

        >>> with Parameters(Communicator()).no_sync():
        ...     pass  # loss.backward()
        """
        module = self._module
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
        return self._comm._run(False, self._weight_share)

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
        return self._comm._run(async_op, self._reduce_scatter, gradients, op, missing)

    def all_gather_weights(self, share: Any, *, async_op: bool = False) -> Any:
        """Write every rank's flat `share` into the weights.

        >>> import numpy as np
        >>> parameters, weight = Parameters(Communicator()), np.zeros((1, 2))
        >>> parameters.add("w", weight)
        >>> parameters.all_gather_weights(np.ones(2))
        >>> weight
        array([[1., 1.]])
        """
        return self._comm._run(async_op, self._all_gather_weights, share)

    def _change(self) -> Registry:
        if self._module is not None:
            raise LayoutError("these parameters follow a module; change the module, or register others in new ones")
        self._comm._engine.queue.drain()
        return self._registry

    def _current(self) -> Registry:
        if self._module is not None:
            self._registry.mirror(self._module.tensors())
            self._module.follow(self._registry.weights_in_order())
        return self._registry

    def _broadcast(self, engine: Engine, root: int) -> None:
        with engine.checking("broadcast"):
            registry = self._current()
            exchange = registry.broadcast(engine, read_rank(root, "root", engine.size))
            arrays = list(registry.values().values())
        exchange.run(arrays if exchange.inputs else [], arrays if exchange.outputs else [])
        if self._module is not None:
            self._module.note_agreed(registry.values("statistic"))

    def _average_statistics(self, engine: Engine, check_finite: bool) -> None:
        with engine.checking("average_statistics"):
            call = Call("average_statistics", (("check_finite", bool(check_finite)),))
            statistics = self._current().values("statistic")
            exchange = self._registry.all_reduce(engine, call, "mean", "statistic")
            _require_finite(statistics if check_finite else {}, "statistics")
        if self._module is None:
            arrays = list(statistics.values())
            exchange.run(arrays, arrays)
        else:
            engine.check(call)
            self._module.average_statistics(statistics)
        _require_no_overflow(statistics if check_finite else {}, "statistics", call.name)

    def _start(self, request: _Request, async_op: bool) -> Any:
        model = request.norms
        if not isinstance(model, Communicator) or model is self._comm:
            request = request._replace(given=snapshot(request.given)) if async_op else request
            return self._comm._run(async_op, self._reduce_among_replicas, request)
        try:  # the model's other groups are on their way to `norms`, and must hear of a failure in this one
            with self._comm._engine.checking(request.name):
                if async_op:
                    raise LayoutError("norms over another communicator cannot run in the background; drop async_op")
            gradients, local, share = self._reduce(self._comm._engine, request, model.size)
        except (LayoutError, TypeError) as error:
            model._engine.refuse("norms", error)
        return Gradients(gradients, *gather_norms(model, local, share))

    def _reduce_among_replicas(self, engine: Engine, request: _Request) -> Gradients:
        gradients, local, share = self._reduce(engine, request, None)
        return Gradients(gradients, *gather_norms(self._comm, local, share)) if request.norms else Gradients(gradients)

    def _reduce(self, engine: Engine, request: _Request, model_ranks: int | None) -> tuple[Any, float | None, float]:
        """The gradients; and for `norms`, this rank's squared norm before, and its share of the global one after."""
        with engine.checking(request.name):
            if not isinstance(request.norms, bool | Communicator):
                raise TypeError(f"norms must be True, False or a Communicator, not {type(request.norms).__name__}")
            read_missing(request.missing)
            registry = self._current()
            for name, entry in registry.entries.items():
                if model_ranks is not None and entry.kind == "weight" and entry.copies > model_ranks:
                    raise LayoutError(f"{name!r} has {entry.copies} copies, but norms has only {model_ranks} ranks")
            over = bool(request.norms) if model_ranks is None else f"a communicator of {model_ranks}"
            call = Call(request.name, (("check_finite", bool(request.check_finite)), ("norms", over)))
        if self._module is not None and request.op == "mean" and request.given is None:
            gradients, before = self._settle_module(engine, self._module, call, request), None
        else:
            gradients, before = self._all_reduce(engine, call, request)
        if not request.norms:
            return gradients, 0.0, 0.0
        # A rank that lacked a tied weight's gradient has made two, and learns of the tie from the others.
        repeated = self._comm.all_reduce(np.array(repeats(gradients), bool), op="max").tolist()
        copies = [engine.size if model_ranks is None else registry.entries[name].copies for name in gradients]
        shares = [square / count for square, count in zip(squared_norms(gradients), copies, strict=True)]
        return gradients, None if before is None else total(before, repeated), total(shares, repeated)

    def _all_reduce(self, engine: Engine, call: Call, request: _Request) -> tuple[dict[str, Any], list[float]]:
        registry = self._registry
        with engine.checking(call.name):
            exchange = registry.all_reduce(engine, call, request.op, "weight")
            gradients = self._local_gradients(request.given, request.missing)
            _require_finite(gradients if request.check_finite else {}, "gradients")
            before = squared_norms(gradients) if request.norms else []
        arrays = list(gradients.values())
        exchange.run(arrays, arrays)
        if request.given is None:
            registry.keep_gradients(gradients)
            if request.op == "mean" and not (request.check_finite or request.norms) and registry.has_fixed_gradients():
                registry.fixed_average = exchange, arrays, gradients.copy()
        _require_no_overflow(gradients if request.check_finite else {}, "gradients", call.name)
        return gradients, before

    def _settle_module(self, engine: Engine, module: ModuleBinding, call: Call, request: _Request) -> dict[str, Any]:
        """Settling comes first, since other ranks may be waiting in their backward for one that has made none."""
        module.buckets.settle()
        module.average_statistics(self._registry.values("statistic"))
        weights = self._registry.values("weight")
        gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        with engine.checking(call.name):
            if request.missing == "error" and module.buckets.missing:
                raise missing_gradient(module.buckets.missing[0])
            if request.check_finite and (name := first_not_finite(gradients, "gradients")):
                raise LayoutError(f"the average of {name} holds an infinity or a NaN")
        engine.check(call)
        return gradients

    def _local_gradients(self, given: Any, missing: str) -> dict[str, Any]:
        if self._module is not None and self._module.buckets.averaged is not None:
            self._module.buckets.averaged = None
            raise LayoutError("backward has averaged the module's gradients already; run it under no_sync()")
        return self._registry.gradients(given, missing)

    def _weight_share(self, engine: Engine) -> Any:
        with engine.checking("weight_share"):
            weights = list(self._current().values("weight").values())
            exchange = self._registry.flat(engine, flat.take_share)
        return deliver(exchange.run(weights, [device_of(weights[0])])[0], device_of(weights[0]))

    def _reduce_scatter(self, engine: Engine, given: Any, op: str, missing: str) -> Any:
        with engine.checking("reduce_scatter_gradients"):
            specs = self._current().specs("weight", "gradients")
            counts = flat.balanced_counts(reductions.flat_spec(specs).shape[0], engine.size)
            gradients = self._local_gradients(given, read_missing(missing))
            for spec, operand in zip(specs, as_operands(None, list(gradients.values()), "a gradient"), strict=True):
                if operand.shape != spec.shape:
                    raise LayoutError(f"{spec.name} has shape {operand.shape}, but its weight has {spec.shape}")
        return self._comm.reduce_scatter(gradients, op=op, axis=None, counts=counts)

    def _all_gather_weights(self, engine: Engine, share: Any) -> None:
        with engine.checking("all_gather_weights"):
            weights = list(self._current().values("weight").values())
            exchange = self._registry.flat(engine, flat.gather_shares)
        exchange.run([share], weights)


def _require_finite(arrays: Mapping[str, Any], label: str) -> None:
    """Before the reduction, while it can still be told whose fault it is."""
    if name := first_not_finite(arrays, label):
        raise LayoutError(f"{name} holds an infinity or a NaN; nothing has been averaged")


def _require_no_overflow(arrays: Mapping[str, Any], label: str, call: str) -> None:
    if name := first_not_finite(arrays, label):
        raise LayoutError(f"{call}: {name} was finite on every rank, but its sum has overflowed")
