"""A second group of the same ranks, on which a thread can make calls while the job goes on with its own."""

import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from layoutmath.distributed.group import TORCH_TAG, Group, SoloGroup, TorchGroup, as_group

# Ranks wait for the slowest to finish its files. One that dies closes its sockets, which ends the wait at once.
_PATIENCE = timedelta(days=1)

_made: "WeakKeyDictionary[Any, tuple[Group, object]]" = WeakKeyDictionary()  # with what keeps each alive


class GlooGroup(TorchGroup):
    """It carries host memory, whatever the job's backend. torch does not know of it, so it outlives
    `destroy_process_group`, and the ranks outside it need not help to make it.
    """

    def __init__(self, parent: TorchGroup) -> None:
        Group.__init__(self, parent.rank, range(parent.size))
        self._torch = torch = parent._torch
        self._own_device = torch.device("cpu")
        prefix = f"layoutmath/{parent.share(secrets.token_hex(8))[0]}"
        store = torch.distributed.PrefixStore(prefix, parent.handle.get_group_store())
        self._gloo = torch.distributed.ProcessGroupGloo(store, self.rank, self.size, _PATIENCE)

    def start(self, messages: Sequence[tuple[Any, int, bool]]) -> list[Any]:
        gloo = self._gloo
        return [(gloo.recv if receiving else gloo.send)([data], peer, TORCH_TAG) for data, peer, receiving in messages]


def private_group(comm: Any) -> Group:
    """For a `comm=` argument. All its ranks make the first call together, and later ones do not communicate."""
    group = as_group(comm)
    if group.size == 1:
        return SoloGroup()
    if comm not in _made:
        own = GlooGroup(group) if isinstance(group, TorchGroup) else comm.split(0)
        as_group(own).submit(bool).wait()  # which is refused if MPI was started without threads
        _made[comm] = as_group(own), own
    return _made[comm][0]
