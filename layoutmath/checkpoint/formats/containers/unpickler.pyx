"""Run a pickle's opcodes without importing or calling anything that it names.

A class or a function becomes a `Global`, and calling one gives a `Call` that records the arguments.
`pickle.Unpickler` with a `find_class` of our own would be as safe from code, but a few bytes can make it allocate
gigabytes, hash for ever or overflow the C stack.

The result has no cycles, is at most `MAX_DEPTH` deep, and is at most a few times the pickle's size even if everything
that it shares is counted at each use. So any code may walk it. To that end every object on the stack carries its
depth and that expanded size, its *weight*. An object that changes after it was fetched from the memo contains itself.
Instances do that in ordinary files, through a reference to their parent, so the inner reference is left an empty
`Call`. A list or a dict that contains itself is refused.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint64_t

import codecs
import struct

from layoutmath.errors import LayoutError

MAX_DEPTH = DEEPEST
PERSISTENT_ID = "persistent id"

cdef enum:
    DEEPEST = 200
    MAX_INTEGER_BYTES = 256
    CHARACTERS_PER_WEIGHT = 16
    WEIGHT_PER_BYTE = 8
    FREE_WEIGHT = 1 << 21
    NOT_IN_MEMO = -1

# The opcodes that are not printable characters. `pickletools` documents them all.
cdef enum:
    PROTO = 0x80
    NEWOBJ = 0x81
    TUPLE1 = 0x85
    TUPLE2 = 0x86
    TUPLE3 = 0x87
    NEWTRUE = 0x88
    NEWFALSE = 0x89
    LONG1 = 0x8a
    LONG4 = 0x8b
    SHORT_BINUNICODE = 0x8c
    BINUNICODE8 = 0x8d
    BINBYTES8 = 0x8e
    EMPTY_SET = 0x8f
    ADDITEMS = 0x90
    FROZENSET = 0x91
    NEWOBJ_EX = 0x92
    STACK_GLOBAL = 0x93
    MEMOIZE = 0x94
    FRAME = 0x95
    BYTEARRAY8 = 0x96


class TruncatedPickle(LayoutError):
    """The data ends before the pickle does."""


@cython.final
cdef class Global:
    """A class or a function that a pickle names, such as `torch.float32`."""

    cdef readonly str name
    __match_args__ = ("name",)

    def __init__(self, str name not None):
        self.name = name

    def __eq__(self, other):
        return isinstance(other, Global) and self.name == (<Global>other).name

    def __hash__(self):
        return hash(self.name)

    def __repr__(self):
        return f"Global({self.name!r})"


@cython.final
@cython.no_gc  # there are millions, and none is part of a cycle
cdef class Call:
    """An instance, as the call that would make it.

    `state` is what its `__setstate__` would get, usually its attributes. `items` is the dict or the list that it holds,
    if it is a subclass of one. `new` tells that only `__new__` would be called, as for a dataclass.
    """

    cdef readonly str name
    cdef readonly tuple arguments
    cdef readonly object state
    cdef readonly object items
    cdef readonly bint new
    __match_args__ = ("name", "arguments", "state")

    def __init__(self, str name not None, tuple arguments not None=(), state=None, *, items=None, bint new=False):
        self.name, self.arguments, self.state, self.items, self.new = name, arguments, state, items, new

    def __repr__(self):
        return f"<{self.name:.100} object>"


cdef struct Cost:
    int64_t weight
    int32_t memo  # on the stack, the object's index in the memo
    short depth
    char fetched  # whether the object was fetched from the memo


@cython.final
cdef class _Objects:
    """A list of objects, each with its cost."""

    cdef list objects
    cdef Cost* costs
    cdef Py_ssize_t capacity

    def __cinit__(self):
        self.objects = []

    def __dealloc__(self):
        PyMem_Free(self.costs)

    cdef inline int append(self, value, Cost cost) except -1:
        cdef Py_ssize_t count = len(self.objects)
        cdef Cost* grown
        if count == self.capacity:
            grown = <Cost*>PyMem_Realloc(self.costs, (2 * count + 64) * sizeof(Cost))
            if grown == NULL:
                raise MemoryError
            self.costs, self.capacity = grown, 2 * count + 64
        self.costs[count] = cost
        self.objects.append(value)
        return 0


@cython.final
cdef class _Machine:
    cdef bytes data
    cdef Py_ssize_t position
    cdef dict builders
    cdef _Objects stack, memo
    cdef Py_ssize_t marks[DEEPEST + 1]  # the height of the stack at each open mark; the first is the bottom
    cdef int open_marks
    cdef int64_t spare_weight  # what fetching from the memo may still add
    cdef Cost taken  # of the object that is being made from those last taken off the stack

    def __cinit__(self, bytes data, Py_ssize_t start, dict builders):
        self.data, self.position, self.builders = data, start, builders
        self.stack, self.memo = _Objects(), _Objects()
        self.spare_weight = FREE_WEIGHT + WEIGHT_PER_BYTE * <int64_t>len(data)

    # Reading operands

    cdef inline const char* read(self, uint64_t size) except NULL:
        if size > <uint64_t>(len(self.data) - self.position):
            raise TruncatedPickle("the pickle is truncated or damaged")
        self.position += size
        return <const char*>self.data + self.position - size

    cdef inline uint64_t read_unsigned(self, int size) except? 0:
        cdef const unsigned char* digits = <const unsigned char*>self.read(size)
        cdef uint64_t value = 0
        cdef int at
        for at in range(size):
            value |= <uint64_t>digits[at] << (8 * at)
        return value

    cdef bytes read_bytes(self, uint64_t size):
        return self.read(size)[:size]

    cdef bytes read_line(self):
        cdef Py_ssize_t end = self.data.find(b"\n", self.position)
        if end < 0:
            raise TruncatedPickle("the pickle is truncated or damaged")
        return self.read_bytes(end + 1 - self.position).removesuffix(b"\n")

    # The stack

    cdef inline int push(self, value) except -1:
        return self.stack.append(value, Cost(1, NOT_IN_MEMO, 0, False))

    cdef int push_text(self, value) except -1:
        return self.stack.append(value, Cost(1 + len(value) // CHARACTERS_PER_WEIGHT, NOT_IN_MEMO, 0, False))

    cdef int push_unicode(self, uint64_t size) except -1:
        return self.push_text(PyUnicode_DecodeUTF8(self.read(size), size, "surrogatepass"))

    cdef int push_python2_string(self, bytes value) except -1:
        return self.push_text(value.decode("utf-8", "surrogateescape"))

    cdef int push_integer(self, value) except -1:
        if value.bit_length() > 8 * MAX_INTEGER_BYTES:
            raise LayoutError(f"the pickle has an integer past the limit of {8 * MAX_INTEGER_BYTES} bits")
        return self.push(value)

    cdef inline Py_ssize_t top(self) except -1:
        if len(self.stack.objects) <= self.marks[self.open_marks]:
            raise ValueError("the stack is empty")
        return len(self.stack.objects) - 1

    cdef inline object take(self):
        cdef Cost cost = self.stack.costs[self.top()]
        self.taken.weight += cost.weight
        self.taken.depth = max(self.taken.depth, cost.depth)
        return self.stack.objects.pop()

    cdef list take_marked(self):
        cdef Py_ssize_t at, start = self.marks[self.open_marks]
        if not self.open_marks:
            raise ValueError("a mark is missing")
        self.open_marks -= 1
        for at in range(start, len(self.stack.objects)):
            self.taken.weight += self.stack.costs[at].weight
            self.taken.depth = max(self.taken.depth, self.stack.costs[at].depth)
        values = self.stack.objects[start:]
        del self.stack.objects[start:]
        return values

    cdef inline short depth_around_taken(self) except -1:
        if self.taken.depth >= DEEPEST:
            raise LayoutError(f"the pickle is nested deeper than the limit of {DEEPEST}")
        return self.taken.depth + 1

    cdef inline int push_made(self, value) except -1:
        """Push an object that holds those taken."""
        return self.stack.append(value, Cost(self.taken.weight + 1, NOT_IN_MEMO, self.depth_around_taken(), False))

    cdef object top_to_fill(self):
        """The object on top, which is about to get those taken."""
        cdef Py_ssize_t at = self.top()
        cdef Cost* cost = &self.stack.costs[at]
        cdef Call inner
        if cost.fetched:
            raise ValueError("a finished object is changed")
        target = self.stack.objects[at]
        cost.weight += self.taken.weight
        cost.depth = max(cost.depth, self.depth_around_taken())
        if cost.memo == NOT_IN_MEMO:
            return target
        if self.memo.costs[cost.memo].fetched:
            if not isinstance(target, Call):
                raise LayoutError(f"a {type(target).__name__} in the pickle contains itself")
            inner = target
            target = Call(inner.name, inner.arguments, inner.state, items=inner.items, new=inner.new)
            inner.state = inner.items = None
            self.stack.objects[at] = self.memo.objects[cost.memo] = target
        self.memo.costs[cost.memo] = cost[0]
        return target

    # The memo

    cdef int put(self, uint64_t index) except -1:
        cdef Py_ssize_t at = self.top()
        cdef Cost* cost = &self.stack.costs[at]
        if index == 1 and not self.memo.objects:  # Python 2 counts from 1
            self.memo.append(None, Cost(1, NOT_IN_MEMO, 0, False))
        if index != <uint64_t>len(self.memo.objects) or index >= 1u << 31 or cost.memo != NOT_IN_MEMO:
            raise ValueError("the memo is out of order")
        cost.memo = <int32_t>index
        return self.memo.append(self.stack.objects[at], cost[0])

    cdef int get(self, uint64_t index) except -1:
        if index >= <uint64_t>len(self.memo.objects):
            raise ValueError(f"the memo has no entry {index}")
        cdef Cost* cost = &self.memo.costs[index]
        cost.fetched = True
        self.spare_weight -= cost.weight
        if self.spare_weight < 0:
            raise LayoutError("the pickle repeats its parts so often that it stands for far more than its size")
        return self.stack.append(self.memo.objects[index], Cost(cost.weight, NOT_IN_MEMO, cost.depth, True))

    # Making and filling objects

    cdef int call(self, callee, arguments, bint new) except -1:
        cdef Call made
        if not isinstance(callee, (Global, Call)) or type(arguments) is not tuple:
            raise ValueError("a call has no function or no arguments")
        cdef str name = (<Global>callee).name if isinstance(callee, Global) else callee.name
        builder = self.builders.get(name)
        if builder is not None:
            return self.push_made(builder(*arguments))
        made = Call.__new__(Call)
        made.name, made.arguments, made.new = name, arguments, new
        return self.push_made(made)

    cdef Global read_global(self):
        return Global(f"{self.read_line().decode()}.{self.read_line().decode()}")

    cdef int extend(self, list values) except -1:
        target = self.top_to_fill()
        if isinstance(target, Call):
            if (<Call>target).items is None:
                (<Call>target).items = []
            target = (<Call>target).items
        target.extend(values)
        return 0

    cdef int update(self, list pairs) except -1:
        target = self.top_to_fill()
        if isinstance(target, Call):
            if (<Call>target).items is None:
                (<Call>target).items = {}
            target = (<Call>target).items
        _set_items(<dict?>target, pairs)
        return 0

    cdef int build(self, state) except -1:
        """What a builder made keeps no state. An OrderedDict's is the versions of the modules in a state dict."""
        target = self.top_to_fill()
        if isinstance(target, Call):
            (<Call>target).state = state
        return 0

    cdef object run(self):
        cdef unsigned char opcode
        while True:
            opcode = self.read(1)[0]
            self.taken.weight = self.taken.depth = 0
            if opcode == c".":
                return self.take()
            elif opcode == MEMOIZE:
                self.put(len(self.memo.objects))
            elif opcode == c"q":
                self.put(self.read_unsigned(1))
            elif opcode == c"r":
                self.put(self.read_unsigned(4))
            elif opcode == c"p":
                self.put(int(self.read_line()))
            elif opcode == c"h":
                self.get(self.read_unsigned(1))
            elif opcode == c"j":
                self.get(self.read_unsigned(4))
            elif opcode == c"g":
                self.get(int(self.read_line()))
            elif opcode == c"(":
                if self.open_marks == DEEPEST:
                    raise LayoutError(f"the pickle is nested deeper than the limit of {DEEPEST}")
                self.open_marks += 1
                self.marks[self.open_marks] = len(self.stack.objects)
            elif opcode == c"0":
                if len(self.stack.objects) > self.marks[self.open_marks]:
                    self.take()
                else:
                    self.take_marked()
            elif opcode == c"1":
                self.take_marked()
            elif opcode == PROTO:
                self.read(1)
            elif opcode == FRAME:
                self.read(8)
            elif not (self.run_literal(opcode) or self.run_collection(opcode) or self.run_object(opcode)):
                raise ValueError(f"byte {self.position - 1} is no opcode of a checkpoint")

    cdef bint run_literal(self, unsigned char opcode) except -1:
        if opcode == c"K":
            self.push(self.read_unsigned(1))
        elif opcode == c"M":
            self.push(self.read_unsigned(2))
        elif opcode == c"J":
            self.push(<int32_t>self.read_unsigned(4))
        elif opcode == LONG1 or opcode == LONG4:
            digits = self.read_bytes(self.read_unsigned(1 if opcode == LONG1 else 4))
            self.push_integer(int.from_bytes(digits, "little", signed=True))
        elif opcode == c"I" or opcode == c"L":
            digits = self.read_line().removesuffix(b"L")
            self.push_integer(digits == b"01" if digits in (b"00", b"01") else int(digits[: 4 * MAX_INTEGER_BYTES]))
        elif opcode == c"G":
            self.push(struct.unpack(">d", self.read_bytes(8))[0])
        elif opcode == c"F":
            self.push(float(self.read_line()))
        elif opcode == c"N":
            self.push(None)
        elif opcode == NEWTRUE or opcode == NEWFALSE:
            self.push(opcode == NEWTRUE)
        elif opcode == SHORT_BINUNICODE:
            self.push_unicode(self.read_unsigned(1))
        elif opcode == c"X":
            self.push_unicode(self.read_unsigned(4))
        elif opcode == BINUNICODE8:
            self.push_unicode(self.read_unsigned(8))
        elif opcode == c"V":
            self.push_text(self.read_line().decode("raw-unicode-escape"))
        elif opcode == c"C":
            self.push_text(self.read_bytes(self.read_unsigned(1)))
        elif opcode == c"B":
            self.push_text(self.read_bytes(self.read_unsigned(4)))
        elif opcode == BINBYTES8 or opcode == BYTEARRAY8:
            self.push_text(self.read_bytes(self.read_unsigned(8)))
        elif opcode == c"U" or opcode == c"T":
            self.push_python2_string(self.read_bytes(self.read_unsigned(1 if opcode == c"U" else 4)))
        elif opcode == c"S":
            quoted = self.read_line()
            self.push_python2_string(codecs.escape_decode(quoted[1 : len(quoted) - 1])[0])
        else:
            return False
        return True

    cdef bint run_collection(self, unsigned char opcode) except -1:
        if opcode == c")":
            self.push(())
        elif opcode == TUPLE1:
            self.push_made((self.take(),))
        elif opcode == TUPLE2:
            second = self.take()
            self.push_made((self.take(), second))
        elif opcode == TUPLE3:
            third, second = self.take(), self.take()
            self.push_made((self.take(), second, third))
        elif opcode == c"t":
            self.push_made(tuple(self.take_marked()))
        elif opcode == c"]":
            self.push([])
        elif opcode == c"l":
            self.push_made(self.take_marked())
        elif opcode == c"a":
            self.extend([self.take()])
        elif opcode == c"e":
            self.extend(self.take_marked())
        elif opcode == c"}":
            self.push({})
        elif opcode == c"d":
            self.push_made(_set_items({}, self.take_marked()))
        elif opcode == c"s":
            second = self.take()
            self.update([self.take(), second])
        elif opcode == c"u":
            self.update(self.take_marked())
        elif opcode == EMPTY_SET:
            self.push(set())
        elif opcode == ADDITEMS:
            members = self.take_marked()
            (<set?>self.top_to_fill()).update(members)
        elif opcode == FROZENSET:
            self.push_made(frozenset(self.take_marked()))
        else:
            return False
        return True

    cdef bint run_object(self, unsigned char opcode) except -1:
        if opcode == c"R" or opcode == NEWOBJ:
            arguments = self.take()
            self.call(self.take(), arguments, opcode == NEWOBJ)
        elif opcode == c"b":
            self.build(self.take())
        elif opcode == c"c":
            self.push_named(self.read_global())
        elif opcode == STACK_GLOBAL:
            name = <str?>self.take()
            self.push_named(Global(f"{<str?>self.take()}.{name}"))
        elif opcode == NEWOBJ_EX:
            keywords, arguments = self.take(), self.take()
            self.call(self.take(), (*<tuple?>arguments, keywords), True)
        elif opcode == c"i":
            self.call(self.read_global(), tuple(self.take_marked()), False)
        elif opcode == c"o":
            callee, *arguments = self.take_marked()
            self.call(callee, tuple(arguments), False)
        elif opcode == c"Q":
            self.call(Global(PERSISTENT_ID), (self.take(),), False)
        elif opcode == c"P":
            self.call(Global(PERSISTENT_ID), (self.read_line().decode(),), False)
        else:
            return False
        return True

    cdef int push_named(self, Global value) except -1:
        return self.stack.append(value, Cost(1 + len(value.name) // CHARACTERS_PER_WEIGHT, NOT_IN_MEMO, 0, False))


cdef dict _set_items(dict table, list pairs):
    cdef Py_ssize_t at
    if table is None or len(pairs) % 2:
        raise ValueError("a key has no value or no dict")
    for at in range(0, len(pairs), 2):
        table[pairs[at]] = pairs[at + 1]
    return table


def unpickle(bytes data not None, Py_ssize_t start, dict builders not None):
    """The object that is pickled at `data[start:]`, and where its pickle ends.

    A call of a name in `builders` gives what that function returns for the same arguments, and not a `Call`. It must
    return a new object or an immutable one. A persistent id is a call of `PERSISTENT_ID`.
    """
    if not 0 <= start <= len(data):
        raise LayoutError(f"start is {start}, outside the {len(data)} bytes of data")
    cdef _Machine machine = _Machine(data, start, builders)
    try:
        return machine.run(), machine.position
    except LayoutError:
        raise
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise LayoutError(f"the pickle is damaged before byte {machine.position} ({error!s:.80})") from None
