"""The errors that streampca raises. Each names the place, the finding and the next step."""

import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

_CREDENTIALS = re.compile(
    r"""(?x)
    (?P<scheme> \b[\w+.-]{1,32}:// )
    (?P<user>
        # A colon that no port follows begins a password, which may hold any character.
        (?: [^/?:@\[\s]* : (?! \d+(?:[/?:,'")\s]|$) | [:\s] ) [^@\n]* (?=@) )?
        (?: (?!:\s) [^/?\n] )* @
    )"""
)
# These put a container's name where others put a user's.
_CONTAINER = re.compile(r"(abfss?|wasbs?|az|oci)://[\w$.-]+@")
# A query may hold spaces and quotes, so it is taken to run to the end of the line.
# Off the web, a question mark that no `name=` follows is a wildcard.
_QUERY = re.compile(
    r"""(?ix)
    (?P<url> https?:// (?:(?!:\s)[^?\n])* | :// (?:(?!:\s).)*? (?=\?[\w.%&-]+=) ) \? .*"""
)


class StreamPCAError(Exception):
    """The base of every streampca error."""


class InputError(StreamPCAError, ValueError):
    """The data is absent, damaged, ambiguous or unlike the rest."""


class MissingFileError(InputError):
    """An input is not there."""


class SettingsError(StreamPCAError, ValueError):
    """A setting is invalid, or does not suit the data or the model."""


class BudgetError(SettingsError):
    """The job does not fit the memory budget."""


class PrecisionError(SettingsError):
    """The float32 products in the sums cannot vouch for a component that was asked for."""


class ModelError(StreamPCAError, ValueError):
    """A model cannot be read, or cannot do what was asked."""


class OutputError(StreamPCAError, ValueError):
    """An output may not be written where or how it was asked for."""


class StorageError(StreamPCAError):
    """A disk or an object store failed."""


class ClusterError(StreamPCAError):
    """The Dask cluster cannot run the job."""


class ConvergenceError(StreamPCAError):
    """The iterative solver did not reach the promised accuracy."""


class MissingPackageError(StreamPCAError, ImportError):
    """An optional package is needed."""


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional package, or say which one to install."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise MissingPackageError(
            f"{purpose} needs the package {package}. Install it with: pip install {package}"
        ) from error


def redact(text: str) -> str:
    """Remove the user, password and query of each URL in a text."""
    return _QUERY.sub(r"\g<url>", without_credentials(text)) if "://" in text else text


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub(
        lambda found: found[0] if _CONTAINER.fullmatch(found[0]) else found["scheme"], text
    )


def listing(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def size_text(size: float) -> str:
    """A number of bytes, for a message."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"
