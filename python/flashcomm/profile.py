"""The file in which `flashcomm tune` keeps its measurements, and from which `auto` takes them."""

import json
import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from flashcomm._hardware import device_name
from flashcomm._text import read_text
from flashcomm.config import COMM_MODES, clean, normalize, parse_choice, parse_integer, trim

FORMAT = 1
_MAX_FILE_BYTES = 1 << 20
_OPS = ("mm_all_reduce", "mm_reduce_scatter", "all_gather_mm")
_DTYPES = ("float32", "bfloat16", "float16", "int8")


class TunedRoute(NamedTuple):
    """The fastest way found to run one op, for the whole `[tokens, k] @ [k, n]` over all ranks."""

    op: str
    dtype: str
    k: int
    n: int
    tokens: int
    fused: bool
    comm_mode: str = "auto"
    chunks: int = 0  # for a fused route on c10d; 0 leaves it to the back end


class Profile(NamedTuple):
    hardware: str
    backend: str
    group_size: int
    fc1_min_tokens: int | None  # None for never
    routes: list[TunedRoute]


def chosen_path() -> Path | bool:
    """What FLASHCOMM_PROFILE says: a file, True for the default one, or False for none."""
    text = os.environ.get("FLASHCOMM_PROFILE", "")
    word = normalize(text)
    if word in ("", "auto", "on", "off", "none"):
        return word not in ("off", "none")
    return Path(trim(text)).expanduser()


def default_path(hardware: str, backend: str, group_size: int) -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "flashcomm")
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', hardware.lower()).strip('-')}-{backend}-{group_size}.json"


def load_for(backend: str, group_size: int, device: str) -> Profile | None:
    """The profile that a group should follow. The extension calls this on its rank 0, where it must not raise."""
    path: Any = None
    try:
        path, here = chosen_path(), (device_name(device), backend, group_size)
        if path is False or (path is True and not os.path.exists(path := default_path(*here))):
            return None
        profile = read(path)
        if profile[:3] != here:
            raise ValueError(
                "it was made for {2} ranks of {0} on {1}, not {5} of {3} on {4}".format(*profile[:3], *here)
            )
    except (OSError, ValueError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        logging.getLogger("flashcomm").warning("ignoring the profile '%s', so the defaults apply: %s", path, cause)
        return None
    return profile


def read(path: Path) -> Profile:
    with path.open("rb") as stream:
        text = read_text(stream, _MAX_FILE_BYTES, "it")
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from None
    if _number(data, "format", 1) > FORMAT:
        raise ValueError(f"its format is {data['format']}, and this flashcomm reads only up to {FORMAT}; upgrade it")
    never = _field(data, "fc1_min_tokens", int, type(None)) is None
    return Profile(
        _field(data, "hardware", str).replace("\u00a0", " ").strip(),
        clean(_field(data, "backend", str)),
        _number(data, "group_size", 1),
        None if never else _number(data, "fc1_min_tokens"),
        [_route(entry) for entry in _field(data, "routes", list)],
    )


def _route(entry: Any) -> TunedRoute:
    op, dtype = _choice(entry, "op", _OPS), _choice(entry, "dtype", _DTYPES)
    k, n, tokens = (_number(entry, name) for name in ("k", "n", "tokens"))
    fused, comm_mode = _field(entry, "fused", bool), _choice(entry, "comm_mode", COMM_MODES)
    return TunedRoute(op, dtype, k, n, tokens, fused, comm_mode, _number(entry, "chunks", 0, 1024))


def _field(data: Any, name: str, *types: type) -> Any:
    if not isinstance(data, dict) or name not in data:
        raise ValueError(f"it is damaged: '{name}' is missing")
    if type(data[name]) not in types:
        raise ValueError(f"it is damaged: '{name}' is {data[name]!r:.40}, not {types[0].__name__}")
    return data[name]


def _number(data: Any, name: str, minimum: int = 0, maximum: int = 1 << 62) -> int:
    return parse_integer(f"it is damaged: '{name}'", _field(data, name, int), minimum, maximum)


def _choice(data: Any, name: str, choices: tuple[str, ...]) -> str:
    return parse_choice(f"it is damaged: '{name}'", _field(data, name, str), choices)


def check_destination(path: Path) -> None:
    """Refuses a place that cannot be written, or that holds anything but a profile of a known format."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        if path.exists() and path.stat().st_size:
            read(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"cannot write the profile '{path}': {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"will not replace '{path}', which cannot be read as a profile: {error}") from None


def write(profile: Profile, path: Path) -> None:
    """Writes one route a line. A reader sees the old file or the new one, never a part."""
    head = {"format": FORMAT, **profile._asdict()}
    routes = ",\n".join(f"    {json.dumps(route._asdict())}" for route in head.pop("routes"))
    fields = "".join(f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in head.items())
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with Path(folder, path.name).open("w") as stream:
            stream.write(f'{{\n{fields}  "routes": [\n{routes}\n  ]\n}}\n')
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(stream.name, path)
