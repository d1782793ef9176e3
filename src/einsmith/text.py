"""Text files as people save them, on any operating system."""

from __future__ import annotations

import json
from typing import IO

from einsmith.errors import Error

_DOS_END_OF_FILE = "\x1a"


def read_text(file: IO[bytes], name: object, most_bytes: int, refusal: type[Error] = Error) -> str:
    """Unicode, told apart as JSON's readers do it. Any other encoding would be a guess."""
    data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise refusal(f"{name} is too large: it may have at most {most_bytes:,} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        byte, encoding = error.object[error.start], error.encoding.upper()
        cause = f"line {line} is not valid {encoding}, at the byte 0x{byte:02x}"
    else:
        if "\0" not in text:
            return text.rstrip(_DOS_END_OF_FILE)
        cause = "it holds zero bytes, as binary files do"
    raise refusal(
        f"{name} is not a text file in UTF-8, or in UTF-16 with a byte-order mark: {cause}."
        " Save it as UTF-8"
    )
