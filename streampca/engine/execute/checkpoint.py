"""Checkpoints: what a job has finished so far, saved now and then so that it can resume."""

import json
import logging
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import StorageError
from streampca.stopping import saving_before_long_calls
from streampca.storage.locations import Location
from streampca.storage.publish import Target, discard, publishing

log = logging.getLogger("streampca")
_MOST_SHARE = 0.03
# An interrupted job has five seconds to go.
_LAST_SAVE_SECONDS = 3.0
_ASSUMED_BYTES_PER_SECOND = 200e6
_TYPES: dict[str, type] = {}


def storable(*types: type) -> None:
    """Allow some dataclasses in checkpoints. No other type is ever built from a file."""
    _TYPES.update({kind.__name__: kind for kind in types})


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
        if self.location is None or not self.location.exists():
            return
        try:
            with self.location.open() as file, np.load(file, allow_pickle=False) as arrays:
                index = json.loads(arrays["index"].tobytes())
                if index["job"] == job:
                    self._values, self._owns_file = dict(_restored(index["values"], arrays)), True
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            log.info("%s is damaged, so the job starts afresh", self.location)
            return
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
        try:
            with saving_before_long_calls(self._save_for_a_stop):
                yield
        except ValueError:
            if self.location and self._owns_file:
                discard(self.location)
            raise
        except BaseException:
            self._save_for_a_stop()
            raise
        if self.location:
            discard(self.location)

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
                publishing(Target(self.location, overwrite=True)) as draft,
                open(draft.path, "wb") as file,
            ):
                np.savez(file, index=np.frombuffer(index.encode(), np.uint8), **arrays)
            self._unsaved, self._owns_file = False, True
        except StorageError as error:
            log.warning("Going on without a new checkpoint. %s", error)
        cost = time.monotonic() - started
        self._rate = size / cost if cost > 0.1 else self._rate
        self._due = time.monotonic() + max(self.interval, cost / _MOST_SHARE)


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
