"""Run programs on users' arrays, so that whatever one rank refuses, all ranks raise.

Every collective has the same outline:

    with engine.checking(name):      # this rank's arguments; nothing in here communicates
        exchange = ...               # from the cache, or built from steps
    exchange.run(inputs, outputs)    # the arrays, then the consistency check, then the data

A rank may open a call with a guess at what the others are doing (see `entries.move`), and flags its digest as one. A
check that fails with a guess in it is made again, and then nobody guesses.
"""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport qsort

from layoutmath.core.arrays cimport ByteRange, allocate_on, as_operand, byte_range, empty, footprint
from layoutmath.core.kernels.cast cimport find_cast
from layoutmath.core.kernels.copy cimport view_of, view_of_buffer
from layoutmath.mpi.engine.arguments cimport is_simple
from layoutmath.mpi.engine.cursors cimport BOUNCE
from layoutmath.mpi.engine.program cimport Program
from layoutmath.mpi.engine.steps cimport Spec
from layoutmath.mpi.engine.transport cimport AGREED, GUESS_FLAG, REFUSAL, WRONG_GUESS

import numpy as np

from layoutmath.core.libraries.base import Device
from layoutmath.distributed.background import CallQueue
from layoutmath.distributed.calls import Refusal, name_ranks
from layoutmath.errors import LayoutError
from layoutmath.mpi.engine.overlaps import check_aliases, separate
from layoutmath.mpi.engine.staging import DeviceStaging
from layoutmath.mpi.engine.steps import STEP_STAGING
from layoutmath.mpi.engine.waiting import abandoned, require_threads

cnp.import_array()

cdef enum:
    CACHE_SIZE = 1024  # keys
    SEEN_SIZE = 8 * CACHE_SIZE  # hashes


@cython.final
cdef class Engine:
    """A communicator's state. `topology` is the real nodes, and `routes` the groups of ranks that share a window.

    `connect()` gives the routes and the transport, on first use. `explain(engine, call or refusal)` gives the
    exception for a check that failed.
    """

    def __cinit__(self, comm, topology, int64_t message_bytes, dict bucket_mb, connect, explain):
        self.comm, self.topology, self.message_bytes, self.bucket_mb = comm, topology, message_bytes, bucket_mb
        self.connect, self.explain = connect, explain
        self.rank, self.size = comm.rank, comm.size
        self.cache, self.seen = {}, set()
        self.workspace = np.empty(0, np.uint8)
        self.queue = CallQueue()

    cpdef int begin(self, str name) except -1:
        """Take this call's turn, after those that were started with `async_op`."""
        if self.ever_async:
            self.queue.drain()
        if self.unusable is not None:
            raise LayoutError(f"{name}: {self.unusable}")
        if self.busy:
            raise LayoutError(f"{name}: another thread is using this communicator; give each thread its own")
        if self.transport is None:
            self.busy = True
            self.calls_begun += 1
            try:
                self.routes, self.transport = self.connect(name)
            except BaseException as error:
                self.cut_short(name, error)
                raise
            finally:
                self.busy = False
        return 0

    cpdef object checking(self, str name):
        """A context for reading the arguments of the call `name`. An exception in it is raised on all ranks."""
        self.begin(name)
        return Checking(self, name)

    def refuse(self, str name, error):
        """Fail the check that the other ranks are making, and raise what they raise."""
        self.begin(name)
        self.run(Program((), 0, self.routes, self.rank, 0, 0), REFUSAL, name, [])
        cause = None if isinstance(error, (LayoutError, TypeError)) else error
        raise self.explain(self, Refusal(name, error)) from cause

    def check(self, call):
        """Return once all ranks have made this call, or raise if they have not."""
        self.begin(call.name)
        exchange = self.cache.get(call) or self.remember(call, Exchange(self, call, (), (), ()))
        exchange.run((), ())

    def remember(self, key, value):
        if len(self.cache) >= CACHE_SIZE and key not in self.cache:
            del self.cache[next(iter(self.cache))]
        self.cache[key] = value
        return value

    cpdef object remember_if_repeated(self, object key, object value):
        """`remember`, from the second time on. Sizes that never come again would only push out those that do."""
        sign = hash(key)
        if sign in self.seen or key in self.cache:
            return self.remember(key, value)
        if len(self.seen) >= SEEN_SIZE:
            self.seen.clear()
        self.seen.add(sign)
        return value

    def forget(self):
        self.cache, self.last_all_reduce = {}, None

    def call(self, async_op, function, *arguments):
        """`function(self, *arguments)`, or with `async_op` a handle for it."""
        arguments = (self,) + arguments
        return self.submit(function, *arguments) if async_op else function(*arguments)

    def submit(self, function, *arguments):
        """Start `function(*arguments)` in the background, and return its handle."""
        require_threads()
        self.ever_async = True
        return self.queue.submit(function, arguments)

    def cut_short(self, str name, error):
        abandoned.append(self.comm)  # the other ranks may send to it at any time
        self.unusable = (
            f"an earlier {name} was cut short by {type(error).__name__}, so this communicator's ranks are out of step; "
            "end the job, or make a new Communicator on all ranks"
        )

    def close(self):
        """Let go of MPI's communicator, the window and the buffers, once the calls in flight are done."""
        self.queue.drain()
        if self.busy:
            raise LayoutError("free: a collective is still waiting, on another thread or under this signal handler")
        self.unusable = "this communicator has been freed"
        self.comm = self.connect = self.transport = self.workspace = None
        self.forget()

    cdef bint run(self, Program program, uint64_t digest, str name, list arrays) except -1:
        """Whether all ranks agreed, and so the program has run."""
        cdef int outcome
        cdef char* workspace
        cdef Py_ssize_t index
        self.begin(name)  # again: reading the arguments may have let another thread in
        self.busy = True
        self.calls_begun += 1
        try:
            staging = None
            for index in range(len(arrays)):
                operand = arrays[index]
                if cnp.PyArray_CheckExact(operand):
                    program.views[index] = view_of(<cnp.ndarray>operand)
                    program.conversions[index].staging = NULL
                elif operand is not None:
                    staging = staging or DeviceStaging(arrays, program.cursor_count)
                    program.views[index] = view_of_buffer(NULL, operand.dtype.itemsize)
                    program.conversions[index].staging = <PyObject*>staging
            if self.workspace.shape[0] < program.workspace_bytes():
                self.workspace = np.empty(program.workspace_bytes(), np.uint8)
            workspace = cnp.PyArray_BYTES(self.workspace)
            with nogil:
                outcome = program.run(self.transport, digest, workspace)
                if outcome == WRONG_GUESS and not digest & GUESS_FLAG:
                    self.calls_begun += 1
                    outcome = program.run(self.transport, digest, workspace)
            return outcome == AGREED
        except BaseException as error:
            self.cut_short(name, error)
            if self.transport.requests:
                abandoned.append((self, self.transport, self.workspace, arrays))
            if isinstance(error, TimeoutError) and not error.args:
                awaited = name_ranks(program.awaited(self.transport))
                if len(self.routes.nodes) > 1:
                    awaited += ", or for a rank further on"
                error.args = (f"{name} on rank {self.rank} has waited {self.transport.timeout:g} s for {awaited}",)
            raise
        finally:
            self.busy = False


