"""An error of a rank, as it reaches the process that started it."""

import contextlib
import pickle
import time
import traceback
from collections.abc import Mapping
from typing import NamedTuple

from flashcomm.ranks.pickling import dumps


class Failure(NamedTuple):
    """An error of a rank, or its end."""

    text: str
    kind: str = ""  # the error's class; empty if the process has ended
    traceback: str = ""
    may_be_echo: bool = False  # a rank whose peer has failed gets a RuntimeError, from flashcomm or from torch
    time: float = 0
    pickled: bytes = b""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        now, pickled = time.monotonic(), b""
        with contextlib.suppress(Exception):
            pickled = dumps(error)
        lines = "".join(traceback.format_exception(error))
        return cls(str(error).strip(), type(error).__name__, lines, isinstance(error, RuntimeError), now, pickled)

    def error(self) -> Exception | None:
        """The error itself, if it can be rebuilt here."""
        with contextlib.suppress(Exception):
            if isinstance(error := pickle.loads(self.pickled), Exception):
                return error
        return None


class RankError(RuntimeError):
    """Names a rank that raised an error or died. Its cause holds that rank's traceback."""

    def __init__(self, rank: int, failure: Failure) -> None:
        super().__init__(rank, failure)
        self.rank, self.failure = rank, failure
        if failure.traceback:
            self.__cause__ = RuntimeError(f"on rank {rank}:\n{failure.traceback}")

    def __str__(self) -> str:
        text, kind = self.failure.text, self.failure.kind
        return f"rank {self.rank} raised {kind}: {text}".removesuffix(": ") if kind else f"rank {self.rank} {text}"


def first_cause(failures: Mapping[int, Failure]) -> RankError:
    """A death, or else the earliest error; but one that a peer's failure cannot have caused comes first."""
    rank = min(failures, key=lambda rank: (failures[rank].may_be_echo, failures[rank].time))
    return RankError(rank, failures[rank])


def as_one_error(failures: Mapping[int, Failure], ranks: int) -> Exception:
    """What all ranks raised, as a model in one process would raise it; or else a `RankError`."""
    cause = first_cause(failures)
    alike = sum(failure.kind == cause.failure.kind for failure in failures.values())
    error = cause.failure.error() if alike == ranks else None
    if error is None or type(error) is RuntimeError:
        return cause
    error.__cause__ = cause.__cause__
    return error
