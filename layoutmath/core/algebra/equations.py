"""Read an einsum equation, as `numpy.einsum` does."""

from collections import Counter
from functools import lru_cache
from string import ascii_letters
from typing import NamedTuple

from layoutmath.errors import LayoutError


class Equation(NamedTuple):
    """The labels of each operand's dims and of the result's, as indices into `names`."""

    operands: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    names: tuple[str, ...]


@lru_cache(maxsize=1024)
def parse(equation: str, ndims: tuple[int, ...]) -> Equation:
    """`ndims` has each operand's number of dims, which decides what "..." stands for."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(ndims):
        raise LayoutError(f"equation is {equation!r:.80}, which has {len(terms)} operands, but shapes has {len(ndims)}")
    widths = [_ellipsis_width(term, ndim, equation) for term, ndim in zip(terms, ndims, strict=True)]
    operands = [_labels(term, width, equation) for term, width in zip(terms, widths, strict=True)]
    counts = Counter(label for labels in operands for label in labels)
    if not arrow:
        output = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    if max(widths) and "..." not in output:
        raise LayoutError(f"equation is {equation!r:.80}, whose operands have '...'; put it in the result too")
    result = _labels(output, max(widths), equation)
    for label in result:
        if label not in counts or result.count(label) > 1:
            raise LayoutError(f"equation is {equation!r:.80}, whose result has {label!r} twice, or from no operand")
    names = list(counts)
    numbered = tuple(tuple(map(names.index, labels)) for labels in operands)
    return Equation(numbered, tuple(map(names.index, result)), tuple(names))


def _ellipsis_width(term: str, ndim: int, equation: str) -> int:
    width = ndim - len(term.replace("...", ""))
    if width < 0 or (width and "..." not in term):
        raise LayoutError(f"equation is {equation!r:.80}, but {term!r} does not fit its operand, which has {ndim} dims")
    return width


def _labels(term: str, width: int, equation: str) -> list[str]:
    """The dims of "..." are named by their distance from its end, since that is how they broadcast."""
    before, ellipsis, after = term.partition("...")
    if not set(before + after) <= set(ascii_letters):
        raise LayoutError(f"equation is {equation!r:.80}, but {term!r} may have only letters and one '...'")
    return [*before, *(f"...[{i}]" for i in range(-width, 0) if ellipsis), *after]
