"""The steps that a layout applies to a dim, as values. Their arithmetic is in `division.pxd`."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t

from layoutmath.core.checks cimport MAX_PARTS, MAX_SIZE, MAX_TABLE, read_int, snapshot
from layoutmath.core.indexing.division cimport CEIL, CYCLIC, EQUAL_PARTS, PARTS, PLAIN, SIZES, Uneven
from layoutmath.core.mesh cimport axis_names

import reprlib
from functools import partial
from itertools import accumulate

import numpy as np

from layoutmath.errors import LayoutError

cdef tuple RULES = ("error", "ceil", "balanced", "pad", "repeat")  # in the order of Uneven
cdef object BLANK = object()  # as an axis, it makes a Cut that `in_equal_parts` fills in


cdef str read_uneven(object uneven):
    if not isinstance(uneven, str):
        raise TypeError(f"uneven must be one of {RULES}, not {type(uneven).__name__} {uneven!r:.80}")
    if uneven not in RULES:
        raise LayoutError(f"uneven is {uneven!r:.80}, but must be one of {RULES}")
    return RULES[RULES.index(uneven)]


cdef inline Uneven rule_named(str uneven) noexcept:
    cdef int number = 0
    while RULES[number] is not uneven and <str>RULES[number] != uneven:
        number += 1
    return <Uneven>number


cdef object optional_count(object value, str name):
    return None if value is None else read_int(value, name, 1)


cdef bint read_flag(object value, str name) except -1:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__} {value!r:.80}")
    return value


cdef tuple read_halo(object halo):
    """The widths before and after a shard, or None if both are 0."""
    widths = snapshot(halo, "halo", 2) if isinstance(halo, (tuple, list)) else (halo, halo)
    if len(widths) != 2:
        raise LayoutError(f"halo is {halo!r:.80}, but must be one width or a pair (before, after)")
    before, after = [read_int(width, "halo", 0) for width in widths]
    if before + after > MAX_SIZE // 4:
        raise LayoutError(f"halo is {halo}, but the two widths may have at most 2**60 cells together")
    return (before, after) if before or after else None


cdef tuple read_lengths(object values, str name, Py_ssize_t most):
    lengths = tuple([read_int(value, f"a length in {name}", 0) for value in snapshot(values, name, most)])
    if not lengths:
        raise LayoutError(f"{name} is empty, but must have from 1 to {most:,} entries")
    if sum(lengths) > MAX_SIZE:
        raise LayoutError(f"{name} is {reprlib.repr(lengths)}, whose sum overflows the limit of 2**62")
    return lengths


cdef bytes packed(object values):
    cdef list listed = list(values)
    cdef bytes table = PyBytes_FromStringAndSize(NULL, len(listed) * sizeof(int64_t))
    cdef Py_ssize_t i
    for i in range(len(listed)):
        (<int64_t*>PyBytes_AS_STRING(table))[i] = listed[i]
    return table


@cython.final
cdef class Cut:
    """Cut(axis, *, uneven=None, unit=None, sizes=None, parts=None, cyclic=None, ways=None, zigzag=False, halo=None, \
periodic=False)

    Divide what is left of a dim among the coordinates of a mesh axis. A tuple of names counts as one axis.

    uneven: what to do where the length does not divide: "error", "ceil" (PyTorch), "balanced" (`numpy.array_split`),
        "pad" (as "ceil", then zeros up to equal lengths) or "repeat" (neighbours share a unit). By default, the
        layout's rule.
    unit: cut only at multiples of this.
    sizes: the length for each coordinate. It takes no other option but a halo.
    parts: the lengths of sections, or their number. Each is cut separately, and a coordinate joins its pieces.
    cyclic: deal out blocks of this length in turn. It takes no other option.
    ways: cut into only this many pieces; coordinate `c` takes piece `c % ways`.
    zigzag: of 2p equal stretches, coordinate `c` takes stretches `c` and `2p - 1 - c`, which balances causal attention.
    halo: frame the shard with this many ghost cells on both sides, or with `(before, after)`. They mirror the
        neighbouring elements, and are zeros past the tensor's edge. A plan fills them, and never reads them.
    periodic: ghost cells past one edge mirror the elements at the other.

    >>> import layoutmath as lm
    >>> qkv = lm.Cut("tp", parts=(8, 2, 2), uneven="repeat")
    >>> lm.Layout(lm.Mesh({"tp": 4}), (qkv,)).runs((12,), 3)
    ([(6, 8), (9, 10), (11, 12)],)
    """

    def __cinit__(
        self, axis, *, uneven=None, unit=None, sizes=None, parts=None, cyclic=None, ways=None,
        zigzag=False, halo=None, periodic=False,
    ):
        if axis is BLANK:
            return
        self.axes = axis_names(axis, "axis")
        if not self.axes:
            raise LayoutError("axis is (), but a cut needs an axis; use None for a dim that is not cut")
        self.uneven = None if uneven is None else read_uneven(uneven)
        self.unit = optional_count(unit, "unit")
        self.cyclic = optional_count(cyclic, "cyclic")
        self.ways = optional_count(ways, "ways")
        if sizes is not None:
            self.sizes = read_lengths(sizes, "sizes", MAX_TABLE)
            self.bounds = packed(accumulate(self.sizes, initial=0))
            self.distinct = packed(set(self.sizes))
        if parts is None or type(parts) is int:
            self.parts = optional_count(parts, "parts")
        elif isinstance(parts, (tuple, list, range)) or (isinstance(parts, np.ndarray) and parts.ndim):
            self.parts = read_lengths(parts, "parts", MAX_PARTS)
            self.bounds = packed(accumulate(self.parts, initial=0))
        else:
            self.parts = optional_count(parts, "parts")
        self.zigzag = zigzag is not False and read_flag(zigzag, "zigzag")
        self.periodic = periodic is not False and read_flag(periodic, "periodic")
        if halo is not None:
            self.halo = read_halo(halo)
            self.periodic &= self.halo is not None
        self.check_combination()
        if self.unit == 1:
            self.unit = None

    cdef int check_combination(self) except -1:
        if self.sizes is not None or self.cyclic is not None:
            alone = "sizes" if self.sizes is not None else "cyclic"
            others = " and ".join([f"{name}=" for name in self.options() if name not in (alone, "halo", "periodic")])
            if others:
                raise LayoutError(f"{alone}= decides the whole cut, so it does not combine with {others}; drop one")
        if self.parts is not None and self.uneven == "pad":
            raise LayoutError(f"parts={reprlib.repr(self.parts)} does not combine with uneven='pad'; use 'ceil'")
        if type(self.parts) is int and self.uneven in ("balanced", "repeat"):
            raise LayoutError(
                f"parts={self.parts} goes only with uneven='error' or 'ceil', not {self.uneven!r};"
                " list the lengths of the parts instead"
            )
        if self.zigzag and self.uneven == "repeat":
            raise LayoutError("zigzag=True does not combine with uneven='repeat'; use 'ceil' or 'pad'")
        if self.zigzag and type(self.parts) is int and (self.uneven == "ceil" or self.parts > MAX_PARTS):
            raise LayoutError(
                f"with zigzag=True, parts={self.parts} needs uneven='error' and at most {MAX_PARTS} parts;"
                " for uneven parts, list their lengths"
            )
        if self.periodic and self.halo is None:
            raise LayoutError("periodic=True says how ghost cells wrap round, but there are none; pass halo= too")
        if self.halo is not None:
            for name in ("parts", "cyclic", "ways", "zigzag"):
                if getattr(self, name):
                    raise LayoutError(f"halo= frames one range for each rank, so it does not combine with {name}=")
        return 0

    cdef dict options(self):
        """The keyword arguments that make this cut."""
        halo = self.halo[0] if self.halo and self.halo[0] == self.halo[1] else self.halo
        given = dict(
            uneven=self.uneven, unit=self.unit, sizes=self.sizes, parts=self.parts, cyclic=self.cyclic, ways=self.ways,
            zigzag=self.zigzag, halo=halo, periodic=self.periodic,
        )
        return {name: value for name, value in given.items() if value}

    cdef bint may_duplicate(self) noexcept:
        """Whether several of its coordinates may store one element."""
        return self.ways is not None or self.halo is not None or self.uneven == "repeat"

    cdef Cut in_equal_parts(self, int64_t parts, str uneven, tuple halo):
        """This cut without the options that name lengths. The caller vouches that the arguments combine with it."""
        cdef Cut cut = Cut.__new__(Cut, BLANK)
        cut.axes, cut.ways, cut.zigzag, cut.periodic = self.axes, self.ways, self.zigzag, self.periodic
        cut.parts, cut.uneven, cut.halo = parts if parts > 1 else None, uneven, halo
        return cut

    cdef Cut inheriting(self, str uneven):
        """This cut, with the layout's rule if it needs one and has none."""
        if self.uneven is not None or self.sizes is not None or self.cyclic is not None:
            return self
        return Cut(
            self.axes, uneven=uneven, unit=self.unit, parts=self.parts, ways=self.ways,
            zigzag=self.zigzag, halo=self.halo, periodic=self.periodic,
        )

    cdef int compile(self, int64_t coordinates, Rule* rule) except -1:
        """Fill a zeroed `rule`, for an axis of this size. It borrows this cut's tables."""
        rule.pieces = self.ways or coordinates
        if coordinates % rule.pieces:
            raise LayoutError(f"ways is {self.ways}, but must divide {coordinates}, the size of axis {self._axis!r}")
        rule.uneven = CEIL if self.uneven is None else rule_named(self.uneven)
        rule.unit = self.cyclic or self.unit or 1
        rule.kind, rule.sections = PLAIN, 1
        if self.bounds is not None:
            rule.bounds = <const int64_t*>PyBytes_AS_STRING(self.bounds)
        if self.sizes is not None:
            if len(self.sizes) != coordinates:
                raise LayoutError(
                    f"sizes is {reprlib.repr(self.sizes)}, but must have {coordinates} entries,"
                    f" one for each coordinate of axis {self._axis!r}"
                )
            rule.kind = SIZES
            rule.distinct = <const int64_t*>PyBytes_AS_STRING(self.distinct)
            rule.distinct_count = len(self.distinct) // sizeof(int64_t)
        elif self.cyclic is not None:
            rule.kind, rule.sections = CYCLIC, 2
        elif type(self.parts) is tuple:
            rule.kind, rule.sections = PARTS, len(self.parts)
        elif self.parts is not None:
            rule.kind, rule.sections, rule.equal_parts = EQUAL_PARTS, 2, self.parts
        if self.zigzag:
            if rule.pieces > MAX_SIZE // 2:
                raise LayoutError(f"axis {self._axis!r} has size {coordinates}, but zigzag=True takes at most 2**61")
            rule.zigzag = True
            rule.sections = 2 * (rule.equal_parts or rule.sections)
        if self.halo is not None:
            rule.before, rule.after = self.halo
            rule.periodic = self.periodic
        return 0

    cdef str refusal(self, int64_t n, int64_t pieces):
        """Why this cut does not take a length of `n`, and the way out."""
        lengths = self.sizes or self.parts
        if type(lengths) is tuple and sum(lengths) != n:
            name = "sizes" if self.sizes else "parts"
            return f"{name}={reprlib.repr(lengths)} sum to {sum(lengths)}, not to the length {n}; make them agree"
        if self.uneven == "pad":
            return f"padding a length of {n} to units of {self.unit} passes the limit of 2**62"
        if type(lengths) is tuple:
            what = f"the parts {reprlib.repr(lengths)} do not all divide"
        else:
            what = f"a length of {n} does not divide" + (f" into {lengths} parts and then" if lengths else "")
        what += f" into 2 x {pieces} equal pieces" if self.zigzag else f" into {pieces} equal pieces"
        if self.unit:
            what += f" of whole units of {self.unit}"
        what += f" for axis {self._axis!r}"
        if self.uneven == "repeat":
            return f"{what}, and 'repeat' needs whole units whose count divides {pieces}; choose uneven='ceil'"
        if self.zigzag:
            return f"{what}; choose uneven='ceil' or 'balanced', and list the lengths of any parts"
        if self.halo is not None:
            return f"{what}; choose uneven='ceil' or 'balanced'"
        if type(lengths) is int:
            return f"{what}; choose uneven='ceil'"
        rules = "'ceil' (PyTorch), 'balanced' (numpy.array_split)" + ("" if lengths else ", 'pad'")
        return f"{what}; choose uneven={rules} or 'repeat'"

    @property
    def _axis(self):
        return self.axes[0] if len(self.axes) == 1 else self.axes

    @property
    def _options(self):
        return self.options()

    @property
    def _key(self):
        return (
            self.axes, self.uneven, self.unit, self.sizes, self.parts, self.cyclic, self.ways,
            self.zigzag, self.halo, self.periodic,
        )

    def __eq__(self, other):
        return self._key == other._key if isinstance(other, Cut) else NotImplemented

    def __hash__(self):
        return hash(self._key)

    def __reduce__(self):
        return partial(Cut, self.axes, **self.options()), ()

    def __repr__(self):
        return f"Cut({self._axis!r}" + "".join([f", {name}={value!r}" for name, value in self.options().items()]) + ")"


