"""Putting an output in place: whole or not at all, and never over an input."""

import glob
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from streampca.errors import ModelError, OutputError, StorageError, StreamPCAError, redact
from streampca.storage.locations import Location

log = logging.getLogger("streampca")
#: Marks a remote folder that is still being written, and so may be cleared.
_UNFINISHED = ".streampca-unfinished"


@dataclass(frozen=True)
class Target:
    """Where an output goes, and what it must keep clear of."""

    location: Location
    overwrite: bool = False
    protected: Iterable[Location] = ()
    #: Its stamp when its content was read. If it now has another, that change would be lost.
    stamp: str | None = None

    def check(self) -> None:
        """Refuse what would lose data or fail. Called before the work, and again at its end."""
        with write_errors(self.location):
            self._check_inputs()
            if self.location.is_remote:
                self._check_remote()
            else:
                self._check_local(Path(self.location.identity))
            if self.stamp and self.location.exists() and self.location.stamp() != self.stamp:
                raise ModelError(
                    f"{self.location}: another run has written it since it was loaded, and saving "
                    "would lose that run's rows. Load it again and repeat the update, or save "
                    "elsewhere."
                )

    def _check_inputs(self) -> None:
        own = self.location.identity
        for other in self.protected:
            theirs = other.identity
            nested = any(
                f"{a}{os.sep}".startswith(f"{b}{os.sep}") for a, b in [(own, theirs), (theirs, own)]
            )
            with suppress(OSError):  # A hard link, or a file system that ignores case.
                nested = nested or os.path.samefile(own, theirs)
            if nested:
                raise OutputError(
                    f"{self.location}: the output would replace, hold or lie inside {other}, which "
                    "this job reads. Choose another path."
                )

    def _check_local(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise OutputError(f"{self.location}: its folder does not exist. Create it first.")
        if not os.access(path.parent, os.W_OK):
            raise PermissionError("its folder is not writable")
        is_zarr = any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))
        if path.exists() and not (path.is_file() or (is_zarr and self.location.suffix == ".zarr")):
            raise OutputError(
                f"{self.location}: this is not a file, and a folder is replaced only if it and "
                "the output are Zarr stores. Choose another path."
            )
        if path.exists():
            self._check_overwrite()

    def _check_remote(self) -> None:
        if not self.location.exists() or (self.location / _UNFINISHED).exists():
            return
        if self.location.is_folder():
            raise OutputError(
                f"{self.location}: it exists, and a remote folder is never replaced. "
                "Delete it, or choose another path."
            )
        self._check_overwrite()

    def _check_overwrite(self) -> None:
        if not self.overwrite:
            raise OutputError(
                f"{self.location}: it exists. Replace it with overwrite=True (--overwrite), or "
                "choose another path."
            )


@contextmanager
def write_errors(place: object) -> Iterator[None]:
    """Turn a failure of the storage into an error that names the output."""
    try:
        yield
    except StreamPCAError:
        raise
    except (OSError, RuntimeError) as error:
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if number and number > 0 else redact(str(error))
        raise StorageError(
            f"{place}: cannot be written: {cause}. Check the free space and the permissions; "
            "nothing was replaced."
        ) from (None if "://" in str(place) else error)


def beside(location: Location, ending: str) -> Path:
    """A hidden neighbour of a local output, which no glob of inputs will match."""
    path = Path(location.identity)
    return path.with_name(f".{path.name}.{ending}")


@contextmanager
def locked(location: Location) -> Iterator[None]:
    """Be the only writer of a local output. The lock ends with the process, however that ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(beside(location, "lock"), is_singleton=True)
    with write_errors(location):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another run that is writing %s", location)
            lock.acquire()
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            # Removed while it is held: whoever waits on the old file sees that, and starts over.
            with suppress(OSError):
                os.unlink(lock.lock_file)
        lock.release()


@contextmanager
def publishing(target: Target, *, durable: bool = False) -> Iterator[Location]:
    """Gives the place to write at. On success, what is there becomes the target.

    With `durable`, the bytes reach the disk first, so that a power cut cannot lose both versions.
    """
    target.check()
    location = target.location
    with write_errors(location):
        if not location.is_remote:
            with locked(location), _local_draft(target, durable) as draft:
                yield Location(str(draft), location.shown)
        elif location.suffix == ".zarr":
            with _remote_folder(location):
                yield location
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield (local := Location(os.path.join(folder, "draft"), location.shown))
                location.filesystem.put_file(local.path, location.path)


@contextmanager
def _local_draft(target: Target, durable: bool) -> Iterator[Path]:
    path, old = Path(target.location.identity), beside(target.location, "old")
    if old.exists() and not path.exists():  # An earlier run died between its two renames.
        old.rename(path)
    _remove_leftovers(target.location)
    # The name is new each time, since the workers of a killed run may still be writing.
    draft = beside(target.location, f"draft-{secrets.token_hex(4)}")
    try:
        yield draft
        target.check()
        if durable:
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
        if path.is_file() and draft.is_file():
            shutil.copymode(path, draft)
        elif path.exists():  # One rename cannot replace a folder.
            path.rename(old)
        draft.replace(path)
        _remove(old)
    finally:
        _remove(draft)


@contextmanager
def _remote_folder(location: Location) -> Iterator[None]:
    """An object store has no rename. The writer makes the folder whole by writing metadata last."""
    files, marker = location.filesystem, (location / _UNFINISHED).path
    if location.exists():
        files.rm(location.path, recursive=True)
    files.pipe_file(marker, b"")
    try:
        yield
    except Exception:
        with suppress(OSError):
            files.rm(location.path, recursive=True)
        raise
    files.rm_file(marker)


def discard(location: Location) -> None:
    """Remove a file, and whatever a killed run left while writing it."""
    if not location.is_remote:
        with locked(location):
            _remove_leftovers(location)
            _remove(Path(location.path))
    elif location.exists():
        location.filesystem.rm_file(location.path)


def _remove_leftovers(location: Location) -> None:
    drafts = glob.glob(glob.escape(str(beside(location, "draft-"))) + "*")
    for leftover in (beside(location, "old"), *map(Path, drafts)):
        _remove(leftover)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
