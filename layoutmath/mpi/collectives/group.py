"""An engine's ranks as a `Group`, for the work that is the same on any carrier of messages."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from layoutmath.distributed.background import Handle
from layoutmath.distributed.calls import Call, Refusal
from layoutmath.distributed.group import Group, Messages
from layoutmath.mpi.collectives import algorithms, movement, rank_lists
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.steps import Region, Spec

_WORD = np.dtype(np.int32)


class MpiGroup(Group):
    """Its consistency check is the engine's own, so it also meets the checks of calls that move data."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.rank, range(engine.size), engine.queue)
        self.engine = engine

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        array = np.frombuffer(data, np.uint8)
        exchange, inputs, outputs, _ = movement.gather(self.engine, array, None, "all_gather", None, None, False)
        return [result.tobytes() for result in exchange.run(inputs, outputs)]

    def exchange(self, outgoing: Messages, incoming: Messages) -> None:
        sent, received = ([list(side.get(peer, ())) for peer in self.ranks] for side in (outgoing, incoming))
        exchange, inputs, outputs, _ = rank_lists.all_to_all(self.engine, sent, received)
        exchange.run(inputs, outputs)

    def check(self, call: Call) -> None:
        self.engine.check(call)

    def check_and_gather(self, call: Call, word: int) -> list[int]:
        engine, key = self.engine, (call, "words")
        engine.begin(call.name)
        exchange = engine.cache.get(key) or engine.remember(key, _gather_words(engine, call))
        words: list[int] = exchange.run([np.array([word], _WORD)], [None])[0].tolist()
        return words

    def checking(self, name: str) -> Any:
        return self.engine.checking(name)

    def refuse(self, name: str, error: Exception) -> NoReturn:
        self.engine.refuse(name, error)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Handle:
        return self.engine.submit(function, *arguments)


def _gather_words(engine: Engine, call: Call) -> Exchange:
    blocks = [[Region(1, rank, 1, _WORD.itemsize)] for rank in range(engine.size)]
    steps = algorithms.all_gather(engine.routes, engine.rank, [Region(0, 0, 1, _WORD.itemsize)], blocks)
    return Exchange(engine, call, [Spec("word", (1,), _WORD)], [Spec("words", (engine.size,), _WORD)], steps)


def explain(engine: Engine, own: Call | Refusal) -> Exception:
    return MpiGroup(engine).explain(own)
