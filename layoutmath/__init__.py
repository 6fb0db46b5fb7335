"""Which rank holds which part of a tensor, and what must move when that changes."""

from layoutmath.errors import LayoutError

__all__ = ["LayoutError"]
