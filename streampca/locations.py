"""Local paths and URLs behind one face, with the secrets of a URL kept out of sight."""

import errno
import glob
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, TypeVar

import xxhash

from streampca.errors import (
    InputError,
    MissingFileError,
    MissingPackageError,
    StorageError,
    StreamPCAError,
    redact,
)

T = TypeVar("T")

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_WILDCARD = re.compile(r"[*?[]")
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "created")
RETRY_PAUSES = (0.2, 1.0, 3.0)


@dataclass(frozen=True)
class Location:
    """A file or a folder. Shown as the user spelled it, and opened by its absolute path."""

    path: str = field(repr=False)
    shown: str
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    #: The folder that was given as an input, if this is one of its files.
    within: "Location | None" = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, path: Any, storage_options: Mapping[str, Any] | None = None) -> "Location":
        text = os.fsdecode(path).removeprefix("file://")
        if _URL.match(text):
            return cls(text.rstrip("/"), redact(text), storage_options)
        return cls(os.path.abspath(os.path.expanduser(text)), text)

    def __str__(self) -> str:
        return self.shown

    @property
    def is_remote(self) -> bool:
        return bool(_URL.match(self.path))

    @cached_property
    def identity(self) -> str:
        """One spelling for each file, which is safe to store."""
        return redact(self.path) if self.is_remote else os.path.realpath(self.path)

    @property
    def suffix(self) -> str:
        return os.path.splitext(redact(self.path))[1].lower()

    @property
    def filesystem(self) -> Any:
        import fsspec

        # A cached listing would hide a file that has changed since.
        options = {"use_listings_cache": False, **(self.storage_options or {})}
        try:
            return fsspec.url_to_fs(self.path, **options)[0]
        except ImportError as error:
            raise MissingPackageError(f"{self}: {error}") from None

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path}/{name}", shown=f"{self.shown.rstrip('/')}/{name}")

    def exists(self) -> bool:
        return self.filesystem.exists(self.path) if self.is_remote else os.path.exists(self.path)

    def is_folder(self) -> bool:
        if self.is_remote:
            return self.suffix == ".zarr" or self.filesystem.info(self.path)["type"] == "directory"
        return os.path.isdir(self.path)

    def open(self) -> IO[bytes]:
        """An unbuffered reader."""
        if self.is_remote:
            return self.filesystem.open(self.path, "rb", cache_type="none")
        return open(self.path, "rb", buffering=0)

    def files(self) -> list["Location"]:
        """Every file below this folder, sorted."""
        root = self.filesystem.info(self.path)["name"].rstrip("/")
        return [self / name[len(root) + 1 :] for name in sorted(self.filesystem.find(self.path))]

    def stamp(self) -> str:
        """A text that changes whenever the file, or any file below the folder, does."""
        versions = self._remote_versions() if self.is_remote else _local_versions(self.path)
        return xxhash.xxh3_128_hexdigest(repr(sorted(versions)).encode())

    def _remote_versions(self) -> Iterator[tuple[Any, ...]]:
        filesystem = self.filesystem
        # Each request costs a round trip, and a web server need not list its folders.
        listed = self.suffix == ".zarr" and not self.path.startswith("http")
        top = {"type": "directory"} if listed else filesystem.info(self.path)
        below = filesystem.find(self.path, detail=True) if top["type"] == "directory" else {"": top}
        for name, info in below.items():
            yield (name, *(str(info.get(key)) for key in _VERSION_FIELDS))


def _local_versions(path: str) -> Iterator[tuple[Any, ...]]:
    # A folder's own times say nothing of the files below it.
    if os.path.isdir(path):
        for name in os.listdir(path):
            yield from _local_versions(os.path.join(path, name))
    else:
        status = os.stat(path)
        yield (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def expand(
    pattern: Any,
    storage_options: Mapping[str, Any] | None = None,
    unless_named: Location | None = None,
) -> list[Location]:
    """The files that a path, a URL or a glob names, sorted. A glob skips `unless_named`."""
    location = Location.of(pattern, storage_options)
    if not _WILDCARD.search(location.shown) or retrying(location, location.exists):
        return [location]
    if location.is_remote:
        filesystem = location.filesystem
        names = retrying(location, lambda: filesystem.glob(location.path))
        matches = [filesystem.unstrip_protocol(name) for name in names]
    else:
        matches = _local_matches(os.path.expanduser(location.shown))
    found = [Location.of(match, storage_options) for match in sorted(matches)]
    if unless_named:
        found = [match for match in found if match.identity != unless_named.identity]
    if not found:
        raise InputError(f"{location}: no file matches this pattern. Check the folder and name.")
    return found


def _local_matches(pattern: str) -> list[str]:
    # Brackets in the name of a folder that exists are a part of that name.
    folder, rest = os.path.split(pattern)
    while folder and not os.path.isdir(folder):
        folder, name = os.path.split(folder)
        rest = os.path.join(name, rest)
    return glob.glob(os.path.join(glob.escape(folder), rest), recursive=True)


@contextmanager
def reading(place: object, what: str = "cannot be read") -> Iterator[None]:
    """Turn whatever a format's library raises into an error that names the place."""
    try:
        yield
    except (StreamPCAError, MemoryError):
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{place}: no such file. Check the path.") from None
    except Exception as error:
        cause = redact(str(error)).strip() or type(error).__name__
        remote = bool(_URL.match(str(place)))
        failed = remote and not isinstance(error, ValueError | EOFError)
        failed = failed or getattr(error, "errno", None) in (errno.EIO, errno.ESTALE, errno.EMFILE)
        kind = StorageError if failed else InputError
        advice = "Check the storage and its keys, and run it again." if failed else _advice(error)
        # The chained error of a remote store may quote a signed URL.
        raise kind(f"{place}: {what}: {cause}. {advice}") from (None if remote else error)


def _advice(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return "Check its permissions."
    if isinstance(error, BlockingIOError):
        return "Another program has it open for writing: wait until that ends."
    return "It may be truncated or damaged: copy or write it again."


def retrying(place: object, action: Callable[[], T]) -> T:
    """Run a read, and run it again if a remote store fails."""
    for pause in RETRY_PAUSES:
        try:
            with reading(place):
                return action()
        except StorageError:
            time.sleep(pause)
    with reading(place):
        return action()
