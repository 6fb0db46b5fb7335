"""Patterns of tensor names, which can be matched and filled in again, and so renamed in both directions."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from layoutmath.errors import LayoutError

Fields = dict[str, str]

_PLACEHOLDER = re.compile(r"\{([A-Za-z][A-Za-z0-9_]*)\}")
_WORD = re.compile(r"[A-Za-z]+|[0-9]+")
_NUMBER = re.compile(r"[0-9]+")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_CONTEXT = 8  # characters before a number, which tell whether a pattern spells that number out


class Pattern:
    """`*` is any text, and `{name}` is a number. The stars are the fields `_1`, `_2` and so on."""

    def __init__(self, text: str) -> None:
        self.text = text
        # The text between the stars: literals, with a field between each two.
        self.chunks = [_PLACEHOLDER.split(chunk) for chunk in text.split("*")]
        numbers = [field for chunk in self.chunks for field in chunk[1::2]]
        if len(text) > 1000 or len(set(numbers)) < len(numbers):
            raise LayoutError(f"the pattern {text!r:.80} repeats a placeholder, or is longer than 1000 characters")
        if any(not literal.strip("0123456789") for chunk in self.chunks for literal in chunk[2:-1:2]):
            raise LayoutError(f"the pattern {text!r:.80} has nothing that tells two of its numbers apart")
        if any(brace in literal for chunk in self.chunks for literal in chunk[::2] for brace in "{}"):
            raise LayoutError(f"the pattern {text!r:.80} has a brace that is no placeholder such as {{layer}}")
        self.fields = {*numbers, *(f"_{star}" for star in range(1, len(self.chunks)))}

    @cached_property
    def _expression(self) -> re.Pattern[str]:
        first, *others = map(_chunk_expression, self.chunks)
        # Every star but the last takes the least that it can and keeps it, so that matching never backtracks far.
        middle = "".join(
            f"(?=(?P<_kept{star}>(?P<_{star}>.*?){chunk}))(?P=_kept{star})" for star, chunk in enumerate(others[:-1], 1)
        )
        last = f"(?P<_{len(others)}>.*?){others[-1]}" if others else ""
        return re.compile(first + middle + last, re.DOTALL)

    def spans(self, name: str) -> dict[str, slice] | None:
        """Where each field is in `name`, if that matches."""
        if not self.fields:
            return {} if name == self.text else None
        found = self._expression.fullmatch(name)
        return None if found is None else {field: slice(*found.span(field)) for field in self.fields}

    def match(self, name: str) -> Fields | None:
        spans = self.spans(name)
        return None if spans is None else {field: name[span] for field, span in spans.items()}

    def words(self) -> list[str]:
        """Runs of letters, or of digits, that every matching name has whole. One beside a field may be only a part."""
        text = _PLACEHOLDER.sub("*", self.text)
        return [
            word[0]
            for word in _WORD.finditer(text)
            if not text.endswith("*", 0, word.start()) and not text.startswith("*", word.end())
        ]

    def number_contexts(self) -> list[str]:
        """The text just before each number that the pattern spells out."""
        literals = [literal for chunk in self.chunks for literal in chunk[::2]]
        return [before[-_CONTEXT:] for literal in literals for before in _NUMBER.split(literal)[:-1]]

    def fill(self, fields: Mapping[str, str]) -> str:
        parts = []
        for star, chunk in enumerate(self.chunks):
            parts.append(fields[f"_{star}"] if star else "")
            parts += [fields[part] if index % 2 else part for index, part in enumerate(chunk)]
        return "".join(parts)


def _chunk_expression(chunk: list[str]) -> str:
    return "".join(f"(?P<{part}>[0-9]{{1,9}})" if index % 2 else re.escape(part) for index, part in enumerate(chunk))


class Match(NamedTuple):
    """The position of a pattern in its list, and where its fields are in the name."""

    position: int
    spans: dict[str, slice]
    last_star: slice

    def fields(self, name: str) -> Fields:
        return {field: name[span] for field, span in self.spans.items()}

    def span(self, field: str) -> slice:
        """An empty one, if the pattern has no such field."""
        return self.spans.get(field, slice(0))

    def number(self, field: str, name: str) -> int | None:
        return int(name[self.spans[field]]) if field in self.spans else None


def mask_of(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass").translate(_DIGITS_TO_ZERO)


class PatternList:
    """Finds the patterns that a name matches, at a cost that hardly grows with their number or that of the names.

    Names that differ only in their numbers, such as `layers.12.up` and `layers.47.up`, match the same patterns with
    the fields in the same places. So answers are kept by the name's *mask*, `layers.00.up`, and by those of its
    numbers that a pattern may spell out, such as the 1 of `fc1`. A new kind of name is tried only against the
    patterns whose rarest word it has.
    """

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._contexts = {context for pattern in patterns for context in pattern.number_contexts()}
        words = [pattern.words() for pattern in patterns]
        frequency = Counter(word for own in words for word in own)
        self._by_word: dict[str, list[int]] = {}
        for position, own in enumerate(words):
            self._by_word.setdefault(min(own, key=frequency.__getitem__, default=""), []).append(position)
        self._spelled: dict[bytes, list[slice]] = {}
        self._answers: dict[bytes, list[Match]] = {}

    def matches(self, name: str) -> list[Match]:
        """In the order of the patterns."""
        key = mask_of(name)
        spelled = self._spelled.get(key)
        if spelled is None:
            spelled = self._spelled[key] = self._spelled_numbers(name)
        for span in spelled:
            key += b"\xff" + name[span].encode()  # that byte is in no UTF-8 text
        answer = self._answers.get(key)
        if answer is None:
            answer = self._answers[key] = self._search(name)
        return answer

    def tells_apart(self, name: str) -> bool:
        """Whether another name with the same mask may match other patterns."""
        return bool(self._spelled_numbers(name))

    def _spelled_numbers(self, name: str) -> list[slice]:
        spelled = []
        for number in _NUMBER.finditer(name):
            before = name[max(number.start() - _CONTEXT, 0) : number.start()]
            if any(before[start:] in self._contexts for start in range(len(before) + 1)):
                spelled.append(slice(*number.span()))
        return spelled

    def _search(self, name: str) -> list[Match]:
        positions = [position for word in {"", *_WORD.findall(name)} for position in self._by_word.get(word, ())]
        matches = []
        for position in sorted(positions):
            pattern = self._patterns[position]
            if (spans := pattern.spans(name)) is not None:
                matches.append(Match(position, spans, spans.get(f"_{len(pattern.chunks) - 1}", slice(0))))
        return matches
