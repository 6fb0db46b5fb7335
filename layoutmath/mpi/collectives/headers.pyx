"""Headers tell a receiver what is coming. Nothing is pickled.

A header is one line: the argument's form as JSON, a tab, and the lengths of all its leaves' dims, each followed by a
space. Forms repeat even where lengths never do, so only forms are cached.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t
from libc.stdlib cimport strtoll
from libc.string cimport memcpy, strchr

from layoutmath.core.arrays cimport footprint, zeros
from layoutmath.mpi.engine.arguments cimport as_operands, devices_of, dtypes_signature
from layoutmath.mpi.engine.exchange cimport Engine, Exchange
from layoutmath.mpi.engine.steps cimport Region, Spec, direct
from layoutmath.mpi.engine.trees cimport flatten, match, names, unflatten

import numpy as np

from layoutmath.distributed.calls import Call
from layoutmath.mpi.collectives import algorithms, forms
from layoutmath.mpi.engine.steps import Vector

cnp.import_array()

cdef enum:
    USUAL_RECORD = 128  # bytes
    CACHED_FORMS = 1024

cdef struct Lengths:  # how a record starts; as much of the header follows as fits
    int64_t own
    int64_t longest  # of all the headers that its sender has

cdef object BYTE = np.dtype(np.uint8)
cdef dict encoded_forms = {}


@cython.final
cdef class Header:
    cpdef list specs(self, str name):
        cdef list entries = names(self.structure, name)
        return [Spec(entries[leaf], self.shapes[leaf], self.dtypes[leaf]) for leaf in range(len(self.shapes))]

    cpdef list outputs(self, object out, str name, object own=()):
        """The leaves of `out`. Without it, a device like the sender's for each, and if possible one of `own`."""
        if out is not None:
            return match(self.structure, out, name)
        return forms.find_devices(self.labels, own) if any(self.labels) else list(self.labels)

    cpdef object assemble(self, list leaves):
        return unflatten(self.structure, leaves)


cpdef tuple read(object x, str name):
    """An argument's header, its leaves as operands, and their devices."""
    structure, leaves = flatten(x, name)
    cdef list operands = as_operands(structure, leaves, name), devices = devices_of(leaves)
    key = structure, dtypes_signature(operands), tuple(devices)
    form = encoded_forms.get(key)
    if form is None:
        if len(encoded_forms) >= CACHED_FORMS:
            encoded_forms.clear()
        form = encoded_forms[key] = forms.encode(structure, operands, devices).decode() + "\t"
    cdef list words = [form]
    cdef cnp.ndarray array
    cdef int axis
    for operand in operands:
        array = footprint(operand)
        for axis in range(array.ndim):
            words.append(f"{array.shape[axis]} ")
    return "".join(words).encode(), operands, devices


cpdef Header decode(bytes text):
    cdef char* start = text
    cdef char* place = strchr(start, ord("\t"))
    if not place:
        raise ValueError(f"{text!r:.80} is not a header")
    cdef Header header = Header.__new__(Header)
    header.structure, ndims, header.dtypes, header.labels = forms.decode(start[:place - start])
    header.shapes = tuple([read_shape(&place, ndim) for ndim in ndims])
    return header


cdef tuple read_shape(char** place, int ndim):
    return tuple([strtoll(place[0], place, 10) for _ in range(ndim)])


def all_gather(engine, call, header):
    """Every rank's header."""
    return _share(engine, call, _all_gather_steps, None, (header,), engine.size)


def all_to_all(engine, call, headers):
    """The header that each rank has for this one."""
    return _share(engine, call, _all_to_all_steps, None, headers, engine.size)


def broadcast(engine, call, header, root):
    """The root's header."""
    return _share(engine, call, _broadcast_steps, root, (header,), 1)[0]


def _share(Engine engine not None, call, steps, root, tuple headers not None, Py_ssize_t count):
    """Send short records. If any header did not fit, which all ranks then know, do it again with longer ones.

    Within a node, the records are on their way while the consistency check is being made.
    """
    cdef int64_t needed, width = USUAL_RECORD
    cdef Exchange exchange
    cdef list tables
    while True:
        key = call, steps, root, width
        exchange = engine.cache.get(key)
        if exchange is None:
            specs = [Spec("a header", (len(headers) * width,), BYTE)], [Spec("a header", (count * width,), BYTE)]
            # A digest of its own, or a rank that is out of step could take headers for data.
            sharing = Call(call.name, (*call.fields, ("the bytes in a header", width)))
            exchange = engine.remember(key, Exchange(engine, sharing, *specs, steps(engine, width, root)))
        tables = [pack(headers, width), None]
        exchange.execute(tables)
        needed = widest(tables[1], count, width)
        if needed <= width:
            return unpack(tables[1], count, width)
        while width <= needed:
            width *= 2


cdef cnp.ndarray pack(tuple headers, int64_t width):
    cdef int64_t longest = 0, total = len(headers) * width
    cdef cnp.ndarray table = zeros(&total, 1, BYTE)
    cdef char* record = cnp.PyArray_BYTES(table)
    cdef bytes header
    for header in headers:
        longest = max(longest, len(header))
    for header in headers:
        (<Lengths*>record)[0] = Lengths(len(header), longest)
        memcpy(record + sizeof(Lengths), <char*>header, min(len(header), width - <int64_t>sizeof(Lengths)))
        record += width
    return table


cdef int64_t widest(cnp.ndarray table, Py_ssize_t count, int64_t width) noexcept:
    """The width of record that all ranks' headers fit."""
    cdef int64_t longest = 0
    cdef Py_ssize_t index
    for index in range(count):
        longest = max(longest, (<Lengths*>(cnp.PyArray_BYTES(table) + index * width)).longest)
    return sizeof(Lengths) + longest


cdef tuple unpack(cnp.ndarray table, Py_ssize_t count, int64_t width):
    cdef list headers = []
    cdef char* record = cnp.PyArray_BYTES(table)
    for _ in range(count):
        headers.append(PyBytes_FromStringAndSize(record + sizeof(Lengths), (<Lengths*>record).own))
        record += width
    return tuple(headers)


cdef list record_in(Py_ssize_t buffer, int64_t index, int64_t width):
    return [Region(buffer, index * width, width, 1)]


def _all_gather_steps(engine, width, root):
    blocks = [record_in(1, rank, width) for rank in range(engine.size)]
    return algorithms.all_gather(engine.routes, engine.rank, record_in(0, 0, width), blocks)


def _all_to_all_steps(engine, width, root):
    return algorithms.all_to_all(engine.routes, engine.rank, width)


def _broadcast_steps(engine, width, root):
    rank, sent, received = engine.rank, record_in(0, 0, width), record_in(1, 0, width)
    steps = list(algorithms.broadcast(engine.routes, rank, root, Vector(sent if rank == root else received)))
    if rank == root:
        steps.append(direct(rank, {rank: sent}, {rank: received}))
    return steps
