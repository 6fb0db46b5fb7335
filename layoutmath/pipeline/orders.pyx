# cython: initializedcheck=False
"""Each stage's order of blocks under the named schedules, written straight into one array of records."""

cimport cython

from collections import namedtuple

import numpy as np

from layoutmath.core.checks import as_int
from layoutmath.errors import LayoutError

BLOCK = np.dtype([("micro", "i4"), ("piece", "i4"), ("slice", "i2"), ("kind", "i1"), ("fused", "i1")], align=True)
KINDS = "FBIW"
NAMES = ("gpipe", "1f1b", "vpp", "vpp2", "seqpipe", "zero_bubble", "zbv", "dualpipev")
# The schedules that serve only one number of chunks.
FIXED_CHUNKS = {"gpipe": 1, "1f1b": 1, "zbv": 2, "dualpipev": 2}
cdef tuple V_SHAPED = ("zbv", "dualpipev")
MAX_BLOCKS = 100_000_000
MAX_COUNT = 4096  # of stages, of chunks and of slices

# What the compiled loops read of a schedule. `blocks` lists stage after stage, and `offsets` has where each begins.
BlockTable = namedtuple("BlockTable", "blocks offsets placement micro_batches slices forward_only")
# A named schedule whose sizes are checked, before anything is allocated.
Recipe = namedtuple("Recipe", "name stages micro_batches chunks slices")


def read_recipe(str name, stages, micro_batches, chunks, slices):
    if name not in NAMES:
        raise LayoutError(f"there is no schedule named {name!r:.80}; choose one of {', '.join(NAMES)}")
    stages, micro_batches = as_int(stages, "stages", 1), as_int(micro_batches, "micro_batches", 1)
    chunks = FIXED_CHUNKS.get(name, 1) if chunks is None else as_int(chunks, "chunks", 1)
    slices = as_int(slices, "slices", 1)
    check_sizes(name, stages, micro_batches, chunks, slices)
    return Recipe(name, stages, micro_batches, chunks, slices)


def build(recipe):
    """The schedule's table, and the length of each stage's warm-up."""
    name, stages, micro_batches, chunks, slices = read_recipe(*recipe)
    cdef bint v_shaped = name in V_SHAPED
    cdef int stage
    blocks = np.empty(most_passes(name) * stages * micro_batches * chunks * slices, BLOCK)
    offsets, warmups = np.zeros(stages + 1, np.int64), np.empty(stages, np.int64)
    cdef Writer writer = Writer(blocks, stages, micro_batches, chunks, slices)
    for stage in range(stages):
        if v_shaped:
            warmups[stage] = writer.v_shape(stage, name == "dualpipev")
        else:
            warmups[stage] = writer.loop(name, stage)
        offsets[stage + 1] = writer.count
    return BlockTable(blocks[:writer.count], offsets, placement_of(recipe), micro_batches, slices, False), warmups


def placement_of(recipe):
    """The stage of each piece."""
    ring = tuple(range(recipe.stages))
    return ring + ring[::-1] if recipe.name in V_SHAPED else ring * recipe.chunks


cdef most_passes(str name):
    """Of one slice through one piece: F and B, or F, I and W."""
    return 3 if name in ("zero_bubble", "zbv", "dualpipev") else 2


cdef check_sizes(str name, stages, micro_batches, chunks, slices):
    if chunks != FIXED_CHUNKS.get(name, chunks):
        raise LayoutError(
            f"chunks is {chunks}, but the nearest that {name} can serve is chunks={FIXED_CHUNKS[name]};"
            " vpp, vpp2, seqpipe and zero_bubble take any number"
        )
    if slices != 1 and name != "seqpipe":
        raise LayoutError(
            f"slices is {slices}, but the nearest that {name} can serve is slices=1; seqpipe takes any number"
        )
    for argument, value in (("stages", stages), ("chunks", chunks), ("slices", slices)):
        if value > MAX_COUNT:
            raise LayoutError(f"{argument} is {value}, but the nearest within the limit is {argument}={MAX_COUNT}")
    per_micro = most_passes(name) * stages * chunks * slices
    if per_micro * micro_batches > MAX_BLOCKS:
        nearest = MAX_BLOCKS // per_micro
        way_out = f"the nearest within it is micro_batches={nearest}" if nearest else "use fewer chunks or slices"
        raise LayoutError(
            f"micro_batches is {micro_batches}, at {per_micro:,} blocks each for {name}, over the limit of"
            f" {MAX_BLOCKS:,} blocks; {way_out}"
        )


