"""The steps of a matrix's two dims, as steps of the flattened matrix; and back. None means that no step says it.

A cut of the rows is a cut of the flattened matrix at multiples of a row's length. A cut of the columns is a cut of the
flattened matrix with a part for each row. Both need a number that is the same on all ranks: the first how long a row
is by then, and the second how many rows are left. So of the two dims, the one that is cut evenly goes first.
"""

from libc.stdint cimport int64_t

from layoutmath.core.algebra.steps cimport even_parts, length_after, stretch_count
from layoutmath.core.checks cimport MAX_PARTS, MAX_SIZE, ceil_div
from layoutmath.core.cuts cimport Cut, Interleave
from layoutmath.core.indexing.shapes cimport VARIES


cdef Cut changed(Cut cut, dict options):
    return Cut(cut.axes, **{**cut.options(), **options})


cdef Cut evenly(Cut cut, int64_t parts, tuple halo):
    """A cut by the same axes that divides `parts` equal parts into equal stretches."""
    if cut.zigzag and parts > MAX_PARTS:
        return None
    if cut.unit is None and cut.uneven is not None and (cut.parts or 1) == parts and halo is cut.halo:
        return cut
    keeps_rule = cut.uneven is not None and (parts == 1 or (cut.uneven == "ceil" and not cut.zigzag))
    return cut.in_equal_parts(parts, cut.uneven if keeps_rule else "error", halo)


cdef tuple times(tuple lengths, int64_t factor):
    return None if lengths is None else tuple([length * factor for length in lengths])


