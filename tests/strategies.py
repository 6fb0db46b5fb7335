"""Generated meshes, layouts and reshards, as descriptions that build in the core and in the reference alike.

    case = random_reshard(random.Random(seed), world=4)      # the same on every rank that has the seed
    src, dst = case.src.build(), case.dst.build()            # or .build(reference)
    local = expected_shard(case.src, marked(case.shape), rank, padding=np.nan)

Each `random_*` function takes a `random.Random`; `generated(random_reshard, world=4)` makes it a Hypothesis strategy.
With `valid=True` every result is usable. With `valid=False` most are, and the rest have a fault of some kind.
With `extras=True` layouts also have zigzags, interleaves in blocks, halos and partial values.
"""

import itertools
from math import prod
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import layoutmath as lm
from layoutmath import reference

RULES = ("error", "ceil", "balanced", "pad", "repeat")
LENGTHS = (4, 6, 8, 12, 1, 2, 3, 5, 7, 9, 10, 16, 24, 4, 6, 8, 12, 0)


class Spec:
    """A call that has not been made yet, such as `Spec("Cut", "tp", unit=2)`. It prints as that call."""

    def __init__(self, name, *args, **options):
        self.name, self.args, self.options = name, args, options

    def build(self, module=lm):
        def built(value):
            if isinstance(value, Spec):
                return value.build(module)
            return tuple(map(built, value)) if isinstance(value, tuple) else value

        function = module
        for name in self.name.split("."):
            function = getattr(function, name)
        return function(*built(self.args), **{name: built(value) for name, value in self.options.items()})

    def __repr__(self):
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.options.items())]
        return f"lm.{self.name}({', '.join(arguments)})"


class Placed(NamedTuple):
    shape: tuple
    layout: Spec


class Reshard(NamedTuple):
    shape: tuple
    src: Spec
    dst: Spec
    axes: tuple | None  # dst describes the tensor transposed by these


def generated(function, *args, **options):
    """The strategy of `function(rng, *args, **options)`. Hypothesis makes its choices, and so can shrink them."""
    return st.randoms(use_true_random=False).map(lambda rng: function(rng, *args, **options))


def marked(shape, dtype=np.float64):
    """An array whose every element says where it came from. It counts from 1, so that 0 is padding."""
    return np.arange(1, prod(shape) + 1).reshape(shape).astype(dtype)


def expected_shard(spec, array, rank, padding=0):
    """The rank's shard according to the reference, or None outside the mesh. NaN padding shows if it is ever read."""
    layout = spec.build(reference)
    return padded_shard(layout, array, rank, padding) if rank in layout.mesh.ranks else None


def padded_shard(layout, array, rank, padding):
    """The shard of a reference layout, with `padding` in every place that a plan must not read."""
    shard = layout.shard(array, rank)
    shard.flat[[place for place, is_read in enumerate(layout.is_read(array.shape, rank)) if not is_read]] = padding
    return shard


def random_terms(layout, shape, seed=0):
    """Shards of a reference layout in which every partial value is another small integer. What is not read is NaN."""
    rng = np.random.default_rng(seed)
    shards = {rank: np.full(layout.local_shape(shape, rank), np.nan) for rank in layout.mesh.ranks}
    for terms in layout.terms(shape, tuple(layout.partial)).values():
        for replicas in terms.values():
            value = rng.integers(-99, 99)
            for rank, place in replicas:
                shards[rank].flat[place] = value
    return shards


def chance(rng, one_in):
    """Shrinks to False."""
    return rng.randrange(one_in) == one_in - 1


def divisors(n):
    return [d for d in range(1, n + 1) if n % d == 0] or [1]


def composition(rng, total, count):
    """`count` lengths, zeros among them, that sum to `total`."""
    edges = [0, *sorted(rng.randint(0, total) for _ in range(count - 1)), total]
    return tuple(stop - start for start, stop in itertools.pairwise(edges))