# A place in the list that a looped schedule takes one kind of block from: group, chunk, micro-batch, slice.
cdef struct Cursor:
    int group
    int group_start
    int group_stop
    int chunk
    int micro
    int slice


@cython.final
@cython.internal
cdef class Writer:
    cdef Record[::1] out
    cdef Py_ssize_t count
    cdef int stages, micro_batches, chunks, slices, stage
    # Looped schedules: the first `larger` groups of micro-batches have `large` members, and the rest `small`.
    cdef int larger, large, small
    cdef Cursor cursors[KIND_COUNT]
    # V-shaped schedules: the next micro-batch by chunk and kind, and the oldest I block that may still lack its W.
    cdef int upcoming[2][KIND_COUNT]
    cdef Py_ssize_t unweighted

    def __cinit__(self, Record[::1] out, int stages, int micro_batches, int chunks, int slices):
        self.out = out
        self.stages, self.micro_batches, self.chunks, self.slices = stages, micro_batches, chunks, slices

    cdef inline void write(self, int kind, int piece, int micro, int part) noexcept nogil:
        cdef Record* record = &self.out[self.count]
        record.micro, record.piece, record.slice, record.kind, record.fused = micro, piece, part, kind, False
        self.count += 1

    # Looped schedules: chunk c of stage s is piece c * stages + s.

    cdef int loop(self, str name, int stage) except -1:
        """Write a stage's warm-up, then forwards and backwards in turn. Return the warm-up's length."""
        cdef int groups = max(1, self.micro_batches // self.stages)
        cdef int total = self.micro_batches * self.chunks * self.slices
        cdef int later = self.stages - 1 - stage
        cdef bint split = name == "zero_bubble"
        cdef int warmup, i
        if name in ("seqpipe", "zero_bubble"):
            self.small, self.larger = self.micro_batches // groups, self.micro_batches % groups
            self.large = self.small + 1 if self.larger else self.small
        else:
            self.small, self.larger = self.stages, 1
            self.large = self.micro_batches - (groups - 1) * self.stages
        # The last stage must see the first group through all its earlier chunks before any backward can start.
        warmup = (self.chunks - 1) * self.large * self.slices + self.slices - 1 + later
        if self.chunks > 1 and name in ("vpp", "seqpipe"):
            warmup += later
        warmup = total if name == "gpipe" else min(warmup, total)

        self.stage = stage
        for i in range(KIND_COUNT):
            self.cursors[i] = Cursor(0, 0, self.large, 0, 0, 0)
        with nogil:
            for _ in range(warmup):
                self.take(FORWARD)
            for i in range(total):
                if warmup + i < total:
                    self.take(FORWARD)
                self.take(INPUT if split else BACKWARD)
                if split and i >= stage:
                    self.take(WEIGHT)
            for _ in range(min(stage, total) if split else 0):
                self.take(WEIGHT)
        return warmup

    cdef inline void take(self, int kind) noexcept nogil:
        """Write the next block of a kind. Backwards visit chunks and slices in descending order."""
        cdef Cursor* at = &self.cursors[kind]
        cdef int chunk = at.chunk if kind == FORWARD else self.chunks - 1 - at.chunk
        cdef int part = at.slice if kind == FORWARD else self.slices - 1 - at.slice
        self.write(kind, chunk * self.stages + self.stage, at.micro, part)
        at.slice += 1
        if at.slice < self.slices:
            return
        at.slice = 0
        at.micro += 1
        if at.micro < at.group_stop:
            return
        at.chunk += 1
        if at.chunk == self.chunks:
            at.chunk = 0
            at.group += 1
            at.group_start = at.group_stop
            at.group_stop += self.large if at.group < self.larger else self.small
        at.micro = at.group_start

    # V-shaped schedules: chunk 0 goes down the stages and chunk 1 comes back up. With too few micro-batches we
    # follow the order for enough of them and leave the absent ones out, which cannot add a wait.

    cdef int v_shape(self, int stage, bint dual) noexcept:
        """Write a stage's order, and return the length of its warm-up."""
        cdef Py_ssize_t first = self.count, forwards = 0
        cdef int kind
        self.stage, self.unweighted = stage, first
        for kind in range(KIND_COUNT):
            self.upcoming[0][kind] = self.upcoming[1][kind] = 0
        with nogil:
            if dual:
                self.dualpipev()
            else:
                self.zbv()
        while self.out[first + forwards].kind == FORWARD:
            forwards += 1
        return forwards - 1

    cdef bint put(self, int kind, int chunk) noexcept nogil:
        """Write a chunk's next block of a kind, unless its micro-batch is absent."""
        cdef int* upcoming = &self.upcoming[chunk][BACKWARD if kind == INPUT else kind]
        if upcoming[0] == self.micro_batches:
            return False
        self.write(kind, 2 * self.stages - 1 - self.stage if chunk else self.stage, upcoming[0], 0)
        upcoming[0] += 1
        return True

    cdef void put_split(self, int chunk) noexcept nogil:
        self.put(INPUT, chunk)
        self.put(WEIGHT, chunk)

    cdef void put_pair(self, int chunk, bint fused) noexcept nogil:
        """A forward of `chunk`, and a backward of the other chunk."""
        cdef bint forward = self.put(FORWARD, chunk)
        if self.put(BACKWARD, 1 - chunk) and forward:
            self.out[self.count - 2].fused = fused

    cdef void put_oldest_weight(self) noexcept nogil:
        cdef Record* record
        while self.unweighted < self.count:
            record = &self.out[self.unweighted]
            self.unweighted += 1
            if record.kind == INPUT:
                self.write(WEIGHT, record.piece, record.micro, 0)
                return

    cdef void zbv(self) noexcept nogil:
        cdef int earlier = self.stage, later = self.stages - 1 - self.stage
        for _ in range(2 * later + 1):
            self.put(FORWARD, 0)
        for _ in range(earlier):
            self.put(FORWARD, 1)
            self.put(FORWARD, 0)
        for _ in range(later + 1):
            self.put(FORWARD, 1)
            self.put_split(1)
        for _ in range(max(self.micro_batches, 2 * self.stages - 1) - self.stages):
            self.put(FORWARD, 0)
            self.put_split(0)
            self.put(FORWARD, 1)
            self.put_split(1)
        for _ in range(earlier):
            self.put(INPUT, 0)
            self.put(INPUT, 1)
        for _ in range(later + 1):
            self.put_split(0)
        for _ in range(earlier):
            self.put(WEIGHT, 1)
        for _ in range(earlier):
            self.put(WEIGHT, 0)

    cdef void dualpipev(self) noexcept nogil:
        cdef int earlier = self.stage, later = self.stages - 1 - self.stage, i
        for _ in range(2 * later):
            self.put(FORWARD, 0)
        for _ in range(earlier + 1):
            self.put(FORWARD, 0)
            self.put(FORWARD, 1)
        for _ in range(later):
            self.put(INPUT, 1)
            self.put_oldest_weight()
            self.put(FORWARD, 1)
        for i in range(max(self.micro_batches - 2 * self.stages, 0) + earlier + 1):
            self.put_pair(0, i > 0 or later > 0)
            self.put_pair(1, True)
        for _ in range(later):
            self.put(BACKWARD, 1)
            self.put_pair(1, True)
        for i in range(2 * earlier + 2):
            self.put(BACKWARD if i <= earlier else INPUT, 1 - i % 2)
        for _ in range(later):
            self.put_oldest_weight()
            self.put(INPUT, 0)
        for _ in range(earlier + 1):
            self.put_oldest_weight()