@cython.final
cdef class Checking:
    cdef Engine engine
    cdef str name

    def __cinit__(self, Engine engine, str name):
        self.engine, self.name = engine, name

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        if isinstance(error, Exception):
            self.engine.refuse(self.name, error)
        elif error is not None:
            self.engine.cut_short(self.name, error)


@cython.final
cdef class Exchange:
    """One rank's part in `call`, ready to run on any arrays that fit the Specs in `inputs` and `outputs`.

    `steps` number the buffers inputs first. With `in_place`, they are right even if each output is the input of
    the same position. `epilogue(arrays, scratch)`, if it is set, runs after the steps. `digest` is what the check
    compares, for a caller that has a quicker way to one than `call.digest()`.
    """

    def __cinit__(
        self, Engine engine not None, call, inputs, outputs, steps, bint in_place=False, staging=STEP_STAGING,
        digest=None,
    ):
        self.engine, self.call, self.name = engine, call, call.name
        self.digest = call.digest() if digest is None else digest
        self.inputs, self.outputs, self.in_place = tuple(inputs), tuple(outputs), in_place
        cdef tuple specs = self.inputs + self.outputs
        self.dtypes = [(<Spec>spec).dtype if type(spec) is Spec else None for spec in specs]
        self.program = Program(steps, len(specs), engine.routes, engine.rank, engine.message_bytes, staging)
        self.buffers = <Buffer*>self.program.allocate(len(specs), sizeof(Buffer))
        self.sorted_extents = <ByteRange*>self.program.allocate(len(self.outputs), sizeof(ByteRange))
        cdef Py_ssize_t index
        for index in range(len(specs)):
            if type(specs[index]) is Spec:
                self.describe_buffer(index, <Spec>specs[index])
            else:
                self.buffers[index].ndim = -1

    cdef int describe_buffer(self, Py_ssize_t index, Spec spec) except -1:
        cdef Buffer* buffer = &self.buffers[index]
        cdef int64_t* shape = <int64_t*>self.program.allocate(len(spec.shape), sizeof(int64_t))
        cdef int axis
        buffer.shape, buffer.ndim, buffer.nbytes = shape, len(spec.shape), (<cnp.dtype>spec.dtype).itemsize
        for axis in range(buffer.ndim):
            shape[axis] = spec.shape[axis]
            buffer.nbytes *= <size_t>shape[axis]
        if spec.wire_dtype is not None:
            self.set_casts(index, spec.dtype, spec.wire_dtype)
        return 0

    cdef int set_casts(self, Py_ssize_t index, stored, wire) except -1:
        """An output may be read too, to pass on what was reduced into it. That is never so for a float8."""
        self.program.conversions[index].casts = True
        if index >= len(self.inputs):
            self.program.conversions[index].store = find_cast(stored, wire)
        if index < len(self.inputs) or wire.itemsize > 1:
            self.program.conversions[index].load = find_cast(wire, stored)
        return 0

    def run(self, inputs, outputs):
        """Run, and return the outputs as operands. For None or a `Device` one is made, if this rank has one."""
        cdef list arrays = [*inputs, *outputs]
        self.engine.begin(self.name)
        self.execute(arrays)
        return arrays[len(self.inputs):]

    cdef int execute(self, list arrays) except -1:
        """`run`, after `engine.begin`, on one list of all buffers. Each output in it is replaced by its operand."""
        cdef list aliases = None
        try:
            aliases = self.bind(arrays)
        except Exception as error:
            self.engine.refuse(self.name, error)
        if not self.engine.run(self.program, self.digest, self.name, arrays):
            raise self.engine.explain(self.engine, self.call)
        if self.epilogue is not None:
            self.epilogue(arrays, self.engine.workspace[2 * BOUNCE:])
        if aliases:
            check_aliases(aliases, arrays)
        return 0

    cdef bint guess(self, list arrays, uint64_t number) except -1:
        """`execute` if all ranks guess this `number`, and return whether they did. It is no error if not."""
        cdef list aliases
        try:
            aliases = self.bind(arrays)
        except Exception:
            return False
        if not self.engine.run(self.program, 2 * number + GUESS_FLAG, self.name, arrays):
            return False
        if aliases:
            check_aliases(aliases, arrays)
        return True

    cdef list bind(self, list arrays):
        """Check and allocate the arrays. Returns what `separate` does, if it ran."""
        cdef Py_ssize_t index, first_output = len(self.inputs)
        cdef bint any_given = False
        cdef Buffer* buffer
        cdef list aliases = None
        if len(arrays) != first_output + len(self.outputs):
            raise ValueError(f"this exchange takes {first_output} inputs and {len(self.outputs)} outputs")
        if self.apart and self.is_as_before(arrays):
            return None
        for index in range(len(arrays)):
            value, buffer = arrays[index], &self.buffers[index]
            if buffer.ndim < 0:
                if value is not None and type(value) is not Device:
                    raise LayoutError((self.inputs + self.outputs)[index].error)
                arrays[index] = None
            elif index >= first_output and value is None:
                arrays[index] = empty(buffer.shape, buffer.ndim, self.dtypes[index])
            elif index >= first_output and type(value) is Device:
                arrays[index] = allocate_on(value, self.outputs[index - first_output].shape, self.dtypes[index])
            else:
                arrays[index] = self.accept(value, index)
                any_given |= index >= first_output
        if any_given and self.may_overlap(arrays):
            aliases = self.pull_apart(arrays)
        return aliases

    cdef bint is_as_before(self, list arrays) noexcept:
        """Whether the arrays are plainly right, and fill the very memory that was last found to be apart."""
        cdef Py_ssize_t index, first_output = len(self.inputs)
        cdef const Buffer* buffer
        for index in range(len(arrays)):
            value, buffer = arrays[index], &self.buffers[index]
            if buffer.ndim < 0 or value is None:
                if buffer.ndim >= 0 or value is not None:
                    return False
            elif self.in_place and index < first_output and value is arrays[first_output + index]:
                continue
            elif not (
                cnp.PyArray_CheckExact(value)
                and <size_t>cnp.PyArray_DATA(<cnp.ndarray>value) == buffer.extent.start
                and buffer.extent.stop - buffer.extent.start == buffer.nbytes
                and self.fits(<cnp.ndarray>value, index)
                and (index < first_output or cnp.PyArray_ISWRITEABLE(<cnp.ndarray>value))
            ):
                return False
        return True

    cdef bint fits(self, cnp.ndarray array, Py_ssize_t index) noexcept:
        """Whether an array is plainly right for a buffer. If not, it may still be."""
        cdef cnp.dtype dtype = <cnp.dtype>self.dtypes[index]
        return (
            (array.descr is dtype or array.descr.type_num == dtype.type_num and both_simple(array.descr, dtype))
            and has_shape(array, &self.buffers[index])
            and cnp.PyArray_IS_C_CONTIGUOUS(array)
        )

    cdef object accept(self, object value, Py_ssize_t index):
        cdef bint writing = index >= len(self.inputs)
        cdef const Buffer* buffer = &self.buffers[index]
        cdef cnp.dtype dtype = <cnp.dtype>self.dtypes[index]
        cdef cnp.ndarray array
        if cnp.PyArray_CheckExact(value) and self.fits(<cnp.ndarray>value, index):
            if not writing or cnp.PyArray_ISWRITEABLE(<cnp.ndarray>value):
                return <cnp.ndarray>value

        spec = self.outputs[index - len(self.inputs)] if writing else self.inputs[index]
        if value is None:
            raise LayoutError(f"{spec.name} is None, but must be {dtype} of shape {spec.shape}")
        operand = as_operand(value, spec.name, writing)
        array = footprint(operand)
        if array.descr != dtype or not has_shape(array, buffer):
            raise LayoutError(
                f"{spec.name} is {array.descr} of shape {(<object>array).shape}, "
                f"but must be {dtype} of shape {spec.shape}"
            )
        if operand is not array:
            return operand
        return array.view()  # the program borrows its strides, which nobody else must be able to change

    cdef bint may_overlap(self, list arrays) except -1:
        """Whether an output's addresses meet another array's, not counting an input that it may replace in place."""
        cdef Py_ssize_t index, count = 0, first_output = len(self.inputs)
        cdef ByteRange extent
        for index in range(len(arrays)):
            if self.buffers[index].ndim < 0:
                continue
            if self.in_place and index < first_output and is_same(arrays[index], arrays[first_output + index]):
                extent = ByteRange(0, 0)
            else:
                extent = byte_range(footprint(arrays[index]))
            self.apart &= extent.start == self.buffers[index].extent.start
            self.apart &= extent.stop == self.buffers[index].extent.stop
            self.buffers[index].extent = extent
            if index >= first_output and extent.stop > extent.start:
                self.sorted_extents[count] = extent
                count += 1
        if self.apart:
            return False
        if count > 1:
            qsort(self.sorted_extents, count, sizeof(ByteRange), by_start)
        for index in range(1, count):
            if self.sorted_extents[index].start < self.sorted_extents[index - 1].stop:
                return True
        for index in range(first_output):
            if meets_any(self.buffers[index].extent, self.sorted_extents, count):
                return True
        self.apart = True
        return False

    cdef list pull_apart(self, list arrays):
        cdef Py_ssize_t index
        extents = [(self.buffers[index].extent.start, self.buffers[index].extent.stop) for index in range(len(arrays))]
        return separate(arrays, extents, self.inputs, self.outputs)


