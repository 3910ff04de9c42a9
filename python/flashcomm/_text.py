"""Reads a text file as people save it."""

import codecs
from typing import BinaryIO

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(stream: BinaryIO, limit: int, what: str) -> str:
    """The text of a file of at most `limit` bytes, with plain line ends. Errors call the file `what`."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{what} is larger than {limit >> 20} MiB")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise ValueError(f"{what} is not {name} (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{what} holds NUL bytes, so it is binary or UTF-16 without a mark")
    return text.replace("\r\n", "\n").replace("\r", "\n")
