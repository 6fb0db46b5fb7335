"""Random strategy items that MindSpore's own transform accepts."""

from math import lcm, prod

import layoutmath as lm
from layoutmath.checkpoint import Strategy
from tests.strategies import divisors


def random_item(rng, ranks, ndim):
    """An item on this many ranks, flat or nested, with full optimizer sharding or none; and the ways of each dim."""
    dev_matrix = []
    for _ in range(rng.randrange(3)):
        dev_matrix.append(rng.choice(divisors(ranks // prod(dev_matrix))))
    dev_matrix.append(ranks // prod(dev_matrix))
    dims = [[] for _ in range(ndim)]
    for axis in rng.sample(range(len(dev_matrix)), len(dev_matrix)):
        if dims and rng.randrange(4):
            rng.choice(dims).append(axis)
    nested = any(len(axes) > 1 for axes in dims)
    tensor_map = [axes or [-1] if nested else (axes or [-1])[0] for axes in dims]
    ways = list(lm.tensor_strategy(dev_matrix, tensor_map))
    step = size = 0
    if ndim and prod(ways) < ranks and rng.randrange(2):
        group = lm.Layout.from_tensor_map(dev_matrix, tensor_map).copies(ways, 0)
        step, size = (group[-1] - group[0]) // (len(group) - 1), len(group)
        ways[0] *= size
    return [dev_matrix, tensor_map, [], 0, step, size], ways


def random_item_pair(rng, counts=None, ndim=None):
    """A shape, and two items that can split it, one of whose rank counts divides the other."""
    if counts is None:
        most = rng.choice((4, 6, 8, 12))
        counts = rng.sample([most, rng.choice([most, *divisors(most)])], 2)
    ndim = rng.choice((2, 1, 3, 2, 0)) if ndim is None else ndim
    (src, first), (dst, second) = (random_item(rng, count, ndim) for count in counts)
    return tuple(lcm(a, b) * rng.choice((1, 2, 3)) for a, b in zip(first, second, strict=True)), src, dst


def write_strategy(path, items):
    """A protobuf strategy file, from items as lists."""
    Strategy(items).write(path, overwrite=True)
    return str(path)