cdef inline bint both_simple(cnp.dtype a, cnp.dtype b) noexcept:
    return is_simple(a) and is_simple(b)


cdef inline bint has_shape(cnp.ndarray array, const Buffer* buffer) noexcept:
    cdef int axis
    if array.ndim != buffer.ndim:
        return False
    for axis in range(buffer.ndim):
        if array.shape[axis] != buffer.shape[axis]:
            return False
    return True


cdef inline bint is_same(object first, object second) except -1:
    """Whether two arrays of one shape and dtype, of which the second may be None, have each element in one place."""
    if first is second or second is None:
        return first is second
    cdef cnp.ndarray a = footprint(first), b = footprint(second)
    cdef int axis
    for axis in range(a.ndim):
        if a.shape[axis] > 1 and a.strides[axis] != b.strides[axis]:
            return False
    return cnp.PyArray_DATA(a) == cnp.PyArray_DATA(b)


cdef int by_start(const void* a, const void* b) noexcept nogil:
    return ((<ByteRange*>a).start > (<ByteRange*>b).start) - ((<ByteRange*>a).start < (<ByteRange*>b).start)


cdef bint meets_any(ByteRange extent, const ByteRange* others, Py_ssize_t count) noexcept:
    """`others` are sorted and apart."""
    cdef Py_ssize_t middle, low = 0, high = count
    while low < high:
        middle = (low + high) // 2
        if others[middle].stop <= extent.start:
            low = middle + 1
        else:
            high = middle
    return low < count and others[low].start < extent.stop
