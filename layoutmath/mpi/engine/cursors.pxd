from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from layoutmath.core.kernels.cast cimport Cast
from layoutmath.core.kernels.copy cimport Cursor, Side, Stores, View

cdef enum:
    BOUNCE = 1 << 15  # bytes of a buffer that strided data passes through


cdef struct Region:  # steps.Region; never empty
    Py_ssize_t buffer
    int64_t start, size, itemsize
    const int64_t* boxes
    Py_ssize_t box_count
    int loops
    PyObject* source  # the steps.Region itself


cdef struct Conversion:  # what stands between a buffer's memory and its bytes in a stream; mostly nothing
    PyObject* staging  # the DeviceStaging that reaches the buffer, or NULL if it is in the host's memory
    bint casts
    Cast load, store  # to the wire's dtype, and from it


cdef struct PackCursor:
    const Region* next  # the first region that has not been opened
    const View* views
    const Conversion* conversions
    Side side  # SRC_SIDE is read, and DST_SIDE is written
    int64_t left  # bytes of the open region
    char* flat  # its next byte, if it is contiguous; else NULL, and the rest applies
    Cursor place
    int64_t passed  # whole elements of the open region
    int64_t itemsize
    char* carry  # room for one element, which the end of a message may split
    int64_t carried  # bytes of that element that have passed


# Which stores fill a buffer faster, when another rank has just read it. Ordinary ones must take each line back from
# that rank's cache, which is quick if the two share a cache, and several times slower than streaming if they do not.
# Ranks move between cores, so both kinds are timed now and then.
cdef struct StoreTuner:
    Stores best
    bint doubted  # the last timing spoke for the other kind
    int trusted  # fills until the next timing


# Read the next `n` bytes into `buffer` or write them from it, as the cursor's side says.
cdef int transfer(PackCursor* cursor, char* buffer, int64_t n, Stores stores) except -1 nogil
# Read them into a buffer for another rank.
cdef int fill(PackCursor* cursor, char* buffer, int64_t n, StoreTuner* tuner) except -1 nogil
# How many of the next `n` bytes can be had in one go: by `borrow`, or else through a bounce buffer.
cdef int64_t stretch(PackCursor* cursor, int64_t n) noexcept nogil
# Pass over the next `n` bytes and return their address if they are contiguous; else do nothing and return NULL.
cdef char* borrow(PackCursor* cursor, int64_t n) noexcept nogil
# Copy about `n` bytes, but at least one, and return how many.
cdef int64_t copy_some(PackCursor* dst, PackCursor* src, int64_t n, char* bounce, Stores stores) except -1 nogil


cdef inline void rewind(PackCursor* cursor, const Region* regions) noexcept nogil:
    cursor.next = regions
    cursor.left = cursor.carried = 0
