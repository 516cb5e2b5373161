"""A failure as an orchestrator needs it: what went wrong, where, and whether to try again."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from streampca.errors import (
    InputError,
    MissingFileError,
    StorageError,
    StreamPCAError,
    redact,
)

# The formats' libraries tell an unfinished file from a damaged one only by their words.
_UNFINISHED = re.compile(
    "the file is (truncated|empty)|the file ends (before|inside)"
    "|it changed after it was opened|open for writ"
    "|Unable to (synchronously )?open file"  # HDF5 writes its header last, and may take no lock.
    "|magic bytes not found in footer|Parquet file size is"
    "|EOF: reading"  # NumPy
    "|not a zip file"
)
# Waiting frees no space, and grants no rights.
_LASTING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_DENIED_STATUSES = (401, 403)
# It stops before the `:KEY` that names an array in the file.
_URL = re.compile(r"[\w+.:-]+://[^/\s]*[^:\s]*")


@dataclass(frozen=True)
class Failure:
    error: str
    message: str
    status: int
    retryable: bool = False
    path: str | None = None

    def summary(self) -> dict[str, Any]:
        place = {"path": self.path} if self.path else {}
        found = {"error": self.error, "message": redact(self.message)}
        return found | place | {"retryable": self.retryable}


def failure_of(error: Exception, arguments: Sequence[str]) -> Failure:
    name = type(error).__name__
    if isinstance(error, MemoryError):
        return Failure(name, "the machine ran out of memory. Set --memory to what is free.", 1)
    if not isinstance(error, StreamPCAError):
        return Failure(name, f"{name}: {error}\nRun it with --debug for the traceback.", 1)
    message, path = str(error), _path_in(error, arguments)
    if _is_absent(error):
        return Failure(name, f"{message} If it has yet to arrive, try again later.", 1, True, path)
    is_lasting = any(map(_is_lasting, _chain(error)))
    if isinstance(error, InputError) and _UNFINISHED.search(message) and not is_lasting:
        advice = "If it is still being written, try again later."
        return Failure(name, f"{message} {advice}", 1, True, path)
    is_away = isinstance(error, StorageError) and not is_lasting
    return Failure(name, message, 2 if isinstance(error, ValueError) else 1, is_away, path)


def _is_absent(error: Exception) -> bool:
    """An absent model or part is reported again, in the same words, as a ModelError."""
    return any(
        isinstance(one, MissingFileError) and str(one) == str(error) for one in _chain(error)
    )


def _is_lasting(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or getattr(error, "errno", None) in _LASTING_ERRNOS
        or getattr(error, "status", None) in _DENIED_STATUSES
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _path_in(error: Exception, arguments: Sequence[str]) -> str | None:
    """A message begins with its place, if it has one. An array's key may follow the path."""
    line = redact(str(error)).partition("\n")[0]
    place = line.partition(": ")[0]
    if url := _URL.match(place):
        return url[0]
    if _is_absent(error) or place in arguments:
        return place
    starts = [line[: end.start()] for end in re.finditer("[:, ]", line)]
    return next(filter(os.path.exists, reversed(starts)), None)
