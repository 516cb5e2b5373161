"""Checkpoints: what a job has finished so far, saved now and then so that it can resume."""

import json
import logging
import os
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import InputError, OutputError, StorageError
from streampca.stopping import saving_before_long_calls
from streampca.storage.locations import Location, retrying
from streampca.storage.publish import Target, discard, publishing

log = logging.getLogger("streampca")
_MOST_SHARE = 0.03
# An interrupted job has five seconds to go.
_LAST_SAVE_SECONDS = 3.0
_ASSUMED_BYTES_PER_SECOND = 200e6
_TYPES: dict[str, type] = {}
# A ZIP file has its first member's name at this offset, so even a damaged checkpoint is known.
_INDEX, _NAME_OFFSET = "streampca_checkpoint", 30


def storable(*types: type) -> None:
    """Allow some dataclasses in checkpoints. No other type is ever built from a file."""
    _TYPES.update({kind.__name__: kind for kind in types})


def is_checkpoint(location: Location) -> bool:
    return (_head(location) or b"")[_NAME_OFFSET:] == _INDEX.encode()


def place_beside(model: Location) -> Location:
    """MODEL.checkpoint, or the first numbered name after it that holds nothing of the user's."""
    endings = (f".checkpoint{number if number > 1 else ''}" for number in count(1))
    places = (replace(model, path=model.path + end, shown=model.shown + end) for end in endings)
    return next(place for place in places if not _is_taken(place) or is_checkpoint(place))


def _is_taken(location: Location) -> bool:
    if location.is_remote:
        return retrying(location, location.exists)
    return os.path.lexists(location.path)


def _head(location: Location) -> bytes | None:
    """The first bytes of a file. None if it is no file, or not ours to read."""

    def read() -> bytes | None:
        if not location.is_remote and not os.path.isfile(location.path):
            return None
        if not location.exists() or location.is_folder():
            return None
        with location.open() as file:
            return file.read(_NAME_OFFSET + len(_INDEX))

    try:
        return retrying(location, read)
    except InputError:
        return None


def _target_at(location: Location) -> Target:
    """An empty file, as `mkstemp` makes, has nothing to lose."""
    may_replace = is_checkpoint(location) or _head(location) == b""
    # Asked again after the existence check, since a twin of this job may have just written one.
    if not may_replace and retrying(location, location.exists) and not is_checkpoint(location):
        raise OutputError(f"{location}: it exists, and is not a checkpoint. Choose another path.")
    return Target(location, overwrite=True)


class Checkpoint:
    """Named values, each of which is whole whenever it is put. With no location, only in memory."""

    def __init__(self, location: Location | None = None, interval: float = 60) -> None:
        self.location, self.interval = location, interval
        #: Set while a task writes into a value in place, until the next `put`.
        self.is_torn = False
        self._values: dict[str, Any] = {}
        self._job, self._unsaved, self._owns_file = "", False, False
        self._due, self._rate = time.monotonic() + interval, _ASSUMED_BYTES_PER_SECOND

    def begin(self, job: str) -> None:
        """Start a job, from its checkpoint if there is one. `job` covers all that shapes it."""
        self._job, self._values, self._unsaved = job, {}, False
        if (location := self.location) is None or not is_checkpoint(location):
            return
        try:
            values = retrying(location, lambda: _read(location, job))
        except InputError:
            log.info("%s is damaged, so the job starts afresh", location)
            return
        self._values, self._owns_file = values, bool(values)
        found = "Resuming from %s" if self._values else "%s is of another job, and is not used"
        log.info(found, self.location)

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def put(self, values: dict[str, Any], replacing: tuple[str, ...] = ()) -> None:
        kept = {name: value for name, value in self._values.items() if name not in replacing}
        self._values, self._unsaved, self.is_torn = kept | values, True, False
        if time.monotonic() >= self._due:
            self._save()

    @contextmanager
    def kept_on_failure(self) -> Iterator[None]:
        """Keep the checkpoint if running the same job again can help, and else remove it."""
        if self.location:
            _target_at(self.location).check()
        try:
            with saving_before_long_calls(self._save_for_a_stop):
                yield
        except ValueError:
            if self._owns_file:
                self._discard()
            raise
        except BaseException:
            self._save_for_a_stop()
            raise
        self._discard()

    def _discard(self) -> None:
        try:
            if self.location:
                discard(self.location, is_checkpoint)
        except (StorageError, OutputError) as error:
            log.warning("The checkpoint was not removed. %s", error)

    def _save_for_a_stop(self) -> None:
        if self._unsaved and not self.is_torn:
            self._save(within=_LAST_SAVE_SECONDS)

    def _save(self, within: float = np.inf) -> None:
        if self.location is None:
            return
        started, arrays = time.monotonic(), {}  # type: ignore[var-annotated]
        index = json.dumps(
            {"job": self._job, "values": _stored(list(self._values.items()), arrays)}
        )
        size = len(index) + sum(array.nbytes for array in arrays.values())
        if size / self._rate > within:
            return
        try:
            with (
                publishing(_target_at(self.location)) as draft,
                open(draft.path, "wb") as file,
            ):
                first: dict[str, Any] = {_INDEX: np.frombuffer(index.encode(), np.uint8)}
                np.savez(file, **first, **arrays)
            self._unsaved, self._owns_file = False, True
        except (StorageError, OutputError) as error:
            log.warning("Going on without a new checkpoint. %s", error)
        cost = time.monotonic() - started
        self._rate = size / cost if cost > 0.1 else self._rate
        self._due = time.monotonic() + max(self.interval, cost / _MOST_SHARE)


def _read(location: Location, job: str) -> dict[str, Any]:
    """Nothing, if it is of another job."""
    try:
        with location.open() as file, np.load(file, allow_pickle=False) as arrays:
            index = json.loads(arrays[_INDEX].tobytes())
            return dict(_restored(index["values"], arrays)) if index["job"] == job else {}
    except (KeyError, TypeError, zipfile.BadZipFile) as error:
        if isinstance(error.__context__, OSError):  # zipfile takes a failed read for damage.
            raise error.__context__ from None
        raise ValueError("it is damaged") from error


def _stored(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[name := f"array_{len(arrays)}"] = value
        return {"array": name}
    if is_dataclass(value):
        members = {one.name: _stored(getattr(value, one.name), arrays) for one in fields(value)}
        return {"type": type(value).__name__, "members": members}
    if isinstance(value, list | tuple):
        return [_stored(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: Any, arrays: Any) -> Any:
    if isinstance(value, list):
        return tuple(_restored(item, arrays) for item in value)
    if isinstance(value, dict) and "array" in value:
        return arrays[value["array"]]
    if isinstance(value, dict):
        members = {name: _restored(member, arrays) for name, member in value["members"].items()}
        return _TYPES[value["type"]](**members)
    return value
