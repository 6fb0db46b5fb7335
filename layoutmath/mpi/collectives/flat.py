"""Arrays laid end to end, of which each rank has a share, as under a sharded optimizer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from layoutmath.distributed.calls import Call
from layoutmath.mpi.collectives import algorithms, reductions
from layoutmath.mpi.engine.exchange import Engine, Exchange
from layoutmath.mpi.engine.steps import Region, Spec, Vector, direct, whole


def balanced_counts(length: int, ranks: int) -> list[int]:
    return [length // ranks + (rank < length % ranks) for rank in range(ranks)]


def take_share(engine: Engine, specs: Sequence[Spec]) -> Exchange:
    """From the arrays to this rank's share of them."""
    share, regions = _shares(engine, specs, first_buffer=0)
    rank = engine.rank
    step = direct(rank, {rank: regions[rank]}, {rank: [whole(len(specs), share)]})
    return Exchange(engine, _call("weight_share", specs), specs, [share], [step])


def gather_shares(engine: Engine, specs: Sequence[Spec]) -> Exchange:
    """From all ranks' shares to the arrays."""
    share, regions = _shares(engine, specs, first_buffer=1)
    steps = algorithms.all_gather(engine.routes, engine.rank, [whole(0, share)], regions)
    return Exchange(engine, _call("all_gather_weights", specs), [share], specs, steps)


def _shares(engine: Engine, specs: Sequence[Spec], first_buffer: int) -> tuple[Spec, list[list[Region]]]:
    """This rank's share, and where each rank's lies in the arrays."""
    joined = reductions.flat_spec(specs)
    counts = balanced_counts(joined.shape[0], engine.size)
    elements = Vector(whole(buffer, spec) for buffer, spec in enumerate(specs, first_buffer))
    regions = [elements.cut(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
    return Spec("share", (counts[engine.rank],), joined.dtype), regions


def _call(name: str, specs: Sequence[Spec]) -> Call:
    names = str([spec.name for spec in specs])
    return Call(name, (("the list of weights", names), *((spec.name, f"{spec.dtype} {spec.shape}") for spec in specs)))
