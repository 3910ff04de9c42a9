"""The release of transformers that models need."""

from types import ModuleType

_OLDEST_TRANSFORMERS = "5.5"


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("models need transformers: install flashcomm with its [models] extra") from error
    from packaging.version import Version

    if Version(transformers.__version__).release < Version(_OLDEST_TRANSFORMERS).release:
        raise ImportError(
            f"transformers {transformers.__version__} is installed, but flashcomm's models need "
            f"{_OLDEST_TRANSFORMERS} or later; upgrade it"
        )
    return transformers
