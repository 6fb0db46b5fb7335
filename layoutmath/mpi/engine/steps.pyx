"""One rank's part in a collective, as plain data.

A rank runs its steps in order. Within a step everything proceeds at once, and there is at most one stream of bytes to
each peer and one from each. The two ends of a stream agree on its length and on the step's `fan_in`, and on nothing
else: each may gather or scatter the bytes as it likes.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from layoutmath.core.checks cimport add_overflows, mul_overflows

from bisect import bisect_right
from collections import namedtuple
from itertools import accumulate
from math import prod

import numpy as np

from layoutmath.distributed.waves import in_waves, ring_distance

cnp.import_array()

SCRATCH = -1  # the buffer that holds partial results
STEP_STAGING = 6 << 20  # bytes for the messages of one step
IN_FLIGHT = 2  # messages of one stream


class Topology:
    """Which ranks share a node, from a label for each rank. Nodes are numbered in the order of their first ranks."""

    def __init__(self, labels):
        members = {}
        for rank, label in enumerate(labels):
            members.setdefault(label, []).append(rank)
        numbers = {label: number for number, label in enumerate(members)}
        self.size = len(labels)
        self.nodes = [tuple(ranks) for ranks in members.values()]
        self.node_of = tuple([numbers[label] for label in labels])
        self.lanes = min(map(len, self.nodes))


@cython.final
cdef class Spec:
    """The array that a buffer must be. `name` is how errors call it.

    With a `wire_dtype`, its elements are cast to or from that as they are read or written, and its regions count so.
    """

    def __cinit__(self, str name, shape, cnp.dtype dtype not None, cnp.dtype wire_dtype=None):
        self.name, self.shape, self.dtype, self.wire_dtype = name, tuple(shape), dtype, wire_dtype
        self.size = 1
        for length in self.shape:
            self.size *= length

    @property
    def nbytes(self):
        return self.size * self.dtype.itemsize

    def named(self, name):
        return Spec(name, self.shape, self.dtype, self.wire_dtype)


@cython.final
cdef class Absent:
    """Stands for a buffer that this rank does not have. `error` is for a caller that passes one all the same."""

    def __cinit__(self, str error):
        self.error = error


@cython.final
cdef class Region:
    """Elements `start` to `start + size` of a buffer in C order, or of `boxes` in it (see core/transfers.pxd)."""

    def __cinit__(self, Py_ssize_t buffer, int64_t start, int64_t size, int64_t itemsize, cnp.ndarray boxes=None):
        self.buffer, self.start, self.size, self.itemsize, self.boxes = buffer, start, size, itemsize, boxes


# How operands combine. The stage "widen" stops at the unrounded partial result, and "narrow" finishes from one.
Reducer = namedtuple("Reducer", ["dtype", "op", "divisor", "stage"], defaults=["whole"], module=__name__)


@cython.final
cdef class Send:
    """A stream to another rank."""

    def __cinit__(self, int peer, regions):
        self.peer, self.regions = peer, regions


@cython.final
cdef class Receive:
    """Fill `regions` with zeros, with a copy of what one peer sends, or with what `reducer` makes of several's.

    If this rank is among `peers`, its operand is `own`. A copy that `stays` is skipped if its two buffers are one.
    """

    def __cinit__(self, peers, regions, own=(), reducer=None, bint stays=False):
        self.peers, self.regions, self.own, self.reducer, self.stays = peers, regions, own, reducer, stays


@cython.final
cdef class Step:
    """`fan_in` is the most operands in any rank's reduction. In `lockstep`, no byte is written before it is sent."""

    def __cinit__(self, sends, receives, int64_t fan_in=1, bint lockstep=False):
        self.sends, self.receives, self.fan_in, self.lockstep = sends, receives, fan_in, lockstep


class Vector:
    """Regions laid end to end, to be cut at any element."""

    def __init__(self, regions):
        self.regions = [region for region in regions if region.size]
        self._starts = [0, *accumulate([region.size for region in self.regions])]
        self.size = self._starts[len(self.regions)]

    def cut(self, start, stop):
        pieces = []
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            region, skipped = self.regions[index], start - self._starts[index]
            size = min(stop - start, region.size - skipped)
            pieces.append(Region(region.buffer, region.start + skipped, size, region.itemsize, region.boxes))
            start += size
            index += 1
        return pieces


cdef inline int64_t wire_itemsize(Spec spec) noexcept:
    return (<cnp.dtype>(spec.dtype if spec.wire_dtype is None else spec.wire_dtype)).itemsize


cpdef Region whole(Py_ssize_t buffer, Spec spec):
    """All of an array."""
    return Region(buffer, 0, spec.size, wire_itemsize(spec))


def slab(buffer, Spec spec not None, axis, start, length):
    """Indices `start` to `start + length` of an array along `axis`."""
    outer, inner = prod(spec.shape[:axis]), prod(spec.shape[axis + 1 :])
    size = outer * length * inner
    if outer == 1 or not size:
        return Region(buffer, start * inner, size, wire_itemsize(spec))
    counts = [*spec.shape[:axis], length, *spec.shape[axis + 1 :]]
    strides = [prod(spec.shape[dim + 1 :]) if count > 1 else 0 for dim, count in enumerate(counts)]
    box = [start * inner, start * inner, *counts, *strides, *strides]
    return Region(buffer, 0, size, wire_itemsize(spec), np.array([box], np.int64))


cpdef Step direct(int rank, dict sends, dict receives):
    """Each piece goes straight to its rank. Both dicts have regions by peer."""
    return Step(
        [Send(peer, regions) for peer, regions in sends.items() if peer != rank],
        [Receive((peer,), regions, sends[rank] if peer == rank else ()) for peer, regions in receives.items()],
    )


cpdef int64_t count_bytes(object regions) except -1:
    cdef int64_t length, total = 0
    cdef Region region
    for region in regions:
        if mul_overflows(region.size, region.itemsize, &length) or add_overflows(total, length, &total):
            raise OverflowError("a stream must have fewer than 2**63 bytes")
    return total


def message_size(step, limit, staging):
    """The bytes in each message of a step: few enough to stage a reduction's operands, and as many sends, together."""
    return min(limit, max(staging // (2 * IN_FLIGHT * step.fan_in) // 64 * 64, 1024))


def split_step(step, rank, size, cost, staging):
    """The waves of a step, each within `staging` bytes, where a stream needs `cost(peer, its bytes)`.

    Copies take their turns by the distance from sender to receiver. The operands of a reduction must be open together,
    so those go by their receiver.
    """
    reducing = step.fan_in > 1
    streams = []
    for send in step.sends:
        turn = send.peer if reducing else ring_distance(rank, send.peer, size)
        streams.append(((turn, 0), cost(send.peer, count_bytes(send.regions)), send))
    for index, receive in enumerate(step.receives):
        length = count_bytes(receive.regions)
        needed = sum([cost(peer, length) for peer in receive.peers])
        if reducing or not receive.peers:
            streams.append(((rank, index), needed, receive))
        else:
            streams.append(((ring_distance(receive.peers[0], rank, size), 0), needed, receive))
    if step.lockstep or sum([needed for _, needed, _ in streams]) <= staging:
        return [step]
    return [
        Step([s for s in wave if isinstance(s, Send)], [r for r in wave if isinstance(r, Receive)], step.fan_in)
        for wave in in_waves(streams, staging)
    ]
