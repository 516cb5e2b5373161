"""The hidden files beside a local output: its lock, its draft, and its old self in mid-swap.

Each name ends in a checksum of the rest. So a file that merely looks like ours is never taken for
one, whenever its maker was killed.
"""

import errno
import logging
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from streampca.errors import OutputError

log = logging.getLogger("streampca")
# What cluster file systems answer when they have no locks; 524 is Linux's own ENOTSUPP.
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
# A name may have 255 bytes, and a character takes up to four.
_NAME_CHARACTERS = 55
# A lock is empty, or starts with the id of the process that holds it.
_LOCK_CONTENT = re.compile(rb"\Z|\d+\r?\n")


def _named(output: Path, role: str, token: str = "") -> Path:
    # Some file systems ignore case, and both spellings must then share one lock.
    check = xxhash.xxh32_hexdigest(os.fsencode(f"{output.name.lower()}/{role}/{token}"))
    return output.with_name(f".{output.name[:_NAME_CHARACTERS]}.{role}-{token}{check}")


def new_neighbour(output: Path, role: str) -> Path:
    """The name is new each time, since the workers of a killed run may still be writing."""
    return _named(output, role, secrets.token_hex(4))


def left_behind(output: Path, role: str) -> list[Path]:
    """What `new_neighbour` named for earlier runs."""
    hidden = [name for name in os.listdir(output.parent) if f".{role}-" in name]
    ours = [name for name in hidden if name == _named(output, role, name[-16:-8]).name]
    return list(map(output.with_name, ours))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def holding_lock(output: Path) -> Iterator[None]:
    from filelock import FileLock, SoftFileLock

    path = _named(output, "lock")
    try:
        lock = _acquired(FileLock, path, output)
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        path.unlink(missing_ok=True)
        # This kind is held for as long as its file exists.
        lock = _acquired(SoftFileLock, _named(output, "turn"), output)
    try:
        yield
    finally:
        with suppress(OSError):
            if lock.lock_counter == 1 and not path.stat().st_size:
                # Removed while it is held: whoever waits on the old file sees that and starts over.
                path.unlink()
        lock.release()


def _acquired(kind: type, path: Path, output: Path) -> Any:
    from filelock import Timeout

    if not _is_free_or_a_lock(path):
        raise OutputError(
            f"{output}: its lock belongs at {path}, where something else is. Move it."
        )
    lock = kind(path, is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another run that is writing %s. Its lock is %s", output, path)
        lock.acquire()
    return lock


def _is_free_or_a_lock(path: Path) -> bool:
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode):
            return False
        if not status.st_size:  # Not opened, since closing it would end an NFS lock on it.
            return True
        with open(path, "rb") as file:
            return bool(_LOCK_CONTENT.match(file.readline()))
    except FileNotFoundError:
        return True


def take_over_access(old: Path, new: Path) -> None:
    """Give a draft the mode, group and owner of what it replaces, as far as we are allowed."""
    wanted, own = old.stat(), new.stat()
    if (wanted.st_uid, wanted.st_gid) != (own.st_uid, own.st_gid):
        for path in (*new.rglob("*"), new):
            with suppress(OSError):
                os.chown(path, -1, wanted.st_gid, follow_symlinks=False)
            with suppress(OSError):
                os.chown(path, wanted.st_uid, -1, follow_symlinks=False)
    if old.is_dir() == new.is_dir():
        with suppress(OSError):  # Some file systems have no modes.
            shutil.copymode(old, new)