cdef tuple over(tuple lengths, int64_t divisor):
    return None if lengths is None else tuple([length // divisor for length in lengths])


cdef bint are_multiples(tuple lengths, object divisor) except -1:
    for length in lengths or ():
        if length % divisor:
            return False
    return True


cdef object flatten_row_step(Mesh mesh, object step, int64_t rows, int64_t columns):
    if columns == 1:
        return step
    if type(step) is Interleave:
        return Interleave(times(step.parts, columns), step.groups, blocks=step.blocks)
    cdef Cut cut = step
    cdef int64_t parts = even_parts(mesh, cut, rows)
    halo = times(cut.halo, columns)
    if halo is not None and max(sum(halo), <object>rows * columns) > MAX_SIZE // 4:
        return None
    if parts:
        return evenly(cut, parts, halo)
    if cut.cyclic is not None:
        return changed(cut, {"cyclic": cut.cyclic * columns})
    if cut.sizes is not None:
        return changed(cut, {"sizes": times(cut.sizes, columns), "halo": halo})
    scaled_parts = times(cut.parts, columns) if type(cut.parts) is tuple else cut.parts
    return changed(cut, {"unit": (cut.unit or 1) * columns, "parts": scaled_parts, "halo": halo})


cdef tuple listed_parts(Mesh mesh, Cut cut, int64_t n):
    """The lengths of the sections that a cut sees in `n`, or None if they are too many."""
    if type(cut.parts) is tuple:
        return cut.parts
    if cut.cyclic is not None:
        period = cut.cyclic * stretch_count(mesh, cut)
    else:
        period = ceil_div(ceil_div(n, cut.unit or 1), cut.parts or 1) * (cut.unit or 1)
    count, rest = divmod(n, period)
    if count > MAX_PARTS:
        return None
    return (period,) * count + ((rest,) if rest else ())


cdef object flatten_column_step(Mesh mesh, object step, int64_t rows, int64_t columns):
    if rows == 1:
        return step
    if type(step) is Interleave:
        return Interleave(step.parts, step.groups, blocks=step.blocks * rows)
    cdef Cut cut = step
    cdef int64_t parts = even_parts(mesh, cut, columns)
    if parts:
        return evenly(cut, parts * rows, None)
    if cut.sizes is not None or cut.uneven == "pad":
        return None
    if type(cut.parts) is not tuple and not cut.zigzag:
        if cut.uneven == "error" or (cut.uneven == "ceil" and cut.unit is None and cut.parts is None):
            return changed(cut, {"parts": (cut.parts or 1) * rows})
    sections = None if columns == VARIES else listed_parts(mesh, cut, columns)
    if sections is None or len(sections) > MAX_PARTS // rows:
        return None
    if cut.cyclic is not None:
        return Cut(cut.axes, uneven="ceil", unit=cut.cyclic, parts=sections * rows)
    return changed(cut, {"parts": sections * rows})


cdef int64_t add_row_cuts(list steps, Mesh mesh, tuple cuts, int64_t rows, int64_t columns) except -2:
    """Add the flattened cuts, and return how many rows they leave."""
    for cut in cuts:
        steps.append(flatten_row_step(mesh, cut, rows, columns))
        rows = length_after(mesh, cut, rows)
    return rows


cdef int64_t add_column_cuts(list steps, Mesh mesh, tuple cuts, int64_t rows, int64_t columns) except -2:
    for cut in cuts:
        steps.append(flatten_column_step(mesh, cut, rows, columns))
        columns = length_after(mesh, cut, columns)
    return columns


cdef inline bint has_halo(tuple steps) noexcept:
    return len(steps) > 0 and type(steps[len(steps) - 1]) is Cut and (<Cut>steps[len(steps) - 1]).halo is not None


cdef inline bint is_reordered(tuple steps) noexcept:
    return len(steps) > 0 and type(steps[0]) is Interleave


cdef tuple unless_missing(list steps):
    for step in steps:
        if step is None:
            return None
    return tuple(steps)


cdef tuple merge_steps(Mesh mesh, tuple of_rows, int64_t rows, tuple of_columns, int64_t columns):
    """The steps of the flattened matrix."""
    cdef list order = [], steps
    cdef int64_t left
    if (has_halo(of_rows) and of_columns) or (has_halo(of_columns) and (rows > 1 or of_rows)):
        return None
    if is_reordered(of_rows) and is_reordered(of_columns):
        return None
    if is_reordered(of_rows):
        order, of_rows = [flatten_row_step(mesh, of_rows[0], rows, columns)], of_rows[1:]
    elif is_reordered(of_columns):
        order, of_columns = [flatten_column_step(mesh, of_columns[0], rows, columns)], of_columns[1:]

    steps = order.copy()
    left = add_row_cuts(steps, mesh, of_rows, rows, columns)
    if left != VARIES or not of_columns:
        add_column_cuts(steps, mesh, of_columns, left, columns)
        if (merged := unless_missing(steps)) is not None:
            return merged
    steps = order
    left = add_column_cuts(steps, mesh, of_columns, rows, columns)
    if left == VARIES:
        return None
    add_row_cuts(steps, mesh, of_rows, rows, left)
    return unless_missing(steps)


cdef bint is_even_at_any_scale(Mesh mesh, Cut cut, int64_t rows) except -1:
    """Whether a cut names no lengths, and divides the rows evenly, so that their length does not matter."""
    if cut.unit is not None or cut.sizes is not None or cut.cyclic is not None or cut.halo is not None:
        return False
    return type(cut.parts) is not tuple and even_parts(mesh, cut, rows) > 0


cdef object as_row_step(Mesh mesh, object step, int64_t rows, int64_t columns):
    """A step of the flattened matrix as a step of its rows, if it keeps every row whole."""
    if columns == VARIES:
        return step if is_even_at_any_scale(mesh, step, rows) else None
    if columns == 1:
        return step
    if type(step) is Interleave:
        if not are_multiples(step.parts, step.groups * columns):
            return None
        return Interleave(over(step.parts, columns), step.groups, blocks=step.blocks)
    cdef Cut cut = step
    cdef int64_t n = VARIES if rows == VARIES else rows * columns
    cdef int64_t parts = even_parts(mesh, cut, n), stretches = stretch_count(mesh, cut)
    cdef tuple listed = cut.parts if type(cut.parts) is tuple else None
    if not (are_multiples(cut.halo, columns) and are_multiples(cut.sizes, columns) and are_multiples(listed, columns)):
        return None
    halo = over(cut.halo, columns)
    if parts:
        return None if n // parts // stretches % columns else evenly(cut, parts, halo)
    if cut.cyclic is not None:
        return None if cut.cyclic % columns else changed(cut, {"cyclic": cut.cyclic // columns})
    if cut.sizes is not None:
        return changed(cut, {"sizes": over(cut.sizes, columns), "halo": halo})

    options = {"parts": cut.parts if listed is None else over(listed, columns), "halo": halo, "unit": None}
    unit = cut.unit or 1
    if unit % columns == 0:
        return changed(cut, {**options, "unit": unit // columns})
    if listed is not None and are_multiples(listed, <object>stretches * columns):
        return changed(cut, options) if are_multiples(listed, stretches * unit) else None
    if cut.parts is None and n != VARIES and cut.uneven in ("ceil", "pad"):
        share = ceil_div(ceil_div(n, unit), stretches) * unit
        if share % columns == 0:
            is_usual = share // columns == ceil_div(rows, stretches)
            return changed(cut, options if is_usual else {**options, "unit": share // columns})
    if type(cut.parts) is int and cut.uneven == "ceil" and unit == 1 and n != VARIES and rows % cut.parts == 0:
        return cut if ceil_div(n // cut.parts, stretches) % columns == 0 else None
    return None


cdef object as_column_step(Mesh mesh, object step, int64_t rows, int64_t columns):
    """A step of the flattened matrix as a step of its columns, if it does the same to every row."""
    if rows == 1:
        return step
    if type(step) is Interleave:
        return None if step.blocks % rows else Interleave(step.parts, step.groups, blocks=step.blocks // rows)
    cdef Cut cut = step
    if cut.cyclic is not None:
        return cut if even_parts(mesh, cut, columns) else None
    if rows == VARIES:
        return None
    cdef int64_t n = VARIES if columns == VARIES else rows * columns, parts = even_parts(mesh, cut, n)
    if parts:
        return None if parts % rows else evenly(cut, parts // rows, None)
    if type(cut.parts) is tuple:
        of_a_row = cut.parts[:len(cut.parts) // rows]
        if of_a_row * rows != cut.parts:
            return None
        return changed(cut, {"parts": of_a_row if len(of_a_row) > 1 else None})
    parts = cut.parts or 1
    are_equal = cut.uneven == "error" or (cut.unit is None and parts == rows)
    if parts % rows == 0 and (are_equal or (n != VARIES and n % (cut.parts * (cut.unit or 1)) == 0)):
        return changed(cut, {"parts": parts // rows if parts > rows else None})
    return None


cdef tuple split_steps(Mesh mesh, tuple steps, int64_t rows, int64_t columns):
    """The steps of the rows and those of the columns, as a pair."""
    cdef list of_rows = [], of_columns = []
    cdef bint is_framed = has_halo(steps)
    if rows == 1:
        return (), steps
    for step in steps:
        if (found := as_row_step(mesh, step, rows, columns)) is not None:
            of_rows.append(found)
            rows = length_after(mesh, found, rows)
        elif not is_framed and (found := as_column_step(mesh, step, rows, columns)) is not None:
            of_columns.append(found)
            columns = length_after(mesh, found, columns)
        else:
            return None
    return tuple(of_rows), tuple(of_columns)
