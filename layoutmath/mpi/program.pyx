"""Steps, compiled to C structs, and the one loop that runs them without the GIL."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from layoutmath.core.kernels.copy cimport CACHED, DST_SIDE, SRC_SIDE, View, box_middle, stores_for, view_of_buffer
from layoutmath.core.kernels.reduce cimport accumulate, begin, finish, op_code, reduce_terms, reduction_of
from layoutmath.mpi.tapes cimport BOUNCE, Span, Tape, borrow, copy_some, rewind, stretch, transfer
from layoutmath.mpi.transport cimport Link, Transport

from layoutmath.mpi.steps import IN_FLIGHT, SCRATCH, Send, count_bytes, in_waves, message_size

cnp.import_array()

cdef enum:
    LOCAL_TURN = 1 << 16  # bytes that a rank copies to itself before it looks at its links again


@cython.final
cdef class Program:
    """`steps` on `buffers` arrays, for the rank `rank` of a transport with this `topology`.

    Nothing is checked here: the spans must lie inside the arrays that are bound to `views`.
    """

    def __cinit__(self, steps, Py_ssize_t buffers, topology, int rank, int64_t message_limit, int64_t staging_limit):
        self.blocks = []
        self.buffer_count = buffers
        self.views = <View*>self.allocate(buffers + 1, sizeof(View))
        node_of, message = topology.node_of, 0

        def cost(peer, length):
            return 0 if node_of[peer] == node_of[rank] else min(length, IN_FLIGHT * message)

        waves = []
        for step in steps:
            message = message_size(step, message_limit, staging_limit)
            for wave in in_waves(step, rank, topology.size, cost, staging_limit):
                streams = [stream for stream in (*wave.sends, *wave.receives) if count_bytes(stream.spans)]
                if streams:
                    waves.append((streams, message, wave.lockstep))

        cdef Stage* stage
        cdef Task* task
        cdef int64_t staged, largest_item = 0
        cdef Py_ssize_t i, links, most_tasks = 0, most_links = 0
        self.stages = <Stage*>self.allocate(len(waves), sizeof(Stage))
        for streams, message, lockstep in waves:
            stage = &self.stages[self.stage_count]
            self.stage_count += 1
            stage.tasks = task = <Task*>self.allocate(len(streams), sizeof(Task))
            stage.task_count, stage.message, stage.lockstep = len(streams), message, lockstep
            staged = links = 0
            for stream in streams:
                self.compile_task(stage, task, stream, rank, &largest_item)
                stage.send_count += task.action == SEND
                links += task.peer_count
                for i in range(task.peer_count):
                    staged += cost(task.peers[i], task.size)
                task += 1
            self.staging = max(self.staging, staged)
            most_tasks, most_links = max(most_tasks, stage.task_count), max(most_links, links)

        self.links = <Link*>self.allocate(most_links, sizeof(Link))
        self.terms = <const void**>self.allocate(most_links + 1, sizeof(void*))
        self.progress = <Progress*>self.allocate(most_tasks, sizeof(Progress))
        cdef char* carry = <char*>self.allocate(2 * most_tasks, largest_item)
        for i in range(most_tasks):
            self.progress[i].tape.views = self.progress[i].own.views = self.views
            self.progress[i].tape.carry = carry + 2 * i * largest_item
            self.progress[i].own.carry = carry + (2 * i + 1) * largest_item
            self.progress[i].own.side = SRC_SIDE

    cdef void* allocate(self, Py_ssize_t count, Py_ssize_t size) except NULL:
        """Zeroed memory that lives as long as the program."""
        cdef bytearray block = bytearray(max(count * size, 1))
        self.blocks.append(block)
        return <char*>block

    cdef const Span* compile_spans(self, object spans, int64_t* largest_item, Stage* writer) except NULL:
        """`writer` is the stage that writes them, or NULL if they are read."""
        cdef Span* first = <Span*>self.allocate(len(spans), sizeof(Span))
        cdef Span* span = first
        cdef cnp.ndarray table
        for buffer, start, size, itemsize, table in spans:
            if not size or not itemsize:
                continue
            span.buffer, span.start, span.size, span.itemsize = buffer, start, size, itemsize
            largest_item[0] = max(largest_item[0], span.itemsize)
            if buffer == SCRATCH:
                span.buffer = self.buffer_count
                self.scratch = max(self.scratch, (span.start + span.size) * span.itemsize)
            if table is not None:
                table = cnp.PyArray_GETCONTIGUOUS(table)
                self.blocks.append(table)
                span.boxes = <const int64_t*>cnp.PyArray_DATA(table)
                span.box_count, span.loops = table.shape[0], table.shape[1] // 3
            if writer:
                writer.written += span.size * span.itemsize
                if not writer.largest or span.size > writer.largest.size:
                    writer.largest = span
            span += 1
        return first

    cdef int compile_task(self, Stage* stage, Task* task, object stream, int rank, int64_t* largest_item) except -1:
        cdef list ranks = [stream.peer] if isinstance(stream, Send) else list(stream.peers)
        cdef int* peers = <int*>self.allocate(len(ranks), sizeof(int))
        task.spans = self.compile_spans(stream.spans, largest_item, NULL if isinstance(stream, Send) else stage)
        task.size, task.peers, task.own_place = count_bytes(stream.spans), peers, -1
        for peer in ranks:
            if peer == rank:
                task.own, task.own_place = self.compile_spans(stream.own, largest_item, NULL), task.peer_count
            else:
                peers[task.peer_count] = peer
                task.peer_count += 1
        if isinstance(stream, Send):
            task.action = SEND
        elif stream.fold is None:
            task.action = RECEIVE if task.peer_count else COPY if task.own else ZERO
        else:
            dtype, op, task.divisor, part = stream.fold
            task.how = reduction_of(dtype, op_code(op, "op"), "the array")
            task.action = WIDEN if part == "widen" else NARROW if part == "narrow" else FOLD
            task.size = task.size // result_size(task) * term_size(task)
        return 0

    cdef int64_t workspace_bytes(self) noexcept:
        """Two bounce buffers, the scratch, and the staging for messages."""
        return 2 * BOUNCE + self.scratch + self.staging

    cdef int run(self, Transport transport, uint64_t digest, char* workspace) except -1 nogil:
        """Vote, and return whether all agreed. Only then is any array written."""
        cdef Py_ssize_t index
        self.current, self.workspace = NULL, workspace
        self.views[self.buffer_count] = view_of_buffer(workspace + 2 * BOUNCE, 1)
        transport.cast(digest)
        if self.stage_count:
            self.start(transport, self.stages)
            for index in range(self.stages.send_count):
                if self.links[index].ring:
                    self.advance(transport, self.stages, index)
        if not transport.tally():
            return False
        for index in range(self.stage_count):
            self.current = &self.stages[index]
            if index:
                self.start(transport, self.current)
            self.pump(transport, self.current)
        return True

    cdef void start(self, Transport transport, const Stage* stage) noexcept nogil:
        cdef Link* link = self.links
        cdef char* staging = self.workspace + 2 * BOUNCE + self.scratch
        cdef const Task* task
        cdef Progress* progress
        cdef int index, i
        if stage.largest:
            self.stores = stores_for(&self.views[stage.largest.buffer], middle_of(stage.largest), stage.written)
        for index in range(stage.task_count):
            task, progress = &stage.tasks[index], &self.progress[index]
            rewind(&progress.tape, task.spans)
            rewind(&progress.own, task.own)
            progress.tape.side = SRC_SIDE if task.action == SEND else DST_SIDE
            progress.links, progress.left = link, task.size
            for i in range(task.peer_count):
                transport.connect(link, task.peers[i], task.action == SEND, task.size)
                if not link.ring:
                    link.message, link.staging = stage.message, staging
                    staging += min(task.size, 2 * stage.message)
                link += 1

    cdef int pump(self, Transport transport, const Stage* stage) except -1 nogil:
        """Give each task a turn until all are done. A rank's copy to itself fills the time that it would wait."""
        cdef bint moved, unfinished = True
        cdef int index, copy
        transport.spins = 0
        while unfinished:
            moved = unfinished = False
            copy = -1
            for index in range(stage.task_count):
                if self.progress[index].left:
                    if stage.tasks[index].action == COPY:
                        copy = index
                    else:
                        moved |= self.advance(transport, stage, index)
                    unfinished |= self.progress[index].left != 0
            if not moved and copy >= 0:
                moved = self.advance(transport, stage, copy)
            if moved:
                transport.spins = 0
            elif unfinished:
                transport.pause()
        return 0

    cdef int advance(self, Transport transport, const Stage* stage, int index) except -1 nogil:
        """Do a little of an unfinished task, and return whether anything could be done."""
        cdef Action action = stage.tasks[index].action
        cdef Progress* progress = &self.progress[index]
        cdef Link* link = progress.links
        cdef bint moved = True
        if action == SEND:
            moved = transport.push(link, &progress.tape)
            progress.left = link.size - link.done
        elif action == RECEIVE:
            moved = transport.pull(link, &progress.tape)
            if link.available:
                transfer(&progress.tape, link.head, link.available, self.stores)
                transport.consume(link, link.available)
            progress.left = link.size - link.done
        elif action == COPY:
            progress.left -= copy_some(&progress.tape, &progress.own, LOCAL_TURN, self.workspace, self.stores)
        elif action == ZERO:
            progress.left -= zero_some(&progress.tape, progress.left, self.workspace)
        else:
            moved = self.fold(transport, stage, index)
        return moved

    cdef int fold(self, Transport transport, const Stage* stage, int index) except -1 nogil:
        """Combine as much as has arrived of every term."""
        cdef const Task* task = &stage.tasks[index]
        cdef Progress* progress = &self.progress[index]
        cdef int64_t n, ready = progress.left, itemsize = term_size(task), out_itemsize = result_size(task)
        cdef bint moved = False
        cdef char* out
        cdef int i
        for i in range(task.peer_count):
            moved |= transport.pull(&progress.links[i], NULL)
            ready = min(ready, progress.links[i].available)
        if stage.lockstep:
            for i in range(stage.send_count):
                ready = min(ready, progress.left - self.progress[i].left)
        while ready:
            n = stretch(&progress.own, ready) if task.own else ready
            n = stretch(&progress.tape, n // itemsize * out_itemsize) // out_itemsize
            for i in range(task.peer_count):
                self.terms[i + (0 <= task.own_place <= i)] = progress.links[i].head
            if task.own:
                self.terms[task.own_place] = read(&progress.own, n * itemsize, self.workspace + BOUNCE)
            out = borrow(&progress.tape, n * out_itemsize)
            combine(task, out or self.workspace, self.terms, n)
            if not out:
                transfer(&progress.tape, self.workspace, n * out_itemsize, CACHED)
            for i in range(task.peer_count):
                transport.consume(&progress.links[i], n * itemsize)
            progress.left -= n * itemsize
            ready -= n * itemsize
            moved = True
        return moved

    cdef list awaited(self, Transport transport):
        """The ranks that an interrupted run was waiting for."""
        if not self.current:
            return transport.missing_votes()
        cdef Link* link
        cdef int index, i
        cdef set ranks = set()
        for index in range(self.current.task_count):
            for i in range(self.current.tasks[index].peer_count):
                link = &self.progress[index].links[i]
                if link.done < link.size and not link.available:
                    ranks.add(link.peer)
        return sorted(ranks)


cdef inline int64_t middle_of(const Span* span) noexcept nogil:
    return box_middle(span.boxes, span.loops, DST_SIDE) if span.boxes else span.start + span.size // 2


cdef inline int64_t term_size(const Task* task) noexcept nogil:
    return task.how.wide_itemsize if task.action == NARROW else task.how.itemsize


cdef inline int64_t result_size(const Task* task) noexcept nogil:
    return task.how.wide_itemsize if task.action == WIDEN else task.how.itemsize


cdef inline void combine(const Task* task, char* out, const void** terms, int64_t n) noexcept nogil:
    cdef int i, count = task.peer_count + (task.own != NULL)
    if task.action == FOLD:
        reduce_terms(&task.how, out, terms, count, n, task.divisor)
    elif task.action == NARROW:
        finish(&task.how, out, terms[0], n, task.divisor)
    else:
        begin(&task.how, out, terms[0], n)
        for i in range(1, count):
            accumulate(&task.how, out, terms[i], n)


cdef inline const char* read(Tape* tape, int64_t n, char* bounce) noexcept nogil:
    """The next `n` bytes: where they lie, or else gathered in `bounce`."""
    cdef char* data = borrow(tape, n)
    if not data:
        transfer(tape, bounce, n, CACHED)
    return data or bounce


cdef int64_t zero_some(Tape* tape, int64_t n, char* bounce) noexcept nogil:
    n = stretch(tape, n)
    cdef char* data = borrow(tape, n)
    memset(data or bounce, 0, n)
    if not data:
        transfer(tape, bounce, n, CACHED)
    return n
