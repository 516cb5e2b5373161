"""Putting an output in place, whole or not at all. Nothing else is ever replaced or deleted."""

import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from streampca.errors import ModelError, OutputError, StorageError, StreamPCAError, listing, redact
from streampca.storage import s3
from streampca.storage.locations import Location
from streampca.storage.neighbours import (
    holding_lock,
    left_behind,
    new_neighbour,
    remove,
    take_over_access,
)
from streampca.storage.stores import UNFINISHED, files_below, other_things


@dataclass(frozen=True)
class Target:
    """Where an output goes, and what it must keep clear of."""

    location: Location
    overwrite: bool = False
    protected: Iterable[Location] = ()
    #: Its `output_stamp` when it was read. If it now has another, that change would be lost.
    stamp: str | None = None

    def check(self) -> None:
        """Refuse what would lose data or fail. Called before the work, and again at its end."""
        with write_errors(self.location):
            self._check_inputs()
            if self.location.is_remote:
                self._check_remote()
            else:
                self._check_local(Path(self.location.identity))
            if self.stamp and self.location.exists() and output_stamp(self.location) != self.stamp:
                raise _written_meanwhile(self.location)

    def _check_inputs(self) -> None:
        own = self.location.identity
        inside = _as_prefix(self.location)
        for other in self.protected:
            theirs, prefix = other.identity, _as_prefix(other)
            nested = inside.startswith(prefix) or prefix.startswith(inside)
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
        is_zarr = path.is_dir() and self.location.is_zarr()
        if path.exists() and not (path.is_file() or (is_zarr and self.location.suffix == ".zarr")):
            raise OutputError(
                f"{self.location}: this is not a file, and a folder is replaced only if it and "
                "the output are Zarr stores. Choose another path."
            )
        if is_zarr:
            self._check_store()
        if path.exists():
            self._check_overwrite()

    def _check_remote(self) -> None:
        if not self.location.exists():
            return
        if not self.location.is_folder():
            self._check_overwrite()
        elif self.location.suffix == ".zarr" and (self.location / UNFINISHED).exists():
            self._check_store()
        else:
            raise OutputError(
                f"{self.location}: it exists, and a remote folder is never replaced. "
                "Delete it, or choose another path."
            )

    def _check_store(self) -> None:
        if others := other_things(self.location):
            raise OutputError(
                f"{self.location}: replacing this store would delete what else it holds: "
                f"{listing(others)}. Choose another path."
            )

    def _check_overwrite(self) -> None:
        if not self.overwrite:
            raise OutputError(
                f"{self.location}: it exists. Replace it with overwrite=True (--overwrite), or "
                "choose another path."
            )


def _as_prefix(location: Location) -> str:
    """How all that lies at or below it begins, whichever name its protocol goes by."""
    path = re.sub("^s3a:", "s3:", re.sub("^gcs:", "gs:", location.identity))
    return path.replace(os.sep, "/") + "/"


def output_stamp(location: Location) -> str:
    """Changes whenever the file does. On S3 it is the ETag, which a write can depend on."""
    if s3.is_s3(location):
        return location.filesystem.info(location.path, refresh=True).get("ETag", "")
    return location.stamp()


def _written_meanwhile(location: Location) -> ModelError:
    return ModelError(
        f"{location}: another run has written it since it was loaded, and saving would lose that "
        "run's rows. Load it again and repeat the update, or save elsewhere."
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


@contextmanager
def locked(location: Location) -> Iterator[None]:
    """Be the only writer of a local output. An object store has no locks: see `_upload`."""
    with ExitStack() as stack:
        if not location.is_remote:
            with write_errors(location):
                stack.enter_context(holding_lock(Path(location.identity)))
        yield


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
            with _remote_store(location):
                yield location
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield (local := Location(os.path.join(folder, "draft"), location.shown))
                _upload(local.path, target)


def publish_file(target: Target, write: Callable[[str], None]) -> str:
    """Publish, durably, what `write` puts at a path. Returns the stamp of just that version."""
    target.check()
    with write_errors(target.location), locked(target.location):
        if target.location.is_remote:
            with tempfile.TemporaryDirectory() as folder:
                write(path := os.path.join(folder, "draft"))
                return _upload(path, target)
        with _local_draft(target, durable=True) as draft:
            write(str(draft))
        return output_stamp(target.location)


@contextmanager
def _local_draft(target: Target, durable: bool) -> Iterator[Path]:
    path = Path(target.location.identity)
    _clear_up_after_killed_runs(path)
    draft, old = new_neighbour(path, "draft"), new_neighbour(path, "old")
    try:
        yield draft
        target.check()
        if durable:
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
        if path.exists():
            take_over_access(path, draft)
            if path.is_dir() or draft.is_dir():  # One rename cannot replace a folder.
                path.rename(old)
        draft.replace(path)
        remove(old)
    finally:
        remove(draft)


def _clear_up_after_killed_runs(path: Path) -> None:
    with suppress(PermissionError):  # A folder may be writable and not readable.
        for old in left_behind(path, "old"):
            if not path.exists():  # It died between its two renames.
                old.rename(path)
            remove(old)
        for draft in left_behind(path, "draft"):
            remove(draft)


def _upload(path: str, target: Target) -> str:
    """Returns the new stamp. Only S3 can rule out a write between our check and our own."""
    target.check()
    location = target.location
    if not s3.is_s3(location):
        location.filesystem.put_file(path, location.path)
        return output_stamp(location)
    if target.stamp and location.exists():
        condition = {"IfMatch": target.stamp}
    else:
        condition = {"IfNoneMatch": "*"} if target.stamp or not target.overwrite else {}
    if (stamp := s3.upload(path, location, condition)) is None:
        target.check()
        raise _written_meanwhile(location)
    return stamp


@contextmanager
def _remote_store(store: Location) -> Iterator[None]:
    """An object store has no rename. The writer makes the folder whole by writing metadata last."""
    files, marker, token = store.filesystem, (store / UNFINISHED).path, secrets.token_bytes(16)

    def is_ours() -> bool:
        return files.exists(marker) and files.cat_file(marker) == token

    def clear() -> None:
        for key in set(files_below(store)) - {UNFINISHED}:
            files.rm_file((store / key).path)  # `rm` would take the path for a glob.

    is_left_over = store.exists()
    files.pipe_file(marker, token)
    if is_left_over:
        clear()
    try:
        yield
    except Exception:
        with suppress(OSError):
            if is_ours() and not other_things(store):
                clear()
                files.rm_file(marker)
        raise
    if not is_ours():
        raise OutputError(
            f"{store}: another run has begun to write it too, so it may hold rows of both. "
            "Give each run a path of its own."
        )
    files.rm_file(marker)


def discard(location: Location, is_ours: Callable[[Location], bool]) -> None:
    """Remove a file if it is ours, and whatever a killed run left while writing it."""
    with write_errors(location), locked(location):
        if not location.is_remote:
            _clear_up_after_killed_runs(Path(location.identity))
        if not is_ours(location):
            return
        if location.is_remote:
            location.filesystem.rm_file(location.path)
        else:
            os.unlink(location.identity)
