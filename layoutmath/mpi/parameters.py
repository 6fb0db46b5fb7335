"""A model's arrays, registered once, so that each step of data-parallel training is one call."""

from collections.abc import Iterator, Mapping
from functools import cache
from math import sqrt
from typing import Any, Literal, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from layoutmath.core.arrays import as_array, as_output, like
from layoutmath.core.checks import as_int
from layoutmath.core.kernels.reduce import is_finite, squared_norm
from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import movement, reductions
from layoutmath.mpi.communicator import Communicator
from layoutmath.mpi.engine.arguments import as_arrays, check_reduction, extents, read_rank
from layoutmath.mpi.engine.exchange import Engine, Exchange

KINDS = ("weight", "statistic", "constant")


class Gradients(NamedTuple):
    """What `Parameters.average_gradients` returns. The norms are None unless they were asked for.

    `local_norms` has each rank's L2 norm before averaging, and `global_norm` is that of the averages.

    >>> import numpy as np
    >>> from layoutmath.mpi import Communicator, Parameters
    >>> parameters = Parameters(Communicator())
    >>> parameters.add("w", np.zeros(2))
    >>> parameters.average_gradients({"w": np.array([3.0, 4.0])}, norms=True)
    Gradients(arrays={'w': array([3., 4.])}, local_norms=(5.0,), global_norm=5.0)
    """

    arrays: dict[str, Any]
    local_norms: tuple[float, ...] | None = None
    global_norm: float | None = None


class _Entry(NamedTuple):
    value: Any  # viewed anew in each call, since a tensor's storage can be replaced
    kind: str
    gradient: Any
    copies: int


class _Prepared(NamedTuple):
    """An exchange in place, and the registered arrays that it runs on."""

    exchange: Exchange
    entries: dict[str, _Entry]
    arrays: list[Any]
    gradients: dict[str, Any]


