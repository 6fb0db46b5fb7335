"""A `torch.nn.Module` in data-parallel training. Whoever has one has imported torch, so this only looks it up.

Gradients travel in buckets, last layers first, each as soon as backward has filled it. All ranks start the same buckets
in the same order, whichever weights they used, and on a communicator of their own, so they never meet the collectives
that backward itself makes. When backward returns, the gradients are the averages, and nothing is in flight.
"""

import sys
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

import numpy as np

from layoutmath.distributed.background import Handle
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import buckets
from layoutmath.mpi.communicator import Communicator

_bound: "WeakKeyDictionary[Any, GradientBuckets]" = WeakKeyDictionary()  # by module


class GradientBuckets:
    """The hooks on some weights, and the state of one *round*: the averaging of all their gradients, once."""

    def __init__(self, comm: Communicator, weights: dict[str, Any]) -> None:
        self.comm, self.weights = comm, weights
        self.paused = False
        self.missing: list[str] = []  # the weights that had no gradient on this rank in the last round
        self.averaged: list[tuple[Any, int]] | None = None  # each gradient and its version, as that round left them
        names = list(reversed(weights))
        filled = buckets.fill(comm._engine.bucket_mb["all_reduce"], [weights[name].nbytes for name in names])
        self._buckets = [names[bucket.start : bucket.stop] for bucket in filled]
        self._arrived: set[str] = set()
        self._started: list[Handle] = []
        self._stand_ins: dict[str, Any] = {}  # zeros, for the missing gradients of the buckets that have started
        # The collector cannot see through torch's hooks, so a strong one would keep the weights for good.
        hook = partial(_call_if_alive, WeakMethod(self._on_gradient))
        self._hooks = [w.register_post_accumulate_grad_hook(partial(hook, name)) for name, w in weights.items()]

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def settle(self) -> None:
        """Leave the gradients averaged, also where no backward has done so, or they were changed since."""
        if self.averaged is None:
            self._finish_round()
        pairs = zip(self.averaged or (), self._versions(), strict=True)
        if self.comm.all_reduce(any(old[0] is not new[0] or old[1] != new[1] for old, new in pairs), op="max"):
            self._finish_round()
        self.averaged = None

    def _on_gradient(self, name: str, weight: Any) -> None:
        if self.paused:
            return
        if name in self._arrived:
            raise LayoutError(
                f"the gradient of {name!r} has arrived twice before a backward ended. After a backward that failed,"
                " call average_gradients(missing='zero') before the next; with reentrant checkpointing of a shared"
                " weight, run backward under no_sync()"
            )
        if not self._arrived:
            self.averaged = None
            self._await_end_of_backward()
        self._arrived.add(name)
        while len(self._started) < len(self._buckets) and self._arrived.issuperset(self._buckets[len(self._started)]):
            self._start_next()

    def _await_end_of_backward(self) -> None:
        sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(self._on_end_of_backward)

    def _on_end_of_backward(self) -> None:
        """Reentrant checkpointing runs a backward inside a node of another. The round ends with the outermost."""
        outer = sys.modules["torch"]._C._current_autograd_node()
        if outer is None:
            self._finish_round()
            return

        def resume(*_: Any) -> None:
            hook.remove()
            self._await_end_of_backward()

        hook = outer.register_hook(resume)

    def _start_next(self) -> None:
        gradients = {}
        for name in self._buckets[len(self._started)]:
            gradient = self.weights[name].grad
            if gradient is None:
                gradient = self._stand_ins[name] = sys.modules["torch"].zeros_like(self.weights[name])
            gradients[name] = gradient
        self._started.append(self.comm.all_reduce(gradients, op="mean", out=gradients, async_op=True))

    def _finish_round(self) -> None:
        """A weight that no rank has used keeps a gradient of None, as it would in one process."""
        while len(self._started) < len(self._buckets):
            self._start_next()
        started, stand_ins = self._started, self._stand_ins
        self._arrived, self._started, self._stand_ins = set(), [], {}
        used = self.comm.all_reduce(np.array([name not in stand_ins for name in self.weights], bool), op="max")
        for handle in started:
            handle.wait()
        for (name, weight), anywhere in zip(self.weights.items(), used, strict=True):
            if anywhere and name in stand_ins:
                weight.grad = stand_ins[name]
        self.missing, self.averaged = sorted(stand_ins), self._versions()

    def _versions(self) -> list[tuple[Any, int]]:
        return [(w.grad, 0 if w.grad is None else w.grad._version) for w in self.weights.values()]


def _call_if_alive(method: "WeakMethod[Any]", *arguments: Any) -> None:
    if (bound := method()) is not None:
        bound(*arguments)


class ModuleBinding:
    """Follows a module's tensors, which may be replaced, frozen or thawed between steps. All ranks make it together."""

    def __init__(self, comm: Communicator, module: Any) -> None:
        with comm._engine.checking("Parameters"):
            if not isinstance(module, getattr(sys.modules.get("torch.nn"), "Module", ())):
                raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        own = comm.split(0)
        assert own is not None
        self._module: Any = module
        self._agreed: dict[str, Any] = {}  # a copy of each statistic as all ranks last had it
        self._broadcast: list[Any] = []  # the parameters, as the last broadcast found them
        self.buckets = GradientBuckets(own, {})

    def tensors(self) -> dict[str, tuple[Any, str]]:
        """Each tensor with its kind. A buffer that the module does not save is its own affair."""
        parameters = self._module.named_parameters()
        found = {name: (tensor, "weight" if tensor.requires_grad else "constant") for name, tensor in parameters}
        buffers = dict(self._module.named_buffers())
        saved = self._module.state_dict(keep_vars=True) if buffers else {}
        for name in filter(saved.__contains__, buffers):
            is_averaged = buffers[name].is_floating_point() and buffers[name].element_size() > 1  # not a float8
            found[name] = buffers[name], "statistic" if is_averaged else "constant"
        return found

    def follow(self, weights: dict[str, Any]) -> None:
        """Put the hooks on these weights, unless they are there."""
        old = self.buckets
        if list(map(id, weights.values())) == list(map(id, old.weights.values())):
            return
        self.detach()
        if self._module in _bound:  # two rounds at once would write over each other
            _bound[self._module].detach()
        self.buckets = _bound[self._module] = GradientBuckets(old.comm, weights)
        self.buckets.paused = old.paused

    def detach(self) -> None:
        self.buckets.detach()

    def average_statistics(self, statistics: dict[str, Any]) -> None:
        """Only those that have changed on some rank. The mean of a mask's equal values could round, or overflow."""
        comm, equal = self.buckets.comm, sys.modules["torch"].equal
        unchanged = {name: name in self._agreed and equal(x, self._agreed[name]) for name, x in statistics.items()}
        changed = {name: statistics[name] for name, same in comm.all_reduce(unchanged, op="min").items() if not same}
        comm.all_reduce(changed, op="mean", out=changed)
        self._note_agreed(changed)

    def note_broadcast(self, statistics: dict[str, Any]) -> None:
        self._broadcast = list(self._module.parameters())
        self._note_agreed(statistics)

    def has_new_parameters(self) -> bool:
        """Whether any rank has one that was made since the last broadcast, and so may have values of its own."""
        is_new = list(map(id, self._module.parameters())) != list(map(id, self._broadcast))
        return bool(self.buckets.comm.all_reduce(is_new, op="max"))

    def _note_agreed(self, statistics: dict[str, Any]) -> None:
        self._agreed |= {name: statistic.detach().clone() for name, statistic in statistics.items()}
