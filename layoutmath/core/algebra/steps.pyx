"""What one step does to a length. A length may be VARIES, where earlier cuts have left the ranks different ones."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from layoutmath.core.checks cimport mul_overflows
from layoutmath.core.indexing.division cimport Rule
from layoutmath.core.indexing.shapes cimport VARIES, common_length


cdef int index_of(Mesh mesh, object name) except -1:
    cdef int index
    for index in range(len(mesh.names)):
        if mesh.names[index] is name:
            return index
    return mesh.names.index(name)


cdef int64_t size_of(Mesh mesh, Cut cut) except -1:
    """The number of coordinates on a cut's axes."""
    cdef int64_t size = 1
    for axis in cut.axes:
        size *= <int64_t>mesh.sizes[index_of(mesh, axis)]
    return size


cdef int64_t stretch_count(Mesh mesh, Cut cut) except -1:
    """Into how many stretches a cut divides each of its parts."""
    cdef int64_t pieces = size_of(mesh, cut) if cut.ways is None else cut.ways
    return 2 * pieces if cut.zigzag else pieces


cdef int64_t length_after(Mesh mesh, object step, int64_t n) except -2:
    """The length that every rank is left with, padding included; or VARIES. The step must accept `n`."""
    cdef Rule rule
    if type(step) is not Cut:
        return n
    cdef int64_t size = size_of(mesh, step)
    if n != VARIES and n % size == 0 and has_no_option(step):
        return n // size
    memset(&rule, 0, sizeof(Rule))
    (<Cut>step).compile(size, &rule)
    return common_length(&rule, n)


cdef int64_t even_parts(Mesh mesh, Cut cut, int64_t n) except -1:
    """The number of equal parts of `n` that a cut divides into equal stretches each, or 0 if it is not that even."""
    cdef int64_t parts = 1, period = 0
    if n == VARIES or n == 0:
        return 0
    if cut.sizes is not None:
        return len(set(cut.sizes)) == 1
    if mul_overflows(stretch_count(mesh, cut), cut.cyclic or cut.unit or 1, &period):
        return 0
    if cut.cyclic is not None:
        return 0 if n % period else n // period
    if type(cut.parts) is tuple:
        if len(set(cut.parts)) > 1:
            return 0
        parts = len(cut.parts)
    elif cut.parts is not None:
        parts = cut.parts
    return 0 if n % parts or n // parts % period else parts


cdef bint has_no_option(Cut cut) noexcept:
    """Whether a cut has nothing but its axes and its rule for uneven lengths."""
    return (
        cut.unit is None and cut.sizes is None and cut.parts is None and cut.cyclic is None and cut.ways is None
        and cut.halo is None and not cut.zigzag
    )
