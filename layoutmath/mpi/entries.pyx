"""The calls that must take under a microsecond, compiled from their first line."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from layoutmath.core.arrays cimport as_array, like
from layoutmath.core.kernels.reduce cimport op_code, reduction_of
from layoutmath.mpi.arguments cimport as_arrays, flatten, frozen, match, outline, read_rank, rebuild, signature
from layoutmath.mpi.exchange cimport Engine, Exchange

from functools import partial

from layoutmath.core.checks import as_ints
from layoutmath.mpi import reductions
from layoutmath.mpi.arguments import names, read_axis
from layoutmath.mpi.buckets import read_rule
from layoutmath.mpi.calls import Call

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
    return reduction(engine, "all_reduce", x, op, out, buckets, None)


cpdef reduction(Engine engine, str name, x, op, out, buckets, target):
    """`all_reduce`, `reduce` to the root `target`, or `reduce_scatter` by the `(axis, counts, displs)` in `target`."""
    cdef Exchange exchange = None
    cdef list values = None, arrays = None
    cdef Py_ssize_t index
    cdef bint has_result = True
    engine.begin(name)
    try:
        form, values = flatten(x, "x")
        arrays = as_arrays(form, values, "x")
        if name == "reduce":
            target = read_rank(target, "root", engine.size)
            has_result = target == engine.rank
        elif target is not None:
            target = read_shares(target[0], target[1], target[2])
        rule = engine.bucket_mb[name] if buckets is None else read_rule(buckets, engine.bucket_mb, name)
        key = signature(arrays), op_code(op, "op"), form, rule, target
        exchange = engine.cache.get(key)
        if exchange is None:
            for array, entry in zip(arrays, names(form, "x")):
                reduction_of(array.dtype, op_code(op, "op"), entry)
            exchange = engine.remember(key, reductions.build(engine, Call(name), form, arrays, op, rule, target))
        if form is None and target is None:
            engine.last_all_reduce, engine.last_op = exchange, op
        arrays += match(form, out if has_result else None, "out")
    except Exception as error:
        engine.refuse(name, error)
    exchange.execute(arrays)
    if out is not None or not has_result:
        return out if has_result else None
    for index in range(len(values)):
        values[index] = like(arrays[len(values) + index], values[index])
    return rebuild(form, values)


cdef tuple read_shares(axis, counts, displs):
    return (
        read_axis(axis),
        None if counts is None else as_ints(counts, "counts"),
        None if displs is None else as_ints(displs, "displs"),
    )


def check_reduction(dtype, op, str op_name, str name):
    """Refuse an `op` that is unknown, or that means nothing for `dtype`."""
    reduction_of(dtype, op_code(op, op_name), name)


@cython.final
cdef class Precedent:
    """How a move went. `number` is that of its vote, which is the same on all ranks and never comes again."""

    cdef Exchange exchange
    cdef object dress
    cdef uint64_t number


def move(Engine engine, str name, agree_on, x, out, tuple options):
    """A collective whose receivers need not know the shapes. `agree_on(engine, x, out, *options)` exchanges headers.

    A rank whose arguments are like those of an earlier call guesses that the others' are too, and votes for repeating
    that call. If all vote for the same one, no header need travel.
    """
    cdef Precedent precedent = None
    cdef list inputs = [], outputs = [], arrays = None
    engine.begin(name)
    try:
        key = name, frozen(options), outline(x, inputs, 2), outline(out, outputs, 2)
        inputs = as_arrays(None, inputs, "x")
        key = key, signature(inputs), signature(as_arrays(None, outputs, "out"))
        precedent = engine.cache.get(key)
    except Exception:  # `agree_on` says what is wrong, if anything is
        key = None
    if precedent is not None:
        arrays = inputs if precedent.exchange.inputs else []
        arrays += outputs if outputs and precedent.exchange.outputs else [None] * len(precedent.exchange.outputs)
    if precedent is None or not precedent.exchange.guess(arrays, precedent.number):
        precedent = Precedent()
        precedent.exchange, arrays, precedent.dress = agree_on(engine, x, out, *options)
        precedent.exchange.execute(arrays)
        precedent.number = engine.transport.call
        if key is not None:
            engine.remember(key, precedent)
    if precedent.dress is None:
        return None
    return precedent.dress(x, arrays[len(precedent.exchange.inputs):]) if out is None else out


def reshard(Engine engine, look_up, local, out, tuple options):
    """`look_up(engine, local, *options)` checks the options and gives their `Reshard`, the first time."""
    cdef Reshard found = None
    engine.begin("reshard")
    try:
        key = frozen(options), None if local is None else as_array(local, "local").descr, local is None
        found = engine.cache.get(key)
    except Exception:  # `look_up` says what is wrong, if anything is
        key = None
    if found is None:
        found = look_up(engine, local, *options)
        if key is not None:
            engine.remember(key, found)
    return found.run(local, out)


@cython.final
cdef class Reshard:
    """A reshard that `Communicator.prepare` has checked and planned. All ranks call it together, any number of times.

    `move(local, out=None, async_op=False)` takes and returns what `Communicator.reshard` does.

    >>> import numpy as np, layoutmath as lm
    >>> from layoutmath.mpi import Communicator
    >>> mesh = lm.Mesh({"tp": 1})
    >>> move = Communicator().prepare((2, 3), "int64", lm.Layout(mesh, ("tp",)), lm.Layout(mesh, (None, "tp")))
    >>> move.src_shape, move.dst_shape
    ((2, 3), (2, 3))
    >>> move(np.arange(6).reshape(2, 3))
    array([[0, 1, 2],
           [3, 4, 5]])
    """

    cdef Exchange exchange
    cdef object model  # the kind of array to return where there is no input to go by

    def __cinit__(self, Exchange exchange not None, model):
        self.exchange, self.model = exchange, model

    @property
    def src_shape(self):
        """The shape of this rank's input, or None if it is outside the source's mesh."""
        return getattr(self.exchange.inputs[0], "shape", None)

    @property
    def dst_shape(self):
        """The shape of this rank's result, or None if it is outside the target's mesh."""
        return getattr(self.exchange.outputs[0], "shape", None)

    def __call__(self, local, *, out=None, async_op=False):
        if async_op:
            return self.exchange.engine.submit(partial(self, local, out=out))
        return self.run(local, out)

    cdef object run(self, local, out):
        cdef list arrays = [local, out]
        self.exchange.engine.begin(self.exchange.name)
        self.exchange.execute(arrays)
        if out is not None or arrays[1] is None:
            return out
        return like(arrays[1], self.model if local is None else local)
