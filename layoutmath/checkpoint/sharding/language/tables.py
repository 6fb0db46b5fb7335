"""Two forms that every part of a rule file has."""

from typing import Any

from layoutmath.checkpoint.parsing import expect, listing
from layoutmath.errors import LayoutError


def table_of(value: object, what: str, *keys: str) -> dict[str, Any]:
    """A table that has no keys but these."""
    table = expect(value, dict, what)
    if unknown := [key for key in table if key not in keys]:
        raise LayoutError(f"{what} has the unknown key {listing(unknown)}; its keys are {', '.join(keys)}")
    return table


def several(value: object) -> list[Any]:
    """A list, for which its one item may stand."""
    return value if isinstance(value, list) else [value]
