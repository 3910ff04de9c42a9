"""The prompt, from the command line or a file."""

import sys
from pathlib import Path

from flashcomm._text import read_text

LARGEST_FILE = 64 << 20


def read_prompt(text: str | None, file: str | None) -> str:
    """The prompt from `--prompt` or `--prompt-file`. A file's final line ends are not part of it."""
    what = "the prompt" if file is None else f"the prompt file '{file}'"
    if file is not None:
        try:
            with sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as stream:
                text = read_text(stream, LARGEST_FILE, what).rstrip("\n")
        except OSError as error:
            raise ValueError(f"cannot read {what}: {error.strerror}") from None
    if not text or not text.strip():
        raise ValueError(f"{what} is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid text in this terminal's encoding") from None
    return text
