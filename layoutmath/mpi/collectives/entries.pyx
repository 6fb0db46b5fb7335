"""The calls that must take under a microsecond, compiled from their first line."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from layoutmath.core.arrays cimport as_operand, footprint
from layoutmath.core.kernels.reduce cimport op_code
from layoutmath.mpi.collectives.prepared cimport Reshard
from layoutmath.mpi.collectives.resharding cimport Resharder
from layoutmath.mpi.engine.arguments cimport (
    as_operands,
    deliver_all,
    devices_of,
    frozen,
    is_plain_value,
    read_rank,
    signature,
    with_array,
)
from layoutmath.mpi.engine.exchange cimport Engine, Exchange
from layoutmath.mpi.engine.trees cimport flatten, match, unflatten

from layoutmath.core.checks import as_ints
from layoutmath.distributed.calls import Call
from layoutmath.errors import LayoutError
from layoutmath.mpi.collectives import reductions
from layoutmath.mpi.collectives.buckets import read_rule
from layoutmath.mpi.engine.arguments import read_axis

cnp.import_array()


def all_reduce(Engine engine, x, op, out, buckets):
    """`reduction`, with a short cut for an ndarray like one of the last call's, as in a training loop."""
    cdef Exchange exchange
    cdef list arrays
    if buckets is None and cnp.PyArray_CheckExact(x) and (out is None or cnp.PyArray_CheckExact(out)):
        engine.begin("all_reduce")
        exchange = engine.last_all_reduce
        if exchange is not None and op is engine.last_op and exchange.fits(<cnp.ndarray>x, 0):
            arrays = [x, out]
            exchange.execute(arrays)
            return arrays[1] if out is None else out
    return reduction(engine, "all_reduce", x, op, out, buckets, None, None)


cpdef reduction(Engine engine, str name, x, op, out, buckets, root, shares):
    """`all_reduce`, `reduce` to `root`, or `reduce_scatter` by the `(axis, counts, displs)` in `shares`."""
    cdef Exchange exchange = None
    cdef list leaves, arrays = None, devices = None
    cdef bint has_result = True
    engine.begin(name)
    try:
        structure, leaves = flatten(x, "x")
        for leaf in leaves:
            if is_plain_value(leaf):
                leaves = reductions.read_numbers(structure, leaves, op, engine.size)
                break
        arrays = as_operands(structure, leaves, "x")
        if name == "reduce":
            root = read_rank(root, "root", engine.size)
            has_result = root == engine.rank
        elif shares is not None:
            shares = read_shares(shares[0], shares[1], shares[2])
        rule = engine.bucket_mb[name] if buckets is None else read_rule(buckets, engine.bucket_mb, name)
        key = signature(arrays), op_code(op, "op"), structure, rule, root, shares
        exchange = engine.cache.get(key)
        if exchange is None:
            exchange = reductions.build(engine, Call(name), structure, arrays, op, rule, root=root, shares=shares)
            engine.remember(key, exchange)
        if structure is None and name == "all_reduce":
            engine.last_all_reduce, engine.last_op = exchange, op
        if shares is not None and shares[0] is None:
            structure, leaves = None, [reductions.first_array(leaves)]
        if not has_result:
            arrays += [None] * len(leaves)
        elif out is None:
            devices = devices_of(leaves)
            arrays += devices
        else:
            arrays += match(structure, out, "out")
    except Exception as error:
        engine.refuse(name, error)
    exchange.execute(arrays)
    if devices is None:
        return out if has_result else None
    return unflatten(structure, deliver_all(arrays[len(exchange.inputs):], devices))


cdef tuple read_shares(axis, counts, displs):
    return (
        None if axis is None else read_axis(axis),
        None if counts is None else as_ints(counts, "counts"),
        None if displs is None else as_ints(displs, "displs"),
    )


@cython.final
cdef class EarlierCall:
    """How a move went. `number` is that of its check, which is the same on all ranks and never comes again."""

    cdef Exchange exchange
    cdef list devices
    cdef object assemble
    cdef uint64_t number


def move(Engine engine, str name, agree_on, x, out, tuple options):
    """A collective whose receivers need not know the shapes. `agree_on(engine, x, out, *options)` exchanges headers.

    A rank whose arguments are like those of earlier calls guesses that the others' are too, and shows that call's
    number in the consistency check. If all show the same one, no header need travel.
    """
    cdef EarlierCall earlier = None
    cdef list inputs = [], outputs = [], arrays = None
    engine.begin(name)
    try:
        key = name, frozen(options), input_key(x, inputs), None if out is None else output_key(out, outputs)
        earlier = engine.cache.get(key)
    except Exception:  # `agree_on` says what is wrong, if anything is
        key = None
    if earlier is not None:
        arrays = inputs if earlier.exchange.inputs else []
        if earlier.exchange.outputs:
            arrays += earlier.devices if out is None else outputs
    if earlier is None or not earlier.exchange.guess(arrays, earlier.number):
        earlier = EarlierCall()
        earlier.exchange, inputs, outputs, earlier.assemble = agree_on(engine, x, out, *options)
        earlier.devices = outputs if out is None else None
        arrays = inputs + outputs
        earlier.exchange.execute(arrays)
        earlier.number = engine.transport.call
        if key is not None:
            engine.remember_if_repeated(key, earlier)
    if earlier.assemble is None:
        return None
    if out is not None:
        return out
    return earlier.assemble(x, deliver_all(arrays[len(earlier.exchange.inputs):], earlier.devices))


cdef object input_key(x, list operands):
    """What is equal for arguments with the same tree, shapes, dtypes and devices. It appends their operands."""
    if cnp.PyArray_CheckExact(x):
        operands.append(x)
        return with_array(0, <cnp.ndarray>x)
    structure, leaves = flatten(x, "x")
    operands += as_operands(None, leaves, "x")
    return structure, signature(operands), tuple(devices_of(leaves))


cdef object output_key(out, list leaves):
    """Likewise, but it appends the leaves as they are, since the exchange must see that it can write to them."""
    if cnp.PyArray_CheckExact(out):
        return input_key(out, leaves)
    structure, own = flatten(out, "out")
    leaves += own
    return structure, signature([as_operand(leaf, "out", False) for leaf in leaves])


def reshard(Engine engine, local, out, shape, dtype, src, dst, op, over, axes):
    cdef Reshard found
    engine.begin("reshard")
    try:
        if dtype is None and local is None:
            raise LayoutError("local is None, so the dtype is unknown; pass dtype= on ranks outside the mesh of src")
        if dtype is None:
            dtype = footprint(as_operand(local, "local", False)).descr
        found = find_reshard(engine, shape, (dtype, src, dst, op, over, axes))
    except Exception as error:
        engine.refuse("reshard", error)
    return found.run(local, out)


def prepare(Engine engine, shape, dtype, src, dst, op, over, axes):
    cdef Reshard found
    with engine.checking("prepare"):
        found = find_reshard(engine, shape, (dtype, src, dst, op, over, axes))
    engine.check(found.exchange.call._replace(name="prepare"))
    return found


cdef Reshard find_reshard(Engine engine, shape, tuple options):
    """The options are checked once for all shapes: the cache goes by how they were spelled."""
    cdef Resharder resharder
    try:
        key = frozen(options)
    except TypeError:
        resharder = Resharder(engine, *options)
    else:
        resharder = engine.cache.get(key) or engine.remember(key, Resharder(engine, *options))
    shape = as_ints(shape, "shape")
    key = resharder, shape
    return engine.cache.get(key) or engine.remember_if_repeated(key, resharder.plan(engine, shape))
