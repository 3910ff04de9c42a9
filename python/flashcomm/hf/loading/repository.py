"""Finds the files of a model and of its adapter, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ADAPTER_CONFIG = "adapter_config.json"


class Repository:
    """A folder, or a repository on the hub. The hub's cache is locked, so ranks never fetch a file twice."""

    def __init__(self, name_or_path: str | os.PathLike[str], subfolder: str = "", **hub: Any) -> None:
        self.name = os.path.expanduser(name_or_path)
        self.is_local = os.path.isdir(self.name)
        self.folder = Path(self.name, subfolder)  # for the hub, its place in the cache once a file is found
        self._subfolder, self._hub = subfolder, hub

    def find(self, file: str) -> Path | None:
        """The path of a file, downloaded if need be, or None if there is no such file."""
        if self.is_local:
            return self.folder / file if (self.folder / file).is_file() else None
        from transformers.utils.hub import cached_file

        try:
            found = cached_file(
                self.name, file, subfolder=self._subfolder, _raise_exceptions_for_missing_entries=False, **self._hub
            )
        except (OSError, ValueError) as error:
            raise self.not_found(one_line(error)) from error
        if found is None:
            return None
        # The cache names a snapshot after its commit. Later files come from that one, even if the branch moves.
        self._hub["revision"] = Path(found).parents[len(Path(self._subfolder, file).parts) - 1].name
        self.folder = Path(found).parents[len(Path(file).parts) - 1]
        return Path(found)

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads into `folder` those of `files` that it lacks, several at a time."""
        from transformers.utils.hub import cached_files

        wanted = [file for file in files if self._hub.get("force_download") or not (self.folder / file).is_file()]
        if wanted and not self.is_local:
            cached_files(self.name, wanted, subfolder=self._subfolder, **self._hub)

    def require(self, file: str) -> Path:
        if found := self.find(file):
            return found
        if self.is_local:
            raise FileNotFoundError(f"the folder '{self.folder}' has no {file}")
        raise self.not_found(f"{Path(self._subfolder, file)} is not in the cache, and could not be fetched")

    def not_found(self, cause: str) -> FileNotFoundError:
        return FileNotFoundError(f"'{self.name}' is neither a folder nor a model that the hub serves: {cause}")


def locate(
    name_or_path: str | os.PathLike[str], adapter: str | os.PathLike[str] | None, hub: dict[str, Any]
) -> tuple[Repository, Repository | None]:
    """Where the model is, and where its adapter is if it has one."""
    model = Repository(name_or_path, **hub)
    access = {name: value for name, value in hub.items() if name not in ("revision", "subfolder")}
    beside = None
    if file := model.find(ADAPTER_CONFIG):
        beside = model
        if not _holds_model(model):
            settings = read_json(file)
            if not (base := settings.get("base_model_name_or_path")):
                raise ValueError(f"'{file}' names no base model; load that model, with adapter='{model.name}'")
            model = Repository(base, revision=settings.get("revision"), **access)
    return model, Repository(adapter, **access) if adapter else beside


def locate_gguf(
    name_or_path: str | os.PathLike[str], file: str | os.PathLike[str] | None, hub: dict[str, Any]
) -> tuple[Repository, str] | None:
    """The repository and the file in it, if a GGUF is meant. Any path of a file means one."""
    if file is not None:
        return Repository(name_or_path, **hub), os.fspath(file)
    path = Path(name_or_path).expanduser()
    if os.path.isfile(path):
        return Repository(path.parent), path.name
    if path.suffix.lower() == ".gguf" and not os.path.isdir(path):
        raise FileNotFoundError(f"there is no file '{path}'; for one on the hub, pass its repository and gguf_file=")
    return None


def _holds_model(repository: Repository) -> bool:
    """Whether an adapter has its model beside it. As in transformers, one on the hub goes on the model it names."""
    if not (repository.is_local and repository.find("config.json")):
        return False
    weights = [*repository.folder.glob("*.safetensors*"), *repository.folder.glob("pytorch_model*")]
    return any(not file.name.startswith("adapter_") for file in weights)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"'{file}' is damaged: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"'{file}' is damaged: it holds no JSON object")
    return content


def one_line(error: Exception) -> str:
    """An error of transformers, without the advice that it gives its own callers."""
    return " ".join(str(error).split()).partition(" If ")[0]
