"""What each collective of `Parameters` does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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


class Request(NamedTuple):
    """The arguments of a call that reduces the gradients in place."""

    name: str
    op: str
    given: Any
    missing: str
    check_finite: bool
    norms: Any


class ReplicatedModel:
    """The arrays that the ranks of `comm` hold replicas of, and the module that they follow, if there is one."""

    def __init__(self, comm: Communicator, module: Any = None) -> None:
        self._comm = comm
        self.registry = Registry(comm.size)
        self.module = None if module is None else ModuleBinding(comm, module)

    def _current(self) -> Registry:
        if self.module is not None:
            self.registry.mirror(self.module.tensors())
            self.module.follow(self.registry.weights_in_order())
        return self.registry

    def broadcast(self, engine: Engine, root: int) -> None:
        with engine.checking("broadcast"):
            registry = self._current()
            exchange = registry.broadcast(engine, read_rank(root, "root", engine.size))
            arrays = list(registry.values().values())
        exchange.run(arrays if exchange.inputs else [], arrays if exchange.outputs else [])
        if self.module is not None:
            self.module.note_broadcast(registry.values("statistic"))

    def average_statistics(self, engine: Engine, check_finite: bool) -> None:
        with engine.checking("average_statistics"):
            call = Call("average_statistics", (("check_finite", bool(check_finite)),))
            statistics = self._current().values("statistic")
            exchange = self.registry.all_reduce(engine, call, "mean", "statistic")
            _require_finite(statistics if check_finite else {}, "statistics")
        if self.module is None:
            arrays = list(statistics.values())
            exchange.run(arrays, arrays)
        else:
            engine.check(call)
            self.module.average_statistics(statistics)
        _require_no_overflow(statistics if check_finite else {}, "statistics", call.name)

    def reduce_gradients(self, request: Request, async_op: bool) -> Any:
        model = request.norms
        if not isinstance(model, Communicator) or model is self._comm:
            request = request._replace(given=snapshot(request.given)) if async_op else request
            return self._comm._engine.call(async_op, self._reduce_among_replicas, request)
        try:  # the model's other groups are on their way to `norms`, and must hear of a failure in this one
            with self._comm._engine.checking(request.name):
                if async_op:
                    raise LayoutError("norms over another communicator cannot run in the background; drop async_op")
            gradients, local, share = self._reduce(self._comm._engine, request, model.size)
        except (LayoutError, TypeError) as error:
            model._engine.refuse("norms", error)
        return Gradients(gradients, *gather_norms(model, local, share))

    def _reduce_among_replicas(self, engine: Engine, request: Request) -> Gradients:
        gradients, local, share = self._reduce(engine, request, None)
        return Gradients(gradients, *gather_norms(self._comm, local, share)) if request.norms else Gradients(gradients)

    def _reduce(self, engine: Engine, request: Request, model_ranks: int | None) -> tuple[Any, float | None, float]:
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
        if self.module is not None and request.op == "mean" and request.given is None:
            gradients, before = self._settle_module(engine, self.module, call, request), None
        else:
            gradients, before = self._all_reduce(engine, call, request)
        if self.module is not None and self.module.has_new_parameters():
            self.broadcast(engine, 0)
        if not request.norms:
            return gradients, 0.0, 0.0
        # A rank that lacked a tied weight's gradient has made two, and learns of the tie from the others.
        repeated = self._comm.all_reduce(np.array(repeats(gradients), bool), op="max").tolist()
        copies = [engine.size if model_ranks is None else registry.entries[name].copies for name in gradients]
        shares = [square / count for square, count in zip(squared_norms(gradients), copies, strict=True)]
        return gradients, None if before is None else total(before, repeated), total(shares, repeated)

    def _all_reduce(self, engine: Engine, call: Call, request: Request) -> tuple[dict[str, Any], list[float]]:
        registry = self.registry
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

    def _settle_module(self, engine: Engine, module: ModuleBinding, call: Call, request: Request) -> dict[str, Any]:
        """Settling comes first, since other ranks may be waiting in their backward for one that has made none."""
        module.buckets.settle()
        module.average_statistics(self.registry.values("statistic"))
        weights = self.registry.values("weight")
        gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        with engine.checking(call.name):
            if request.missing == "error" and module.buckets.missing:
                raise missing_gradient(module.buckets.missing[0])
            if request.check_finite and (name := first_not_finite(gradients, "gradients")):
                raise LayoutError(f"the average of {name} holds an infinity or a NaN")
        engine.check(call)
        return gradients

    def _local_gradients(self, given: Any, missing: str) -> dict[str, Any]:
        if self.module is not None and self.module.buckets.averaged is not None:
            self.module.buckets.averaged = None
            raise LayoutError("backward has averaged the module's gradients already; run it under no_sync()")
        return self.registry.gradients(given, missing)

    def weight_share(self, engine: Engine) -> Any:
        with engine.checking("weight_share"):
            weights = list(self._current().values("weight").values())
            exchange = self.registry.flat(engine, flat.take_share)
        return deliver(exchange.run(weights, [device_of(weights[0])])[0], device_of(weights[0]))

    def reduce_scatter(self, engine: Engine, given: Any, op: str, missing: str) -> Any:
        with engine.checking("reduce_scatter_gradients"):
            specs = self._current().specs("weight", "gradients")
            counts = flat.balanced_counts(reductions.flat_spec(specs).shape[0], engine.size)
            gradients = self._local_gradients(given, read_missing(missing))
            for spec, operand in zip(specs, as_operands(None, list(gradients.values()), "a gradient"), strict=True):
                if operand.shape != spec.shape:
                    raise LayoutError(f"{spec.name} has shape {operand.shape}, but its weight has {spec.shape}")
        return self._comm.reduce_scatter(gradients, op=op, axis=None, counts=counts)

    def all_gather_weights(self, engine: Engine, share: Any) -> None:
        with engine.checking("all_gather_weights"):
            weights = list(self._current().values("weight").values())
            exchange = self.registry.flat(engine, flat.gather_shares)
        exchange.run([share], weights)


def _require_finite(arrays: Mapping[str, Any], label: str) -> None:
    """Before the reduction, while it can still be told whose fault it is."""
    if name := first_not_finite(arrays, label):
        raise LayoutError(f"{name} holds an infinity or a NaN; nothing has been averaged")


def _require_no_overflow(arrays: Mapping[str, Any], label: str, call: str) -> None:
    if name := first_not_finite(arrays, label):
        raise LayoutError(f"{call}: {name} was finite on every rank, but its sum has overflowed")
