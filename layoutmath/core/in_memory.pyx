"""Run a move in memory: check the source shards, then build a receiver's shard from its transfers."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from layoutmath.core.arrays cimport as_array, empty, zeros
from layoutmath.core.checks cimport MAX_DIMS, int_tuple, read_int
from layoutmath.core.indexing.geometry cimport Geometry
from layoutmath.core.indexing.shapes cimport shard_shape
from layoutmath.core.kernels.copy cimport copy_boxes
from layoutmath.core.mesh cimport position_of, rank_at
from layoutmath.core.planner.matching cimport plan_part
from layoutmath.core.transfers cimport Entry, Transfers

from collections.abc import Mapping

from layoutmath.core.kernels.reduce import reduce_arrays
from layoutmath.core.scatter import add_boxes
from layoutmath.errors import LayoutError

cnp.import_array()


cdef dict read_shards(const LayoutPair* pair, object shards):
    """`{rank: ndarray}` with every rank of the source, each of the right shape, and all of one dtype."""
    cdef const Geometry* geometry = pair.src.geometry
    cdef int64_t lengths[MAX_DIMS]
    cdef int64_t position, rank
    cdef dict checked = {}
    first = dtype = None
    if not isinstance(shards, Mapping):
        raise TypeError(f"shards must map ranks to arrays, not {type(shards).__name__}")
    for key, value in shards.items():
        rank = read_int(key, "a rank in shards", 0)
        position = position_of(&geometry.ranks, rank)
        if position < 0:
            raise LayoutError(f"shards has rank {rank}, which is not in the layout's mesh; leave it out")
        # A view of our own, whose shape no other thread can change while a copy runs.
        array = as_array(value, f"shards[{rank}]").view()
        expected = int_tuple(lengths, shard_shape(geometry, pair.src.shape, pair.ndim, position, lengths))
        if array.shape != expected:
            raise LayoutError(
                f"shards[{rank}] has shape {array.shape}, but that rank's shard of"
                f" {int_tuple(pair.src.shape, pair.ndim)} has shape {expected}"
            )
        if not checked:
            first, dtype = rank, array.dtype
        elif array.dtype != dtype:
            raise LayoutError(f"shards[{rank}] is {array.dtype}, but shards[{first}] is {dtype}; give them one dtype")
        checked[rank] = array
    if len(checked) < geometry.ranks.size:
        position = 0
        while rank_at(&geometry.ranks, position) in checked:
            position += 1
        raise LayoutError(
            f"shards is missing rank {rank_at(&geometry.ranks, position)}: it has {len(checked)} of the mesh's"
            f" {geometry.ranks.size} ranks; give every rank's shard, copies and empty ones too"
        )
    return checked


cdef cnp.ndarray assemble(const LayoutPair* pair, int64_t rank, dict sources, object dtype, str op):
    """A new shard for a rank of the target, with zeros where nothing arrives. `sources` are checked already.

    `op` reduces the terms, or is None if the source has no partial values.
    """
    cdef const Geometry* geometry = pair.dst.geometry
    cdef Transfers transfers = plan_part(pair, rank, True)
    cdef int64_t lengths[MAX_DIMS]
    cdef int ndim = shard_shape(geometry, pair.dst.shape, pair.ndim, position_of(&geometry.ranks, rank), lengths)
    cdef bint has_gaps = geometry.pads or geometry.halos or geometry.partial
    cdef Py_ssize_t i, width = 2 + 3 * transfers.loops
    cdef const int64_t* boxes
    cdef Entry entry
    PyErr_CheckSignals()
    shard = zeros(lengths, ndim, dtype) if has_gaps or pair.uneven_terms else empty(lengths, ndim, dtype)
    if pair.uneven_terms:
        return add_boxes(shard, [(sources[transfer.src], transfer._table) for transfer in transfers])
    terms = [shard]
    for i in range(transfers.count):
        entry = transfers.entries[i]
        if entry.term == len(terms):
            terms.append(zeros(lengths, ndim, dtype))
        boxes = transfers.boxes + entry.first_box * width
        copy_boxes(terms[entry.term], sources[entry.src], boxes, entry.box_count, transfers.loops)
    return shard if op is None else reduce_arrays(terms, op=op, out=shard)
