"""Local paths and URLs behind one face, with the secrets of a URL kept out of sight."""

import errno
import hashlib
import os
import re
import stat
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
    without_credentials,
)

T = TypeVar("T")

# fsspec chains URLs, as in simplecache::zip://x.h5::https://host/all.zip.
_URL = re.compile(
    r"(?P<caches>(?:\w+::)*)(?P<url>[A-Za-z][\w+.-]+://[^?]*?(?:\?.*)?)"
    r"(?P<holder>::.*)?",
    re.DOTALL,
)
# The fields with which S3, Google Cloud, CloudFront and Azure sign a URL. They change at each
# signing, and do not choose the file.
_SIGNATURE = re.compile(r"(?i)(x-amz-|x-goog-)?signature=|sig=")
_SIGNING = re.compile(
    r"(?i)(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|awsaccesskeyid|googleaccessid|policy"
    r"|key-pair-id|sig|s[eiprstv]|sip|spr|srt|sdd|sk[estv]|sk[ot]id)="
)
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "created")
ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")
RETRY_PAUSES = (0.2, 1.0, 3.0)


@dataclass(frozen=True)
class Location:
    """A file or a folder. Shown as the user spelled it, and opened by its absolute path."""

    #: For a URL, what `filesystem` calls it.
    path: str = field(repr=False)
    shown: str
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    #: The folder that was given as an input, if this is one of its files.
    within: "Location | None" = field(default=None, repr=False, compare=False)
    #: What stands before and after the path in a chained URL.
    caches: str = field(default="", repr=False, compare=False)
    holder: str = field(default="", repr=False)
    #: Whether it is a folder, if a listing has told already.
    listed_as_folder: bool | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, path: Any, storage_options: Mapping[str, Any] | None = None) -> "Location":
        text = os.fsdecode(path).removeprefix("file://")
        if not (parts := _URL.fullmatch(text)):
            return cls(os.path.abspath(os.path.expanduser(text)), text)
        url, caches, holder = parts["url"], parts["caches"], parts["holder"] or ""
        shown = redact(text.replace("\n", ""))
        url = url if query_of(url) else url.rstrip("/")
        return cls(url, shown, storage_options, caches=caches, holder=holder)

    def __str__(self) -> str:
        return self.shown

    @property
    def url(self) -> str:
        """The whole chain, for a library that calls fsspec itself. It may hold secrets."""
        return self.caches + self.path + self.holder

    @property
    def is_remote(self) -> bool:
        return bool(_URL.match(self.path))

    @property
    def is_web(self) -> bool:
        """A web server need not list its folders, nor admit that they exist."""
        return self.path.startswith(("http://", "https://"))

    @cached_property
    def identity(self) -> str:
        """One spelling for each file, which is safe to store."""
        if not self.is_remote:
            return os.path.realpath(self.path)
        url = (self.path + self.holder).replace("\n", "")
        fields = query_of(url)[1:].split("&")
        if any(map(_SIGNATURE.match, fields)):
            fields = [one for one in fields if not _SIGNING.match(one)]
        if not any(fields):
            return redact(url)
        # A query may choose the file, and may be a secret.
        return f"{redact(url)}#{hashlib.sha256('&'.join(fields).encode()).hexdigest()[:12]}"

    @property
    def name(self) -> str:
        return os.path.basename(redact(self.path).rstrip("/"))

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1].lower()

    @property
    def filesystem(self) -> Any:
        return self._archive if self.holder else self._connect()

    @cached_property
    def _archive(self) -> Any:
        """Kept, since an archive's files are closed when it is collected."""
        return self._connect()

    def _connect(self) -> Any:
        import fsspec

        # A cached listing would hide a file that has changed since.
        fresh = {"use_listings_cache": False}
        options: dict[str, Any] = {**fresh, **(self.storage_options or {})}
        if self.caches:
            protocol = self.path.partition(":")[0]
            options[protocol] = {**fresh, **options.get(protocol, {})}
        try:
            return fsspec.url_to_fs(self.url, **options)[0]
        except ImportError as error:
            raise MissingPackageError(f"{self}: {error}") from None

    def __truediv__(self, name: str) -> "Location":
        query = query_of(self.path)
        path = f"{self.path.removesuffix(query).removesuffix('/')}/{name}{query}"
        if self.holder:
            shown = redact(self.caches + path + self.holder)
        else:
            shown = f"{self.shown.rstrip('/')}/{name}" if self.shown else name
        return replace(self, path=path, shown=shown, listed_as_folder=None)

    def exists(self) -> bool:
        if not self.is_web:
            return (
                self.filesystem.exists(self.path) if self.is_remote else os.path.exists(self.path)
            )
        return self._web_info() is not None  # fsspec's own answer is "no" for any failure.

    def _web_info(self) -> dict[str, Any] | None:
        try:
            return self.filesystem.info(self.path)
        except FileNotFoundError as error:
            # A bucket that may not be listed answers 403 for what it does not hold.
            if (failure := _failure_behind(error)) and getattr(failure, "status", None) != 403:
                raise
            return None

    def is_folder(self) -> bool:
        if not self.is_remote:
            known = self.listed_as_folder
            return os.path.isdir(self.path) if known is None else known
        if self.suffix == ".zarr":  # Asking would cost a round trip.
            return True
        if self.listed_as_folder is not None:
            return self.listed_as_folder
        if not self.is_web:
            return self.filesystem.info(self.path)["type"] == "directory"
        info = self._web_info()
        return (info is None or info.get("mimetype") == "text/html") and self.is_zarr()

    def is_zarr(self) -> bool:
        """Whether this folder is a Zarr store."""
        if self.is_remote and self.suffix == ".zarr":
            return True
        return any((self / name).exists() for name in ZARR_METADATA)

    def open(self) -> IO[bytes]:
        """An unbuffered reader."""
        if self.is_remote:
            return self.filesystem.open(self.path, "rb", cache_type="none")
        return open(self.path, "rb", buffering=0)

    def stamp(self) -> str:
        """A text that changes whenever the file, or any file below the folder, does."""
        versions = self._remote_versions() if self.is_remote else _local_versions(self.path)
        return xxhash.xxh3_128_hexdigest(repr(sorted(versions)).encode())

    def _remote_versions(self) -> Iterator[tuple[Any, ...]]:
        if not self.is_folder():
            below = {"": self.filesystem.info(self.path)}
        elif self.is_web:
            below = dict(self._web_metadata())
        else:
            below = self.filesystem.find(self.path, detail=True)
        for name, info in below.items():
            others = [key for key in ("Last-Modified", "CRC") if key in info and "ETag" not in info]
            yield (name, *(str(info.get(key)) for key in (*_VERSION_FIELDS, *others)))

    def _web_metadata(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """A store's chunks cannot be listed on the web, so its metadata stands for it."""
        for file in (self / name for name in (*ZARR_METADATA, ".zmetadata")):
            if info := file._web_info():
                with file.filesystem.open(file.path, "rb", block_size=0) as opened:
                    # It may change within the second, and keep its size.
                    yield file.name, info | {"generation": xxhash.xxh3_64_hexdigest(opened.read())}


def query_of(url: str) -> str:
    """A URL's query, with its question mark."""
    if "?" not in url:
        return ""
    return without_credentials(url)[len(redact(url)) :]


def _local_versions(path: str) -> Iterator[tuple[Any, ...]]:
    status = os.stat(path)
    # A folder's own times say nothing of the files below it.
    if stat.S_ISDIR(status.st_mode):
        for name in os.listdir(path):
            yield from _local_versions(os.path.join(path, name))
    else:
        yield (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def _failure_behind(error: Exception) -> BaseException | None:
    """fsspec reports any failure to reach a web address as a missing file, with the cause."""
    cause = error.__cause__
    from_web = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    is_failure = from_web and getattr(cause, "status", None) not in (404, 410)
    return cause if isinstance(error, FileNotFoundError) and is_failure else None


@contextmanager
def read_errors(place: object, what: str = "cannot be read") -> Iterator[None]:
    """Turn whatever a format's library raises into an error that names the place."""
    try:
        yield
    except (StreamPCAError, MemoryError):
        raise
    except Exception as error:
        behind = _failure_behind(error)
        if isinstance(error, FileNotFoundError) and not behind:
            raise MissingFileError(f"{place}: no such file. Check the path.") from None
        cause = redact(str(behind or error)).strip() or type(behind or error).__name__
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
    if "range requests" in str(error):
        return "Put simplecache:: before the URL, to download the file whole."
    if isinstance(error, BlockingIOError):
        return "Another program has it open for writing: wait until that ends."
    return "It may be truncated or damaged: copy or write it again."


def retried(action: Callable[[], T]) -> T:
    """Run something, and run it again if the storage fails."""
    for pause in RETRY_PAUSES:
        try:
            return action()
        except StorageError:
            time.sleep(pause)
    return action()


def retrying(place: object, read: Callable[[], T]) -> T:
    """A read that is retried, and whose errors name the place."""
    return retried(read_errors(place)(read))
