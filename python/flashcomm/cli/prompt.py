"""Reads a prompt as people type and save it."""

import codecs
import sys
from pathlib import Path

LARGEST_FILE = 64 << 20

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_prompt(text: str | None, file: str | None) -> str:
    """The prompt from `--prompt` or `--prompt-file`. A file's final line ends are not part of it."""
    if file is not None:
        text = _decode(_read(file), file).replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
    if not text or not text.strip():
        raise ValueError("the prompt is empty" if file is None else f"the prompt file '{file}' is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid text in this terminal's encoding") from None
    return text


def _read(file: str) -> bytes:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as stream:
            data = stream.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read the prompt file '{file}': {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise ValueError(f"the prompt file '{file}' is larger than {LARGEST_FILE >> 20} MiB")
    return data


def _decode(data: bytes, file: str) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        name = encoding.removesuffix("-sig").upper()
        raise ValueError(f"the prompt file '{file}' is not {name} (at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"the prompt file '{file}' holds NUL bytes, so it is binary or UTF-16 without a mark")
    return text
