"""Steps, compiled to C structs, and the one loop that runs them without the GIL."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from layoutmath.core.kernels.copy cimport CACHED, DST_SIDE, SRC_SIDE, View, box_middle, stores_for, view_of_buffer
from layoutmath.core.kernels.reduce cimport accumulate, begin, finish, op_code, reduce_terms, reduction_of
from layoutmath.mpi.engine cimport steps
from layoutmath.mpi.engine.cursors cimport (
    BOUNCE,
    Conversion,
    PackCursor,
    Region,
    borrow,
    copy_some,
    rewind,
    stretch,
    transfer,
)
from layoutmath.mpi.engine.transport cimport AGREED, Link, Transport

from functools import partial

from layoutmath.mpi.engine.steps import IN_FLIGHT, SCRATCH, message_size, split_step

cnp.import_array()

cdef Py_ssize_t scratch_buffer = SCRATCH

cdef enum:
    LOCAL_TURN = 1 << 16  # bytes that a rank copies to itself before it looks at its links again


@cython.final
cdef class Program:
    """The steps in `parts` on `buffers` arrays, for the rank `rank` of a transport with this `topology`.

    Nothing is checked here: the regions must lie inside the arrays that are bound to `views`.
    """

    def __cinit__(self, parts, Py_ssize_t buffers, topology, int rank, int64_t message_limit, int64_t staging_limit):
        self.held = []
        self.buffer_count = buffers
        self.views = <View*>self.allocate(buffers + 1, sizeof(View))
        self.conversions = <Conversion*>self.allocate(buffers + 1, sizeof(Conversion))

        cdef list waves = split_steps(parts, topology, rank, message_limit, staging_limit)
        cdef tuple node_of = topology.node_of
        cdef steps.Step step
        cdef Wave* wave
        cdef Task* task
        cdef int64_t staged, message, largest_item = 0
        cdef Py_ssize_t i, links, most_tasks = 0, most_links = 0
        self.waves = <Wave*>self.allocate(len(waves), sizeof(Wave))
        for step, message in waves:
            wave = &self.waves[self.wave_count]
            wave.tasks = task = <Task*>self.allocate(len(step.sends) + len(step.receives), sizeof(Task))
            wave.message, wave.lockstep = message, step.lockstep
            for send in step.sends:
                task += self.compile_send(task, send, &largest_item)
            wave.send_count = task - wave.tasks
            for receive in step.receives:
                task += self.compile_receive(wave, task, receive, rank, &largest_item)
            wave.task_count = task - wave.tasks
            self.wave_count += wave.task_count > 0

            staged = links = 0
            while task > wave.tasks:
                task -= 1
                links += task.peer_count
                for i in range(task.peer_count):
                    staged += staging_for(node_of, rank, message, task.peers[i], task.size)
            self.staging = max(self.staging, staged)
            most_tasks, most_links = max(most_tasks, wave.task_count), max(most_links, links)

        self.cursor_count = 2 * most_tasks
        self.links = <Link*>self.allocate(most_links, sizeof(Link))
        self.operands = <const void**>self.allocate(most_links + 1, sizeof(void*))
        self.progress = <Progress*>self.allocate(most_tasks, sizeof(Progress))
        cdef char* carry = <char*>self.allocate(2 * most_tasks, largest_item)
        for i in range(most_tasks):
            self.progress[i].cursor.views = self.progress[i].own.views = self.views
            self.progress[i].cursor.conversions = self.progress[i].own.conversions = self.conversions
            self.progress[i].cursor.carry = carry + 2 * i * largest_item
            self.progress[i].own.carry = carry + (2 * i + 1) * largest_item
            self.progress[i].own.side = SRC_SIDE

    def __dealloc__(self):
        cdef Block* block
        while self.blocks:
            block, self.blocks = self.blocks, self.blocks.previous
            PyMem_Free(block)

    cdef void* allocate(self, Py_ssize_t count, Py_ssize_t size) except NULL:
        """Zeroed memory that lives as long as the program."""
        cdef Block* block = <Block*>PyMem_Calloc(1, sizeof(Block) + count * size)
        if not block:
            raise MemoryError
        block.previous, self.blocks = self.blocks, block
        return block + 1

    cdef const Region* compile_regions(self, object regions, int64_t* largest_item, Wave* writer) except NULL:
        """`writer` is the wave that writes them, or NULL if they are read."""
        cdef Region* first = <Region*>self.allocate(len(regions), sizeof(Region))
        cdef Region* region = first
        cdef steps.Region source
        cdef cnp.ndarray table
        for source in regions:
            if not source.size or not source.itemsize:
                continue
            self.held.append(source)
            region.buffer, region.start = source.buffer, source.start
            region.size, region.itemsize = source.size, source.itemsize
            region.source = <PyObject*>source
            largest_item[0] = max(largest_item[0], region.itemsize)
            if source.buffer == scratch_buffer:
                region.buffer = self.buffer_count
                self.scratch = max(self.scratch, (region.start + region.size) * region.itemsize)
            if source.boxes is not None:
                table = cnp.PyArray_GETCONTIGUOUS(source.boxes)
                self.held.append(table)
                region.boxes = <const int64_t*>cnp.PyArray_DATA(table)
                region.box_count, region.loops = table.shape[0], table.shape[1] // 3
            if writer:
                writer.written += region.size * region.itemsize
                if not writer.largest or region.size > writer.largest.size:
                    writer.largest = region
            region += 1
        return first

    cdef int compile_send(self, Task* task, steps.Send send, int64_t* largest_item) except -1:
        """Returns whether the stream has any bytes, and so has taken the task."""
        task.size = steps.count_bytes(send.regions)
        if not task.size:
            return False
        cdef int* peers = <int*>self.allocate(1, sizeof(int))
        peers[0] = send.peer
        task.action, task.peers, task.peer_count, task.own_place = SEND, peers, 1, -1
        task.regions = self.compile_regions(send.regions, largest_item, NULL)
        return True

    cdef int compile_receive(
        self, Wave* wave, Task* task, steps.Receive receive, int rank, int64_t* largest_item
    ) except -1:
        """Likewise."""
        task.size = steps.count_bytes(receive.regions)
        if not task.size:
            return False
        cdef int* peers = <int*>self.allocate(len(receive.peers), sizeof(int))
        cdef int peer
        task.regions = self.compile_regions(receive.regions, largest_item, NULL if receive.stays else wave)
        task.peers, task.own_place = peers, -1
        for peer in receive.peers:
            if peer == rank:
                task.own, task.own_place = self.compile_regions(receive.own, largest_item, NULL), task.peer_count
            else:
                peers[task.peer_count] = peer
                task.peer_count += 1
        if receive.reducer is None:
            task.action = RECEIVE if task.peer_count else COPY if task.own else ZERO
            task.stays = receive.stays
        else:
            dtype, op, task.divisor, part = receive.reducer
            task.how = reduction_of(dtype, op_code(op, "op"), "the array")
            task.action = WIDEN if part == "widen" else NARROW if part == "narrow" else REDUCE
            task.size = task.size // result_size(task) * operand_size(task)
        return True

    cdef int64_t workspace_bytes(self) noexcept:
        """Two bounce buffers, the scratch, and the staging for messages."""
        return 2 * BOUNCE + self.scratch + self.staging

    cdef int run(self, Transport transport, uint64_t digest, char* workspace) except -1 nogil:
        """Make the consistency check, and return its outcome. Only if all ranks agree is any array written."""
        cdef Py_ssize_t index
        self.current, self.workspace = NULL, workspace
        self.views[self.buffer_count] = view_of_buffer(workspace + 2 * BOUNCE, 1)
        transport.open_check(digest)
        if self.wave_count:
            self.start(transport, self.waves)
            for index in range(self.waves.send_count):
                if self.links[index].ring:
                    self.advance(transport, self.waves, index)
        cdef int outcome = transport.finish_check()
        if outcome != AGREED:
            return outcome
        for index in range(self.wave_count):
            self.current = &self.waves[index]
            if index:
                self.start(transport, self.current)
            self.pump(transport, self.current)
        return AGREED

    cdef void start(self, Transport transport, const Wave* wave) noexcept nogil:
        cdef Link* link = self.links
        cdef char* staging = self.workspace + 2 * BOUNCE + self.scratch
        cdef const Task* task
        cdef Progress* progress
        cdef int index, i
        if wave.largest:
            self.stores = stores_for(&self.views[wave.largest.buffer], middle_of(wave.largest), wave.written)
        for index in range(wave.task_count):
            task, progress = &wave.tasks[index], &self.progress[index]
            rewind(&progress.cursor, task.regions)
            rewind(&progress.own, task.own)
            progress.cursor.side = SRC_SIDE if task.action == SEND else DST_SIDE
            progress.links, progress.left = link, task.size
            if task.stays and same_memory(&self.views[task.own.buffer], &self.views[task.regions.buffer]):
                progress.left = 0
            for i in range(task.peer_count):
                transport.connect(link, task.peers[i], task.action == SEND, task.size)
                if not link.ring:
                    link.message, link.staging = wave.message, staging
                    staging += min(task.size, 2 * wave.message)
                link += 1

    cdef int pump(self, Transport transport, const Wave* wave) except -1 nogil:
        """Give each task a turn until all are done. A rank's copy to itself fills the time that it would wait."""
        cdef bint moved, unfinished = True
        cdef int index, copy
        transport.spins = 0
        while unfinished:
            moved = unfinished = False
            copy = -1
            for index in range(wave.task_count):
                if self.progress[index].left:
                    if wave.tasks[index].action == COPY:
                        copy = index
                    else:
                        moved |= self.advance(transport, wave, index)
                    unfinished |= self.progress[index].left != 0
            if not moved and copy >= 0:
                moved = self.advance(transport, wave, copy)
            if moved:
                transport.spins = 0
            elif unfinished:
                transport.pause()
        return 0

    cdef int advance(self, Transport transport, const Wave* wave, int index) except -1 nogil:
        """Do a little of an unfinished task, and return whether anything could be done."""
        cdef Action action = wave.tasks[index].action
        cdef Progress* progress = &self.progress[index]
        cdef Link* link = progress.links
        cdef bint moved = True
        if action == SEND:
            moved = transport.push(link, &progress.cursor)
            progress.left = link.size - link.done
        elif action == RECEIVE:
            moved = transport.pull(link, &progress.cursor)
            if link.available:
                transfer(&progress.cursor, link.head, link.available, self.stores)
                transport.consume(link, link.available)
            progress.left = link.size - link.done
        elif action == COPY:
            progress.left -= copy_some(&progress.cursor, &progress.own, LOCAL_TURN, self.workspace, self.stores)
        elif action == ZERO:
            progress.left -= zero_some(&progress.cursor, progress.left, self.workspace)
        else:
            moved = self.reduce_some(transport, wave, index)
        return moved

    cdef int reduce_some(self, Transport transport, const Wave* wave, int index) except -1 nogil:
        """Combine as much as has arrived of every operand."""
        cdef const Task* task = &wave.tasks[index]
        cdef Progress* progress = &self.progress[index]
        cdef int64_t n, ready = progress.left, itemsize = operand_size(task), out_itemsize = result_size(task)
        cdef bint moved = False
        cdef char* out
        cdef int i
        for i in range(task.peer_count):
            moved |= transport.pull(&progress.links[i], NULL)
            ready = min(ready, progress.links[i].available)
        if wave.lockstep:
            for i in range(wave.send_count):
                ready = min(ready, progress.left - self.progress[i].left)
        while ready:
            n = stretch(&progress.own, ready) if task.own else ready
            n = stretch(&progress.cursor, n // itemsize * out_itemsize) // out_itemsize
            for i in range(task.peer_count):
                self.operands[i + (0 <= task.own_place <= i)] = progress.links[i].head
            if task.own:
                self.operands[task.own_place] = read(&progress.own, n * itemsize, self.workspace + BOUNCE)
            out = borrow(&progress.cursor, n * out_itemsize)
            combine(task, out or self.workspace, self.operands, n)
            if not out:
                transfer(&progress.cursor, self.workspace, n * out_itemsize, CACHED)
            for i in range(task.peer_count):
                transport.consume(&progress.links[i], n * itemsize)
            progress.left -= n * itemsize
            ready -= n * itemsize
            moved = True
        return moved

    cdef list awaited(self, Transport transport):
        """The ranks that an interrupted run was waiting for."""
        if not self.current:
            return transport.missing_from_check()
        cdef Link* link
        cdef int index, i
        cdef set ranks = set()
        for index in range(self.current.task_count):
            for i in range(self.current.tasks[index].peer_count):
                link = &self.progress[index].links[i]
                if link.done < link.size and not link.available:
                    ranks.add(link.peer)
        return sorted(ranks)


cdef list split_steps(object parts, object topology, int rank, int64_t message_limit, int64_t staging_limit):
    """The waves of all steps, each with the size of its messages. Ranks that share one window stage nothing."""
    if len(topology.nodes) == 1:
        return [(step, 0) for step in parts]
    cdef list waves = []
    for step in parts:
        message = message_size(step, message_limit, staging_limit)
        cost = partial(staging_for, topology.node_of, rank, message)
        waves += [(wave, message) for wave in split_step(step, rank, topology.size, cost, staging_limit)]
    return waves


cdef int64_t staging_for(tuple node_of, int rank, int64_t message, int peer, int64_t length) except -1:
    return 0 if node_of[peer] == node_of[rank] else min(length, <int64_t>IN_FLIGHT * message)


cdef inline bint same_memory(const View* a, const View* b) noexcept nogil:
    """The view of a device's array has no address."""
    return a.data != NULL and a.data == b.data


cdef inline int64_t middle_of(const Region* region) noexcept nogil:
    return box_middle(region.boxes, region.loops, DST_SIDE) if region.boxes else region.start + region.size // 2


cdef inline int64_t operand_size(const Task* task) noexcept nogil:
    return task.how.wide_itemsize if task.action == NARROW else task.how.itemsize


cdef inline int64_t result_size(const Task* task) noexcept nogil:
    return task.how.wide_itemsize if task.action == WIDEN else task.how.itemsize


cdef inline void combine(const Task* task, char* out, const void** operands, int64_t n) noexcept nogil:
    cdef int i, count = task.peer_count + (task.own != NULL)
    if task.action == REDUCE:
        reduce_terms(&task.how, out, operands, count, n, task.divisor)
    elif task.action == NARROW:
        finish(&task.how, out, operands[0], n, task.divisor)
    else:
        begin(&task.how, out, operands[0], n)
        for i in range(1, count):
            accumulate(&task.how, out, operands[i], n)


cdef inline const char* read(PackCursor* cursor, int64_t n, char* bounce) except NULL nogil:
    """The next `n` bytes: where they lie, or else gathered in `bounce`."""
    cdef char* data = borrow(cursor, n)
    if not data:
        transfer(cursor, bounce, n, CACHED)
    return data or bounce


cdef int64_t zero_some(PackCursor* cursor, int64_t n, char* bounce) except -1 nogil:
    n = stretch(cursor, n)
    cdef char* data = borrow(cursor, n)
    memset(data or bounce, 0, n)
    if not data:
        transfer(cursor, bounce, n, CACHED)
    return n
