"""The protobuf wire format.

A library would need each message in memory, and a `.ckpt` is one message as large as the model. This reader hands out
the places of fields, so that the long ones are never touched.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

from layoutmath.errors import LayoutError

Span = tuple[int, int]  # the start and the stop of a message or a string


class Bytes(Protocol):
    def __getitem__(self, index: slice, /) -> bytes: ...


def _varint(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : min(at + 10, stop)]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise LayoutError(f"the protobuf is truncated or damaged: the number at byte {at} does not end")


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


class Overrun(LayoutError):
    """A field that ends after the message that holds it."""

    def __init__(self, span: Span, stop: int) -> None:
        super().__init__(
            f"the protobuf is truncated: it ends at byte {stop}, inside a field of bytes [{span[0]}, {span[1]})"
        )
        self.span = span


def fields(data: Bytes, span: Span) -> Iterator[tuple[int, int | Span]]:
    """The number and the value of each field of a message: an integer, or the span of anything else."""
    at, stop = span
    while at < stop:
        key, start = _varint(data, at, stop)
        number, wire = key >> 3, key & 7
        if not number or wire not in (0, 1, 2, 5):
            raise LayoutError(f"not protobuf, or encrypted or damaged: byte {at} starts no field")
        if wire == 0:
            value, at = _varint(data, start, stop)
            yield number, _signed(value)
            continue
        length, start = _varint(data, start, stop) if wire == 2 else (8 if wire == 1 else 4, start)
        at = start + length
        if at > stop:
            raise Overrun((start, at), stop)
        yield number, (start, at)


class Message:
    """The fields of one message, by number. As in protobuf, the last of a field that is not repeated counts."""

    def __init__(self, data: Bytes, span: Span) -> None:
        self.data = data
        self.found: dict[int, list[int | Span]] = {}
        for number, value in fields(data, span):
            self.found.setdefault(number, []).append(value)

    def spans(self, number: int) -> list[Span]:
        values = self.found.get(number, [])
        spans = [value for value in values if isinstance(value, tuple)]
        if len(spans) < len(values):
            raise LayoutError(f"protobuf field {number} is a number, where a message or a string belongs")
        return spans

    def span(self, number: int, what: str) -> Span:
        spans = self.spans(number)
        if not spans:
            raise LayoutError(f"the protobuf lacks {what}")
        return spans[-1]

    def messages(self, number: int) -> list["Message"]:
        return [Message(self.data, span) for span in self.spans(number)]

    def text(self, number: int, what: str, limit: int = 1 << 16) -> str:
        start, stop = self.span(number, what)
        if stop - start > limit:
            raise LayoutError(f"{what} at byte {start} is longer than the limit of {limit:,} bytes")
        try:
            return self.data[start:stop].decode()
        except UnicodeDecodeError:
            raise LayoutError(f"{what} at byte {start} is not UTF-8") from None

    def integers(self, number: int, limit: int = 1 << 20) -> tuple[int, ...]:
        """A repeated number, packed or not."""
        numbers = []
        for value in self.found.get(number, []):
            if isinstance(value, int):
                numbers.append(value)
                continue
            at, stop = value
            while at < stop:
                if len(numbers) >= limit:
                    raise LayoutError(f"the list at byte {value[0]} is longer than the limit of {limit:,}")
                item, at = _varint(self.data, at, stop)
                numbers.append(_signed(item))
        return tuple(numbers)

    def integer(self, number: int) -> int:
        return (0, *self.integers(number))[-1]


def _encode(value: int) -> bytes:
    value %= 1 << 64
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def numbers(number: int, values: Iterable[int]) -> bytes:
    """A field of numbers, not packed."""
    return b"".join(_encode(number << 3) + _encode(value) for value in values)


def nested(number: int, content: bytes, to_follow: int = 0) -> bytes:
    """A string or a message, whose last `to_follow` bytes the caller writes."""
    return _encode(number << 3 | 2) + _encode(len(content) + to_follow) + content