@cython.final
cdef class Interleave:
    """Interleave(parts, groups, *, blocks=1)

    Reorder a dim before it is cut: the first of `groups` equal pieces of every part, then the second, and so on.

    blocks: the dim is this many blocks of `sum(parts)`, and each is reordered within itself. For `h` heads of size `d`,
        `Interleave((d // 2, d // 2), d // 2, blocks=h)` turns rotary halves into pairs.

    >>> import layoutmath as lm
    >>> grouped = lm.Layout(lm.Mesh({"tp": 2}), ((lm.Interleave((4, 2, 2), 2), "tp"),))
    >>> grouped.runs((8,), 1)
    ([(2, 4), (5, 6), (7, 8)],)
    """

    def __cinit__(self, parts, groups, *, blocks=1):
        self.parts = read_lengths(parts, "parts", MAX_PARTS)
        self.groups = read_int(groups, "groups", 1)
        self.blocks = read_int(blocks, "blocks", 1)
        if <object>self.blocks * sum(self.parts) > MAX_SIZE:
            raise LayoutError(f"blocks is {blocks}, so the length of the dim overflows the limit of 2**62")
        for part in self.parts:
            if part % self.groups:
                raise LayoutError(f"groups is {self.groups}, but must divide every part, and one is {part} long")
        self.bounds = packed(accumulate(self.parts, initial=0))

    cdef const int64_t* section_bounds(self) noexcept:
        return <const int64_t*>PyBytes_AS_STRING(self.bounds)

    def __eq__(self, other):
        if not isinstance(other, Interleave):
            return NotImplemented
        return self.parts == other.parts and self.groups == other.groups and self.blocks == other.blocks

    def __hash__(self):
        return hash((self.parts, self.groups, self.blocks))

    def __reduce__(self):
        return partial(Interleave, blocks=self.blocks), (self.parts, self.groups)

    def __repr__(self):
        blocks = f", blocks={self.blocks}" if self.blocks > 1 else ""
        return f"Interleave({self.parts}, {self.groups}{blocks})"
