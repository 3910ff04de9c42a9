"""Reads a text file as people save it."""

import json
from typing import BinaryIO


def read_text(stream: BinaryIO, limit: int, what: str) -> str:
    """The text of a file of at most `limit` bytes, with plain line ends. Errors call the file `what`."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{what} is larger than {limit >> 20} MiB")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise ValueError(f"{what} is not {name} (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{what} holds NUL bytes, so it is binary or UTF-16 without a mark")
    return text.replace("\r\n", "\n").replace("\r", "\n")
