"""Patterns of tensor names, which can be matched and filled in again, and so renamed in both directions."""

import re
from collections.abc import Mapping

from layoutmath.errors import LayoutError

Fields = dict[str, str]

_PLACEHOLDER = re.compile(r"\{([A-Za-z][A-Za-z0-9_]*)\}")


class Pattern:
    """`*` is any text, and `{name}` is a number. The stars are the fields `_1`, `_2` and so on."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.chunks = [
            _PLACEHOLDER.split(chunk) for chunk in text.split("*")
        ]  # literals, with a field between each two
        numbers = [field for chunk in self.chunks for field in chunk[1::2]]
        if len(text) > 1000 or len(set(numbers)) < len(numbers):
            raise LayoutError(f"the pattern {text!r:.80} repeats a placeholder, or is longer than 1000 characters")
        if any(not literal.strip("0123456789") for chunk in self.chunks for literal in chunk[2:-1:2]):
            raise LayoutError(f"the pattern {text!r:.80} has nothing that tells two of its numbers apart")
        if any(brace in literal for chunk in self.chunks for literal in chunk[::2] for brace in "{}"):
            raise LayoutError(f"the pattern {text!r:.80} has a brace that is no placeholder such as {{layer}}")
        self.fields = {*numbers, *(f"_{star}" for star in range(1, len(self.chunks)))}

        first, *others = map(_expression, self.chunks)
        # Every star but the last takes the least that it can and keeps it, so that matching never backtracks far.
        middle = "".join(
            f"(?=(?P<_kept{star}>(?P<_{star}>.*?){chunk}))(?P=_kept{star})" for star, chunk in enumerate(others[:-1], 1)
        )
        last = f"(?P<_{len(others)}>.*?){others[-1]}" if others else ""
        self.expression = re.compile(first + middle + last, re.DOTALL)

    def match(self, name: str) -> Fields | None:
        found = self.expression.fullmatch(name)
        return None if found is None else {field: found[field] for field in self.fields}

    def fill(self, fields: Mapping[str, str]) -> str:
        parts = []
        for star, chunk in enumerate(self.chunks):
            parts.append(fields[f"_{star}"] if star else "")
            parts += [fields[part] if index % 2 else part for index, part in enumerate(chunk)]
        return "".join(parts)


def _expression(chunk: list[str]) -> str:
    return "".join(f"(?P<{part}>[0-9]{{1,9}})" if index % 2 else re.escape(part) for index, part in enumerate(chunk))