def sections(rng, n, multiple):
    """Up to three multiples of `multiple` that sum to `n`."""
    return tuple(multiple * part for part in composition(rng, n // multiple, rng.choice((2, 3, 1))))


def random_shape(rng, *, most=200):
    """Up to four dims and `most` elements; scalars and empty tensors too."""
    shape = []
    for _ in range(rng.choice((1, 2, 2, 2, 3, 3, 1, 2, 4, 0))):
        room = most // prod(n or 1 for n in shape)
        shape.append(rng.choice([n for n in LENGTHS if n <= room]))
    return tuple(shape)


def random_axis_sizes(rng, world):
    """The sizes of up to four axes that together have at most `world` ranks."""
    sizes = []
    for _ in range(rng.choice((1, 2, 2, 3, 3, 4))):
        sizes.append(rng.choice([n for n in (2, 3, 2, 4, 2, 3, 4, 5, 6, 8, 1) if n * prod(sizes) <= world]))
        if 2 * prod(sizes) > world and not chance(rng, 5):
            break
    return sizes


def random_mesh(rng, *, world=12):
    """A mesh on some of the ranks below `world`: the first ones, a strided range, or any in any order."""
    axes = {} if chance(rng, 40) else dict(zip("abcd", random_axis_sizes(rng, world), strict=False))
    count = prod(axes.values())
    match rng.choice(("first", "first", "range", "any")):
        case "first":
            return Spec("Mesh", axes)
        case "range":
            step = rng.randint(1, world // count)
            start = rng.randint(0, world - 1 - (count - 1) * step)
            return Spec("Mesh", axes, ranks=range(start, start + count * step, step)[:: rng.choice((1, 1, -1))])
        case _:
            return Spec("Mesh", axes, ranks=rng.sample(range(world), count))


def random_cut_options(rng, n, count, extras):
    """Options that have a fair chance of suiting `n` elements and `count` coordinates."""
    options = {}
    if extras and chance(rng, 4):
        options["zigzag"] = True
    elif chance(rng, 4):
        return {"cyclic": rng.choice((1, 2, 3, 5))} if chance(rng, 2) else {"sizes": composition(rng, n, count)}
    if not chance(rng, 4):
        options["uneven"] = rng.choice(RULES)
    if chance(rng, 3):
        options["unit"] = rng.choice((2, 3, rng.choice(divisors(n))))
    if chance(rng, 3):
        options["parts"] = rng.randint(1, 4) if chance(rng, 3) else sections(rng, n, rng.choice(divisors(n)))
    if chance(rng, 5):
        options["ways"] = rng.choice(divisors(count))
    return options


def random_cut(rng, axes, count, lengths, uneven, valid, extras):
    """A cut of `axes` for pieces of these `lengths`, and the lengths of the pieces that it leaves."""
    axis = axes[0] if len(axes) == 1 else tuple(axes)
    for attempt in itertools.count():
        options = random_cut_options(rng, max(lengths), count, extras) if attempt < 4 else {"uneven": "ceil"}
        inherited = {} if {"sizes", "cyclic"} & set(options) else {"uneven": uneven}
        spec = Spec("Cut", axis, **options) if options or len(axes) > 1 else axis
        try:
            cut = reference.Cut(axis, **inherited | options)
            return spec, {len(piece) for n in lengths for piece in cut.divide([0] * n, count)}
        except lm.LayoutError:
            if not valid and chance(rng, 6):
                return spec, lengths


def random_framed_cuts(rng, groups, sizes, n):
    """Cuts of a length `n` by these groups of axes, the last with ghost cells, which may be wider than the tensor."""
    cuts = [Spec("Cut", tuple(axes), uneven=rng.choice(("ceil", "balanced"))) for axes in groups]
    if chance(rng, 4):
        count = prod(sizes[name] for name in groups[0])
        cuts[0] = Spec("Cut", tuple(groups[0]), sizes=composition(rng, n, count))
    widths = [rng.choice((1, 0, 1, 2, 3, min(n, 4) + 1)) for _ in range(2)]
    cuts[-1].options.update(halo=tuple(widths) if chance(rng, 2) else widths[0], periodic=chance(rng, 2))
    return tuple(cuts)


def with_partial(rng, spec, *, valid=True):
    """The layout with partial values along some of the axes on which it may store an element more than once."""
    try:
        layout = spec.build(reference)
    except lm.LayoutError:
        return spec
    if spec.name == "Layout.from_boxes":
        return Spec(spec.name, *spec.args, partial="rank")
    duplicating = [cut.axes for cut in layout.cuts if cut.uneven == "repeat" or cut.ways or any(cut.ghosts)]
    in_cuts = [axis for axes in duplicating if chance(rng, 2) for axis in axes]
    axes = in_cuts + [axis for axis in layout.copy_axes if not chance(rng, 3)]
    if not valid and chance(rng, 8):
        axes.append(rng.choice("abz"))
    op = "sum" if in_cuts else rng.choice(("sum", "sum", "sum", "max", "mean"))
    return Spec(spec.name, *spec.args, **spec.options, partial=dict.fromkeys(axes, op))


def random_cut_layout(rng, shape, *, world=12, valid=True, extras=False, mesh=None):
    """A layout made of cuts: any options, several to a dim, with joint axes, an interleave and a flat cut."""
    mesh = mesh or random_mesh(rng, world=world)
    sizes = mesh.args[0]
    options = {"uneven": rng.choice(RULES)} if chance(rng, 2) else {}

    def cut(axes, lengths):
        count = prod(sizes[name] for name in axes)
        return random_cut(rng, axes, count, lengths, options.get("uneven", "error"), valid, extras)

    # Each axis goes to a dim, to the flat cut or nowhere. There it starts a cut, or joins the one before it.
    groups = {place: [] for place in (*range(len(shape)), "flat", "copies")}
    for name in rng.sample(list(sizes), len(sizes)):
        place = "flat" if chance(rng, 8) else "copies" if not shape or chance(rng, 5) else rng.randrange(len(shape))
        if groups[place] and (place == "flat" or chance(rng, 4)):
            groups[place][-1].append(name)
        else:
            groups[place].append([name])

    dims, block_sizes = [], {1}
    for dim, n in enumerate(shape):
        steps, lengths = [], {n}
        if extras and groups[dim] and not groups["flat"] and chance(rng, 3):
            dims.append(random_framed_cuts(rng, groups[dim], sizes, n))
            continue
        if chance(rng, 7):
            blocks = rng.choice(divisors(n)) if extras else 1
            count = rng.choice(divisors(n // blocks)[1:4] or [1])
            steps.append(Spec("Interleave", sections(rng, n // blocks, count), count, blocks=blocks))
        for axes in groups[dim]:
            step, lengths = cut(axes, lengths)
            steps.append(step)
        dims.append(steps[0] if len(steps) == 1 else tuple(steps) or None)
        block_sizes = {size * length for size in block_sizes for length in lengths}
    if groups["flat"]:
        options["flat"], _ = cut(groups["flat"][0], block_sizes)
    if dims and dims[-1] is None and chance(rng, 2):
        dims.pop()
    if not valid and chance(rng, 15):
        dims.append(rng.choice((None, "a", "b", "z", Spec("Interleave", (2, 2), 2))))
    return Spec("Layout", mesh, tuple(dims), **options)


def random_box_layout(rng, shape, *, world=12, valid=True):
    """A table of boxes that need not form a grid, some of them overlapping, equal or empty."""
    boxes = [[(0, n) for n in shape]]
    for _ in range(rng.randrange(min(world, 8))):
        box = rng.choice(boxes)
        boxes.append(list(box))
        if shape and not chance(rng, 5):
            dim = rng.randrange(len(shape))
            start, stop = box[dim]
            edge = rng.randint(start, stop)
            box[dim] = (start, rng.randint(edge, stop) if chance(rng, 3) else edge)
            boxes[-1][dim] = (edge, stop)
    if not valid and chance(rng, 4):
        boxes.pop(rng.randrange(len(boxes)))
    return Spec("Layout.from_boxes", shape, dict(zip(rng.sample(range(world), len(boxes)), boxes, strict=True)))


def random_tensor_map(rng, ndim, *, world=12):
    """A device matrix and a map, flat or nested, in MindSpore's notation."""
    dev_matrix = random_axis_sizes(rng, world)
    nested = chance(rng, 3)
    dims = [[] for _ in range(ndim)]
    for value in rng.sample(range(len(dev_matrix)), len(dev_matrix)):
        free = [dim for dim in dims if nested or not dim]
        if free and not chance(rng, 3):
            rng.choice(free).append(value)
    for dim in dims:
        if not dim or (nested and chance(rng, 8)):
            dim.insert(rng.randint(0, len(dim)), -1)
    return dev_matrix, [dim if nested and (len(dim) > 1 or chance(rng, 2)) else dim[0] for dim in dims]


def random_tensor_map_layout(rng, shape, *, world=12, valid=True):
    for _ in range(4):
        dev_matrix, tensor_map = random_tensor_map(rng, len(shape), world=world)
        options = {
            "opt_shard_size": rng.choice((0, -1, 2, 3, 1)),
            "first_rank": rng.randint(0, world - prod(dev_matrix)),
        }
        spec = Spec("Layout.from_tensor_map", dev_matrix, tensor_map, **options)
        try:
            spec.build(reference).local_shape(shape, options["first_rank"])
        except lm.LayoutError:
            if valid or not chance(rng, 6):
                continue
        return spec
    return random_cut_layout(rng, shape, world=world, valid=valid)


def random_layout(rng, shape, *, world=12, valid=True, extras=False, mesh=None):
    """Any kind of layout for `shape`, on ranks below `world`. With extras, most are on `mesh` if it is given."""
    if not extras:
        kind = rng.choice((*[random_cut_layout] * 8, random_box_layout, random_tensor_map_layout))
        return kind(rng, shape, world=world, valid=valid)
    if chance(rng, 12):
        spec = random_box_layout(rng, shape, world=world, valid=valid)
    else:
        spec = random_cut_layout(rng, shape, world=world, valid=valid, extras=True, mesh=mesh)
    return with_partial(rng, spec, valid=valid) if chance(rng, 2) else spec


def random_placed(rng, *, world=12, valid=True, extras=False):
    shape = random_shape(rng, most=60 if extras else 200)
    return Placed(shape, random_layout(rng, shape, world=world, valid=valid, extras=extras))


def random_reshard(rng, *, world=12, valid=True, transpose=True, extras=False):
    """Two layouts of one tensor, on equal, overlapping or disjoint ranks below `world`."""
    shape = random_shape(rng, most=60 if extras else 200)
    axes = tuple(rng.sample(range(len(shape)), len(shape))) if transpose and chance(rng, 4) else None
    dst_shape = shape if axes is None else tuple(shape[dim] for dim in axes)
    mesh = random_mesh(rng, world=world) if extras and chance(rng, 2) else None
    options = {"world": world, "valid": valid, "extras": extras, "mesh": mesh}
    return Reshard(shape, random_layout(rng, shape, **options), random_layout(rng, dst_shape, **options), axes)
