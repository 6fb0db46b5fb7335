"""The Cython API. It has no Python names; `capi.pxd` describes it."""

from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_DIMS, MAX_SIZE
from layoutmath.core.indexing cimport extents
from layoutmath.core.indexing.geometry cimport AxisGroup, Geometry, dim_of
from layoutmath.core.indexing.shapes cimport check_shape, shard_shape
from layoutmath.core.layout cimport Layout
from layoutmath.core.mesh cimport position_of

from layoutmath.errors import LayoutError


cdef LayoutHandle layout_handle(object layout) except NULL:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not {type(layout).__name__} {layout!r:.80}")
    return &(<Layout>layout).geometry


cdef const Geometry* geometry_of(LayoutHandle layout) except NULL nogil:
    if layout == NULL:
        with gil:
            raise LayoutError("layout is NULL; get a handle from layout_handle()")
    return <const Geometry*>layout


cdef int check_dim(int dim, int ndim) except -1 nogil:
    if not 0 <= dim < ndim:
        with gil:
            raise LayoutError(f"dim is {dim}, but must be from 0 to {ndim - 1}")
    return 0


cdef int64_t checked_position(const Geometry* geometry, const int64_t* shape, int ndim, int64_t rank) except -1 nogil:
    cdef int64_t position
    cdef int dim
    if not 0 <= ndim <= MAX_DIMS:
        with gil:
            raise LayoutError(f"ndim is {ndim}, but must be from 0 to {MAX_DIMS}")
    for dim in range(ndim):
        if not 0 <= shape[dim] <= MAX_SIZE:
            with gil:
                raise LayoutError(f"shape[{dim}] is {shape[dim]}, but must be from 0 to 2**62")
    check_shape(geometry, shape, ndim)
    position = position_of(&geometry.ranks, rank)
    if position < 0:
        with gil:
            raise LayoutError(f"rank {rank} is not in the layout's mesh")
    return position


cdef int rank_box(LayoutHandle layout, const int64_t* shape, int ndim, int64_t rank, int64_t* box) except -1 nogil:
    cdef const Geometry* geometry = geometry_of(layout)
    return extents.rank_box(geometry, shape, ndim, checked_position(geometry, shape, ndim, rank), box)


cdef int local_shape(
    LayoutHandle layout, const int64_t* shape, int ndim, int64_t rank, int64_t* lengths
) except -1 nogil:
    cdef const Geometry* geometry = geometry_of(layout)
    return shard_shape(geometry, shape, ndim, checked_position(geometry, shape, ndim, rank), lengths)


cdef int64_t rank_runs(
    LayoutHandle layout, const int64_t* shape, int ndim, int64_t rank, int dim, int64_t* runs, int64_t room
) except -1 nogil:
    cdef const Geometry* geometry = geometry_of(layout)
    cdef int64_t i, position = checked_position(geometry, shape, ndim, rank)
    check_dim(dim, ndim)
    with gil:
        found = extents.rank_runs(geometry, dim, shape[dim], position)
        for i in range(min(len(found), room)):
            runs[2 * i], runs[2 * i + 1] = found[i]
        return len(found)


cdef int ghost_widths(LayoutHandle layout, int dim, int64_t* widths) except -1 nogil:
    check_dim(dim, MAX_DIMS)
    cdef const AxisGroup* halo = dim_of(geometry_of(layout), dim).halo
    if halo == NULL:
        widths[0] = widths[1] = 0
        return 0
    widths[0], widths[1] = halo.rule.before, halo.rule.after
    return halo.rule.periodic


cdef int is_partial(LayoutHandle layout) except -1 nogil:
    return geometry_of(layout).partial
