"""Recognise a plan as a collective, from the cuts that its two layouts do not share.

What both have at the start of a dim stays as it is. What is left of src's cuts is gathered, what is left of dst's is
scattered, and src's partial axes are reduced. A framework's collectives move equal blocks, so those cuts must be plain
and even.
"""

from libc.stdint cimport int64_t

from layoutmath.core.algebra.steps cimport even_parts, has_no_option, length_after
from layoutmath.core.algebra.traffic cimport moves_nothing
from layoutmath.core.cuts cimport Cut
from layoutmath.core.mesh cimport Mesh

from layoutmath.core.values import Collective


cdef list spelled_out(Mesh mesh, tuple steps, int64_t n):
    """A dim's steps, with each plain even cut as the names of its axes, less those of size 1."""
    cdef list result = []
    cdef Cut cut
    for step in steps:
        cut = step if type(step) is Cut else None
        if cut is not None and cut.ways is None and cut.halo is None and not cut.zigzag and (
            even_parts(mesh, cut, n) == 1 or (has_no_option(cut) and cut.uneven == "error")
        ):
            result += dividing(mesh, cut.axes)
        else:
            result.append(step)
        n = length_after(mesh, step, n)
    return result


cdef tuple dividing(Mesh mesh, tuple axes):
    return tuple([axis for axis in axes if mesh.axis(axis)[0] > 1])


cdef tuple differences(const LayoutPair* pair, CompiledLayout src, CompiledLayout dst):
    """The axes that only src cuts by, and those that only dst does, each by dim; or None if other steps differ."""
    cdef dict gathered = {}, scattered = {}
    cdef int dim, shared
    for dim in range(pair.ndim):
        before = spelled_out(src.mesh, src.dims[dim] if dim < len(src.dims) else (), pair.src.shape[dim])
        after = spelled_out(dst.mesh, dst.dims[dim] if dim < len(dst.dims) else (), pair.src.shape[dim])
        shared = 0
        while shared < min(len(before), len(after)) and before[shared] == after[shared]:
            shared += 1
        for step in before[shared:] + after[shared:]:
            if type(step) is not str:
                return None
        if before[shared:]:
            gathered[dim] = tuple(before[shared:])
        if after[shared:]:
            scattered[dim] = tuple(after[shared:])
    return gathered, scattered


cdef bint are_comparable(const LayoutPair* pair, CompiledLayout src, CompiledLayout dst) except -1:
    cdef int dim
    for dim in range(pair.ndim):
        if pair.src.dims[dim] != dim:
            return False
    if src.index is not None or dst.index is not None or src.geometry.halos or dst.geometry.halos:
        return False
    return src.mesh == dst.mesh and not pair.uneven_terms


cdef object collective_of(const LayoutPair* pair, CompiledLayout src, CompiledLayout dst, tuple reduced, tuple new):
    """`reduced` are the partial axes that the plan reduces, and `new` those that only dst has."""
    found = differences(pair, src, dst) if are_comparable(pair, src, dst) and not new else None
    if found is not None and src.flat == dst.flat and (src.flat is None or found == ({}, {})):
        gathered, scattered = found
        reduced = dividing(src.mesh, reduced)
        if not gathered and not reduced:
            return Collective("local")
        if len(gathered) <= 1 and len(scattered) <= 1 and not reduces_within_cuts(src):
            gather_dim, gather_axes = next(iter(gathered.items()), (None, ()))
            scatter_dim, scatter_axes = next(iter(scattered.items()), (None, ()))
            if not gathered and not scattered:
                return Collective("all_reduce", reduced)
            if not gathered and set(scatter_axes) == set(reduced):
                return Collective("reduce_scatter", scatter_axes, None, scatter_dim)
            if not reduced and not scattered:
                return Collective("all_gather", gather_axes, gather_dim)
            if not reduced and gather_axes == scatter_axes and gather_dim != scatter_dim:
                return Collective("all_to_all", gather_axes, gather_dim, scatter_dim)
    return Collective("local") if moves_nothing(pair) else None


cdef bint reduces_within_cuts(CompiledLayout src) noexcept:
    cdef int level
    for level in range(src.geometry.group_count):
        if src.geometry.groups[level].partial and src.geometry.groups[level].cut != NULL:
            return True
    return False