@final
class Parameters:
    """Named arrays that the ranks of `comm` hold copies of. Every call works in place, on the arrays as registered.

    `add`, `remove` and `clear` do not communicate, and their order does not matter. The other calls are collectives,
    and check that all ranks have registered the same.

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

    def __init__(self, comm: Communicator) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a layoutmath Communicator, not {type(comm).__name__}")
        self._comm = comm
        self._entries: dict[str, _Entry] = {}
        self._prepared: dict[Call, _Prepared] = {}
        self._plain: _Prepared | None = None  # for `average_gradients()`, once it is known to need no checks

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))

    def __contains__(self, name: object) -> bool:
        return name in self._entries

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

        `gradient` is the array that will hold a weight's gradient, if that is always the same one. `copies` is the
        number of ranks that hold this same array in the communicator given as `norms=`; by default, the size of `comm`.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if name in self._entries:
            raise LayoutError(f"{name!r:.80} is registered already; remove it first")
        if kind not in KINDS:
            raise LayoutError(f"kind is {kind!r:.80}, but must be one of {', '.join(map(repr, KINDS))}")
        plain = averaged = as_output(array, repr(name))
        if gradient is not None:
            if kind != "weight":
                raise LayoutError(f"{name!r} is a {kind}, which has no gradient")
            averaged = as_output(gradient, f"the gradient of {name!r}")
            if averaged.shape != plain.shape:
                raise LayoutError(f"{name!r} has shape {plain.shape}, but its gradient has shape {averaged.shape}")
        if kind != "constant":
            try:
                check_reduction(averaged.dtype, "mean", "op", repr(name))
            except LayoutError:
                raise LayoutError(
                    f"{name!r} has dtype {averaged.dtype}, which cannot be averaged; add it with kind='constant'"
                ) from None
        copies = self._comm.size if copies is None else as_int(copies, "copies", 1)
        if copies < self._comm.size:
            raise LayoutError(f"copies is {copies}, but the {self._comm.size} ranks of comm alone hold a copy each")
        self._change()[name] = _Entry(array, kind, gradient, copies)

    def remove(self, name: str) -> None:
        """Forget one array."""
        if name not in self._entries:
            raise LayoutError(f"{name!r:.80} is not registered")
        del self._change()[name]

    def clear(self) -> None:
        """Forget all arrays."""
        self._change().clear()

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
        plain = self._plain
        if plain and gradients is None and missing == "error" and check_finite is norms is async_op is False:
            plain.exchange.run(plain.arrays, plain.arrays)
            return Gradients(plain.gradients.copy())
        if not isinstance(norms, Communicator) or norms is self._comm:
            return self._comm._run(async_op, self._average_gradients, gradients, missing, check_finite, norms)
        try:  # the model's other groups are on their way to `norms`, and must hear of a failure in this one
            with self._comm._engine.checking("average_gradients"):
                if async_op:
                    raise LayoutError("norms over another communicator cannot run in the background; drop async_op")
            averaged, squares = self._average(self._comm._engine, gradients, missing, check_finite, norms)
        except (LayoutError, TypeError) as error:
            with norms._engine.checking("norms"):
                raise error
        return _with_norms(averaged, squares, norms)

    def average_statistics(self, *, check_finite: bool = False, async_op: bool = False) -> Any:
        """Replace each statistic by its mean over the ranks."""
        return self._comm._run(async_op, self._average_statistics, check_finite)

    def _change(self) -> dict[str, _Entry]:
        self._comm._engine.queue.drain()
        self._prepared, self._plain = {}, None
        return self._entries

    def _broadcast(self, engine: Engine, root: int) -> None:
        with engine.checking("broadcast"):
            root = read_rank(root, "root", engine.size)
            call = Call("broadcast", (("root", root),))
            if call not in self._prepared:
                entries = dict(sorted(self._entries.items()))
                structure, values = (dict, tuple(entries)), [entry.value for entry in entries.values()]
                arrays = as_arrays(structure, values, "parameters")
                specs = reductions.specs_of(structure, arrays, "parameters")
                rule = engine.bucket_mb["broadcast"]
                described = Call(
                    "broadcast",
                    (*call.fields, *reductions.array_fields(structure, specs, "parameters"), ("buckets", rule)),
                )
                sides = (specs, []) if engine.rank == root else ([], specs)
                exchange = movement.build_broadcast(engine, described, *sides, root, rule)
                self._prepared[call] = _Prepared(exchange, entries, values, {})
        exchange, _, arrays, _ = self._prepared[call]
        exchange.run(arrays if engine.rank == root else [], [] if engine.rank == root else arrays)

    def _prepare_average(self, engine: Engine, call: Call, kind: str, label: str) -> _Prepared:
        entries = {name: entry for name, entry in sorted(self._entries.items()) if entry.kind == kind}
        gradients = {name: entry.gradient for name, entry in entries.items()}
        values = [entry.value if entry.gradient is None else entry.gradient for entry in entries.values()]
        structure, rule = (dict, tuple(entries)), engine.bucket_mb["all_reduce"]
        copies = {str(name): entry.copies for name, entry in entries.items() if entry.copies != engine.size}
        described, models = Call(call.name, (*call.fields, ("copies", copies))), as_arrays(structure, values, label)
        exchange = reductions.build(engine, described, structure, models, "mean", rule, labels=(label, label))
        complete = kind != "weight" or all(gradient is not None for gradient in gradients.values())
        prepared = self._prepared[call] = _Prepared(exchange, entries, values if complete else [], gradients)
        return prepared

    def _average_statistics(self, engine: Engine, check_finite: bool) -> None:
        with engine.checking("average_statistics"):
            call = Call("average_statistics", (("check_finite", bool(check_finite)),))
            prepared = self._prepared.get(call) or self._prepare_average(engine, call, "statistic", "statistics")
        _run_checked(prepared.exchange, prepared.arrays, check_finite)

    def _average_gradients(self, engine: Engine, given: Any, missing: str, check_finite: bool, norms: Any) -> Gradients:
        averaged, squares = self._average(engine, given, missing, check_finite, norms)
        return _with_norms(averaged, squares, self._comm) if norms else Gradients(averaged)

    def _average(
        self, engine: Engine, given: Any, missing: str, check_finite: bool, norms: Any
    ) -> tuple[dict[str, Any], tuple[float, float]]:
        """The averages; and for `norms`, this rank's squared norm before, and its share of the global one after."""
        with engine.checking("average_gradients"):
            if missing not in ("error", "zero"):
                raise LayoutError(f"missing is {missing!r:.80}, but must be 'error' or 'zero'")
            if not isinstance(norms, (bool, Communicator)):
                raise TypeError(f"norms must be True, False or a Communicator, not {type(norms).__name__}")
            model_ranks = 0 if isinstance(norms, bool) or norms is self._comm else norms.size
            over = f"a communicator of {model_ranks}" if model_ranks else bool(norms)
            call = _gradients_call(bool(check_finite), over)
            prepared = self._prepared.get(call) or self._prepare_average(engine, call, "weight", "gradients")
            if given is None and prepared.arrays:
                gradients, arrays = prepared.gradients.copy(), prepared.arrays
                if not (check_finite or norms):
                    self._plain = prepared
            else:
                gradients = _complete(prepared, prepared.gradients if given is None else given, missing)
                arrays = list(gradients.values())
            for name, entry in prepared.entries.items() if model_ranks else ():
                if entry.copies > model_ranks:
                    raise LayoutError(f"{name!r} has {entry.copies} copies, but norms has only {model_ranks} ranks")
            local = sum(_squares(prepared.exchange, arrays)) if norms else 0.0
        _run_checked(prepared.exchange, arrays, check_finite)
        if not norms:
            return gradients, (0.0, 0.0)
        squares = zip(_squares(prepared.exchange, arrays), prepared.entries.values(), strict=True)
        share = sum(square / (entry.copies if model_ranks else engine.size) for square, entry in squares)
        return gradients, (local, share)


