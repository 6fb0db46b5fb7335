"""Lists with an entry for each rank, and `all_to_all`, which takes one and gives one."""

from layoutmath.mpi.collectives.headers cimport Header, decode, read
from layoutmath.mpi.engine.exchange cimport Engine, Exchange
from layoutmath.mpi.engine.steps cimport direct, whole

from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives.headers import all_to_all as swap_headers

cdef object ALL_TO_ALL = Call("all_to_all"), DIGEST = ALL_TO_ALL.digest()


def all_to_all(Engine engine not None, x, out):
    """Exchange the headers, and return the fields of a `movement.Agreed`."""
    with engine.checking("all_to_all"):
        sent, arrays, own = read_each(x, engine.size)
    received = swap_headers(engine, ALL_TO_ALL, sent)
    with engine.checking("all_to_all"):
        coming = decode_each(received)
        inputs, sends = lay_out(decode_each(sent), "x", 0)
        outputs, receives = lay_out(coming, "out", len(inputs))
        exchange = Exchange(engine, ALL_TO_ALL, inputs, outputs, [direct(engine.rank, sends, receives)], digest=DIGEST)
        targets = outputs_of_each(coming, out, own)
    return exchange, arrays, targets, lambda _, results: assemble_each(coming, results)


cdef object entries_of(object x, str name, Py_ssize_t size):
    if not isinstance(x, (list, tuple)):
        raise TypeError(f"{name} must be a list with an entry for each rank, not {type(x).__name__}")
    if len(x) != size:
        raise LayoutError(f"{name} has length {len(x)}, but must have an entry for each of {size} ranks")
    return x


cpdef tuple read_each(object x, Py_ssize_t size):
    """The header of each entry, and the operands and the devices of all."""
    cdef list texts = [], arrays = [], devices = []
    for entry in entries_of(x, "x", size):
        text, its_arrays, its_devices = read(entry, f"x[{len(texts)}]")
        texts.append(text)
        arrays += its_arrays
        devices += its_devices
    return tuple(texts), arrays, devices


cpdef list decode_each(object texts):
    return [decode(text) for text in texts]


cpdef tuple lay_out(list headers, str name, Py_ssize_t first_buffer):
    """A buffer for every array of every rank's header, and the regions by rank."""
    cdef list specs = [], regions
    cdef dict by_rank = {}
    cdef Header header
    cdef Py_ssize_t rank
    for rank, header in enumerate(headers):
        by_rank[rank] = regions = []
        for spec in header.specs(f"{name}[{rank}]"):
            regions.append(whole(first_buffer + len(specs), spec))
            specs.append(spec)
    return specs, by_rank


cpdef list outputs_of_each(list headers, object out, object own):
    entries = [None] * len(headers) if out is None else entries_of(out, "out", len(headers))
    cdef list targets = []
    cdef Header header
    cdef Py_ssize_t rank
    for rank, header in enumerate(headers):
        if entries[rank] is None and out is not None:
            raise TypeError(f"out[{rank}] must be an array, not None")
        targets += header.outputs(entries[rank], f"out[{rank}]", own)
    return targets


cpdef list assemble_each(list headers, list arrays):
    cdef list results = []
    cdef Header header
    cdef Py_ssize_t start = 0
    for header in headers:
        results.append(header.assemble(arrays[start:start + len(header.shapes)]))
        start += len(header.shapes)
    return results
