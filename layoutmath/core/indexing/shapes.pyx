"""Which shapes a layout takes, and the shapes of its shards.

A shape is valid for all ranks or for none. A cut leaves only a few distinct lengths, however many ranks there are,
so every call can afford to check the next cut against each of them.
"""

from libc.stdint cimport int64_t
from libc.stdlib cimport free

from layoutmath.core.checks cimport MAX_DIMS, MAX_SIZE, checked_product, int_tuple, mul_overflows
from layoutmath.core.cuts cimport Cut
from layoutmath.core.indexing.box_index cimport box_at
from layoutmath.core.indexing.division cimport (
    ERROR, PAD, PARTS, REPEAT, SIZES, Division, Rule, Section, divide, fits, piece_length, section_of, stretch_at,
)
from layoutmath.core.indexing.geometry cimport AxisGroup, Dim, dim_of, ghost_count, piece_at
from layoutmath.core.indexing.vectors cimport MAX_ITEMS, Ints, push_int, refuse_size, sort_unique

from layoutmath.errors import LayoutError


cdef struct Tensor:
    const Geometry* geometry
    const int64_t* shape
    int ndim


cdef int check_fit(const Tensor* tensor, int dim, const AxisGroup* group, int64_t n) except -1 nogil:
    """`dim` is -1 for the flat cut."""
    if fits(&group.rule, n):
        return 0
    with gil:
        what = "the flattened block" if dim < 0 else f"dim {dim}" if n == tensor.shape[dim] else f"a piece of dim {dim}"
        reason = (<Cut>group.cut).refusal(n, group.rule.pieces)
        raise LayoutError(f"cannot cut {what} of shape {int_tuple(tensor.shape, tensor.ndim)}: {reason}")


cdef void keep_from(Ints* ints, Py_ssize_t start, Py_ssize_t top) noexcept nogil:
    """Replace the set at [start, top) by the distinct values that were pushed after it."""
    cdef Py_ssize_t i
    sort_unique(ints, top)
    for i in range(top, ints.size):
        ints.at[start + i - top] = ints.at[i]
    ints.size -= top - start


cdef int push_piece_lengths(Ints* lengths, const Rule* rule, int64_t n) except -1 nogil:
    """Within a section, the share changes only after the longer stretches and around the last that is not empty."""
    cdef Division division = divide(rule, n)
    cdef const Section* section
    cdef Py_ssize_t i, top = lengths.size
    cdef int64_t last, stretch
    cdef int64_t changes[3]
    if rule.kind == SIZES:
        for i in range(rule.distinct_count):
            push_int(lengths, rule.distinct[i])
        return 0
    push_int(lengths, 0)
    for i in range(rule.sections):
        section = section_of(&division, <int>i)
        if section.count:
            last = stretch_at(&division, section.length - 1)
            changes = [section.longer, last, last + 1]
            for stretch in changes:
                push_int(lengths, min(rule.pieces - stretch if section.backwards else stretch, rule.pieces - 1))
    sort_unique(lengths, top)
    for i in range(top, lengths.size):
        lengths.at[i] = piece_length(&division, lengths.at[i])
    return 0


cdef int64_t common_length(const Rule* rule, int64_t n) except -2 nogil:
    """The length that all pieces of `n` have, or VARIES. It is VARIES too if `n` is."""
    cdef Ints lengths = Ints(NULL, 0, 0)
    cdef Division division = divide(rule, n)
    if n == VARIES:
        return VARIES
    if rule.uneven in (ERROR, REPEAT, PAD):
        return piece_length(&division, 0)
    try:
        push_piece_lengths(&lengths, rule, n)
        sort_unique(&lengths, 0)
        return lengths.at[0] if lengths.size == 1 else VARIES
    finally:
        free(lengths.at)


cdef int push_block_lengths(Ints* lengths, const Tensor* tensor, int dim) except -1 nogil:
    """Check a dim's cuts, and push the distinct lengths that they leave, ascending."""
    cdef const Dim* cuts = dim_of(tensor.geometry, dim)
    cdef const AxisGroup* group
    cdef Py_ssize_t i, top, start = lengths.size
    cdef int level
    push_int(lengths, tensor.shape[dim])
    for level in range(cuts.first_group, cuts.stop_group):
        group, top = &tensor.geometry.groups[level], lengths.size
        for i in range(start, top):
            check_fit(tensor, dim, group, lengths.at[i])
            push_piece_lengths(lengths, &group.rule, lengths.at[i])
        keep_from(lengths, start, top)
    return 0


cdef int check_product(const int64_t* lengths, int ndim, bint padded) except -1 nogil:
    cdef int64_t product = 1
    cdef int dim
    for dim in range(ndim):
        if mul_overflows(product, max(lengths[dim], 1), &product) or product > MAX_SIZE:
            with gil:
                checked_product(lengths, ndim, "the shape of the largest block" if padded else "shape")
    return 0


