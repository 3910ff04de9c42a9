"""The file in which `flashcomm tune` keeps its measurements. The library itself reads it, in csrc/comm/profile."""

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from flashcomm._native import _C

FORMAT = 1
UNTUNED = -1  # in place of a threshold


class TunedRoute(NamedTuple):
    """The fastest way found to run one op, for the whole `[tokens, k] @ [k, n]` over all ranks."""

    op: str
    dtype: str
    k: int
    n: int
    tokens: int
    fused: bool
    comm_mode: str = "auto"
    chunks: int = 0  # for a fused route on c10d or ucx; 0 leaves it to the back end
    wire: str = "exact"


class Profile(NamedTuple):
    hardware: str
    backend: str
    group_size: int
    fc1_min_tokens: int | None  # None for never
    routes: list[TunedRoute]
    overlap_min_tokens: int | None = UNTUNED


def followed_path(hardware: str, backend: str, group_size: int) -> Path | None:
    """The file that such a group would read; None if FLASHCOMM_PROFILE is off."""
    path = _C.profile_path((hardware, backend, group_size))
    return Path(os.fsdecode(path)) if path else None


def default_path(hardware: str, backend: str, group_size: int) -> Path:
    return Path(os.fsdecode(_C.default_profile_path((hardware, backend, group_size))))


def read(path: Path) -> Profile:
    profile = Profile(*_C.read_profile(os.fsencode(path)))
    return profile._replace(routes=[TunedRoute(*route) for route in profile.routes])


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
    if profile.overlap_min_tokens == UNTUNED:
        del head["overlap_min_tokens"]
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
