"""Text from users' files."""

import json

from layoutmath.errors import LayoutError


def decode_text(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise LayoutError(f"byte {error.start} is not {error.encoding.upper()} text; save the file as UTF-8") from None