cdef int check_blocks(Ints* sizes, const Tensor* tensor, bint as_whole) except -1 nogil:
    """Check every cut against every distinct length. With `as_whole`, also each block's size, and the flat cut."""
    cdef const Geometry* geometry = tensor.geometry
    cdef const AxisGroup* flat = &geometry.groups[geometry.flat] if geometry.flat >= 0 else NULL
    cdef bint every_size = flat != NULL and (flat.rule.uneven in (ERROR, REPEAT) or flat.rule.kind in (SIZES, PARTS))
    cdef int64_t longest[MAX_DIMS]
    cdef Py_ssize_t i, k, known, top
    cdef int dim
    push_int(sizes, 1)
    for dim in range(tensor.ndim):
        known = sizes.size
        push_block_lengths(sizes, tensor, dim)
        top = sizes.size
        longest[dim] = sizes.at[top - 1] + ghost_count(dim_of(geometry, dim))
        if not as_whole:
            sizes.size = known
            continue
        check_product(longest, dim + 1, True)
        if every_size and known * (top - known) > MAX_ITEMS:
            refuse_size()
        for i in range(known):
            for k in range(known if every_size else top - 1, top):
                push_int(sizes, sizes.at[i] * sizes.at[k])
        keep_from(sizes, 0, top)
    if flat != NULL:
        for i in range(sizes.size):
            check_fit(tensor, -1, flat, sizes.at[i])
    return 0


cdef int check_thoroughly(const Tensor* tensor, bint as_whole) except -1 nogil:
    cdef Ints sizes = Ints(NULL, 0, 0)
    try:
        check_blocks(&sizes, tensor, as_whole)
    finally:
        free(sizes.at)
    return 0


cdef int check_table(const Tensor* tensor) except -1 nogil:
    cdef int dim
    cdef bint same = tensor.ndim == tensor.geometry.tree.ndim
    for dim in range(tensor.ndim):
        same = same and tensor.shape[dim] == tensor.geometry.tree.shape[dim]
    if not same:
        with gil:
            raise LayoutError(
                f"shape is {int_tuple(tensor.shape, tensor.ndim)}, but this layout's boxes were given for shape"
                f" {int_tuple(tensor.geometry.tree.shape, tensor.geometry.tree.ndim)}, and serve no other"
            )
    return 0


cdef int check_shape(const Geometry* geometry, const int64_t* shape, int ndim) except -1 nogil:
    """Refuse a shape that any rank would. Every other kernel relies on this having passed."""
    cdef Tensor tensor = Tensor(geometry, shape, ndim)
    cdef bint uneven_inside = False
    cdef const Dim* cuts
    cdef const AxisGroup* group
    cdef Division division
    cdef int64_t n
    cdef int dim, level
    if geometry.tree != NULL:
        return check_table(&tensor)
    if ndim < geometry.ndim:
        with gil:
            raise LayoutError(
                f"the layout cuts dim {geometry.ndim - 1}, but shape {int_tuple(shape, ndim)} has no such dim"
            )
    for dim in range(geometry.ndim):
        cuts, n = &geometry.dims[dim], shape[dim]
        if cuts.order.groups and cuts.order.blocks * cuts.order.bounds[cuts.order.parts] != n:
            with gil:
                blocks = f" in each of {cuts.order.blocks} blocks" if cuts.order.blocks > 1 else ""
                raise LayoutError(
                    f"cannot interleave dim {dim} of shape {int_tuple(shape, ndim)}: the parts sum to"
                    f" {cuts.order.bounds[cuts.order.parts]}{blocks}, not to the length {n}; make them agree"
                )
        if cuts.halo != NULL and n > MAX_SIZE // 4:
            with gil:
                raise LayoutError(f"dim {dim} has length {n}, but with halo= the limit is 2**60")
        # While the cuts are even there is one length to follow, which needs no memory.
        for level in range(cuts.first_group, cuts.stop_group):
            group = &geometry.groups[level]
            check_fit(&tensor, dim, group, n)
            if level + 1 == cuts.stop_group:
                break
            if group.rule.uneven not in (ERROR, REPEAT):
                uneven_inside = True
                break
            division = divide(&group.rule, n)
            n = piece_length(&division, 0)
    if uneven_inside or geometry.flat >= 0:
        check_thoroughly(&tensor, geometry.flat >= 0)
    return 0


cdef int check_addressable(const Geometry* geometry, const int64_t* shape, int ndim) except -1 nogil:
    """`check_shape`, and that an offset into the tensor or into any shard fits in 64 bits."""
    cdef Tensor tensor = Tensor(geometry, shape, ndim)
    check_product(shape, ndim, False)
    check_shape(geometry, shape, ndim)
    if (geometry.pads or geometry.halos) and geometry.flat < 0:
        check_thoroughly(&tensor, True)
    return 0


cdef int64_t block_length(const Geometry* geometry, int dim, int64_t n, int64_t position) noexcept nogil:
    """The length of a dim at a position of the mesh, with its padding and ghost cells, before any flat cut."""
    cdef const Dim* cuts = dim_of(geometry, dim)
    cdef const int64_t* box
    cdef Division division
    cdef int level
    if geometry.tree != NULL:
        box = box_at(geometry.tree, position)
        return box[2 * dim + 1] - box[2 * dim]
    for level in range(cuts.first_group, cuts.stop_group):
        division = divide(&geometry.groups[level].rule, n)
        n = piece_length(&division, piece_at(&geometry.groups[level], position))
    return n + ghost_count(cuts)


cdef int shard_shape(
    const Geometry* geometry, const int64_t* shape, int ndim, int64_t position, int64_t* out
) noexcept nogil:
    """Fill `out`, and return how many dims the shard has."""
    cdef Division division
    cdef int64_t size = 1
    cdef int dim
    for dim in range(ndim):
        out[dim] = block_length(geometry, dim, shape[dim], position)
    if geometry.flat < 0:
        return ndim
    for dim in range(ndim):
        size *= out[dim]
    division = divide(&geometry.groups[geometry.flat].rule, size)
    out[0] = piece_length(&division, piece_at(&geometry.groups[geometry.flat], position))
    return 1
