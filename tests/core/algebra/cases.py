"""Generated reshapes, einsums and even layouts, which the tests against the peers use too."""

from math import prod
from typing import NamedTuple

from tests.strategies import Spec, chance, divisors, random_layout


class Einsum(NamedTuple):
    terms: tuple
    output: str
    shapes: tuple
    layouts: tuple

    @property
    def equation(self):
        return f"{','.join(self.terms)}->{self.output}"


def random_factors(rng, n):
    factors = []
    for _ in range(rng.choice((1, 2, 0, 1))):
        factors.append(rng.choice(divisors(n)))
        n //= factors[-1]
    return [*factors, n]


def random_new_shape(rng, shape):
    """Mostly neighbours merged and split again, as models do; sometimes any shape of that size."""
    groups = []
    for n in shape:
        groups.append(groups.pop() * n if groups and chance(rng, 2) else n)
    new_shape = [factor for n in groups for factor in (random_factors(rng, n) if chance(rng, 2) else [n])]
    if chance(rng, 6):
        new_shape.insert(rng.randint(0, len(new_shape)), 1)
    return tuple(n for n in new_shape if n != 1) if chance(rng, 6) else tuple(new_shape)


def random_plain_layout(rng, mesh, shape, *, uneven="error", partial=True):
    """Each axis cuts a dim, holds partial sums or holds replicas. Under "error", only cuts that divide are made."""
    sizes = mesh.args[0]
    dims, partial_axes = [[] for _ in shape], []
    for name in rng.sample(list(sizes), len(sizes)):
        left = [n // prod(sizes[axis] for axis in axes) for n, axes in zip(shape, dims, strict=True)]
        free = [axes for n, axes in zip(left, dims, strict=True) if uneven != "error" or n % sizes[name] == 0]
        if partial and chance(rng, 5):
            partial_axes.append(name)
        elif free and not chance(rng, 4):
            rng.choice(free).append(name)
    return Spec("Layout", mesh, tuple(map(tuple, dims)), uneven=uneven, partial=tuple(partial_axes))


def random_small_mesh(rng):
    sizes = rng.choice(((2,), (3,), (2, 2), (2, 2), (2, 3), (4, 2), (2, 1), (2, 2, 2)))
    return Spec("Mesh", dict(zip("abc", sizes, strict=False)))


EQUATIONS = ("ij,jk->ik", "bij,bjk->bik", "ij,ij->ij", "ij,j->ij", "ij->i", "ij->ji", "ij->", "i,j->ij", "ii,i->i")
EQUATIONS += ("ij,jk,k->i", "ij,ij->j", "ij,kj->ik")


def random_einsum(rng, *, plain=False):
    """With `plain`, the layouts have only plain cuts and partial sums. Otherwise they are of any kind, on one mesh."""
    terms, output = rng.choice(EQUATIONS).split("->")
    terms, mesh = tuple(terms.split(",")), random_small_mesh(rng)
    lengths = {label: rng.choice((4, 2, 6, 4, 3, 5) if plain else (4, 2, 6, 4, 3, 5, 1, 0)) for label in "bijk"}
    shapes = [tuple(lengths[label] for label in term) for term in terms]
    if len(terms) > 1 and chance(rng, 5):
        shapes[-1] = (1, *shapes[-1][1:])
    uneven = rng.choice(("error", "error", "ceil"))
    layouts = []
    for shape in shapes:
        layout = None if plain or chance(rng, 3) else random_layout(rng, shape, extras=True, mesh=mesh)
        is_on_mesh = layout is not None and layout.name == "Layout"
        layouts.append(layout if is_on_mesh else random_plain_layout(rng, mesh, shape, uneven=uneven))
    return Einsum(terms, output, tuple(shapes), tuple(layouts))