@cache
def _gradients_call(check_finite: bool, norms: bool | str) -> Call:
    return Call("average_gradients", (("check_finite", check_finite), ("norms", norms)))


def _with_norms(gradients: dict[str, Any], squares: tuple[float, float], comm: Communicator) -> Gradients:
    table = comm.all_gather(np.array([squares], np.float64), axis=0)
    return Gradients(gradients, tuple(map(sqrt, table[:, 0])), sqrt(table[:, 1].sum()))


def _complete(prepared: _Prepared, given: Any, missing: str) -> dict[str, Any]:
    """Every weight's gradient, in order."""
    if not isinstance(given, Mapping):
        raise TypeError(f"gradients must be a dict from names to arrays, not {type(given).__name__}")
    gradients = prepared.gradients | dict(given)
    if len(gradients) > len(prepared.entries):
        unknown = next(name for name in given if name not in prepared.entries)
        raise LayoutError(f"gradients has the key {unknown!r:.80}, which is not a registered weight")
    if len(given) < len(gradients):  # a registered array would hold an earlier step's gradient
        gradients = {name: given.get(name) for name in gradients}
    for index, name in enumerate(gradients):
        if gradients[name] is None:
            if missing == "error":
                raise LayoutError(f"the gradient of {name!r} is missing; missing='zero' counts it as zero")
            spec: Any = prepared.exchange.inputs[index]
            gradients[name] = like(np.zeros(spec.shape, spec.dtype), prepared.entries[name].value)
    return gradients


def _named(exchange: Exchange, values: list[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    specs: Any = exchange.inputs
    return ((spec.name, as_array(value, spec.name)) for spec, value in zip(specs, values, strict=True))


def _squares(exchange: Exchange, values: list[Any]) -> list[float]:
    """Each array's squared norm. Tied weights share one gradient, which counts the first time."""
    seen, squares = set(), []
    for _, array in _named(exchange, values):
        place = extents([array])[0], array.strides
        squares.append(0.0 if place in seen else squared_norm(array))
        seen.add(place)
    return squares


def _run_checked(exchange: Exchange, values: list[Any], check_finite: bool) -> None:
    if check_finite:  # first, while it can still be told whose fault it is
        with exchange.engine.checking(exchange.call.name):
            for name, array in _named(exchange, values):
                if not is_finite(array):
                    raise LayoutError(f"{name} holds an infinity or a NaN; nothing has been averaged")
    exchange.run(values, values)
    for name, array in _named(exchange, values) if check_finite else ():
        if not is_finite(array):
            raise LayoutError(f"{exchange.call.name}: {name} was finite on every rank, but its sum has overflowed")
