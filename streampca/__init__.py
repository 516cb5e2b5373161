"""Exact principal component analysis of data too large for memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampca.errors import (
    BudgetError,
    ClusterError,
    ConvergenceError,
    InputError,
    MissingPackageError,
    ModelError,
    OutputError,
    PrecisionError,
    SettingsError,
    StorageError,
    StreamPCAError,
)
from streampca.version import __version__

if TYPE_CHECKING:
    from streampca.estimator import StreamingPCA, load
    from streampca.sources import Source, open_source

__all__ = [
    "BudgetError",
    "ClusterError",
    "ConvergenceError",
    "InputError",
    "MissingPackageError",
    "ModelError",
    "OutputError",
    "PrecisionError",
    "SettingsError",
    "Source",
    "StorageError",
    "StreamPCAError",
    "StreamingPCA",
    "__version__",
    "load",
    "open_source",
]

# Loaded on first use, so that the command line and Dask workers never import scikit-learn.
_HOMES = {
    "StreamingPCA": "estimator",
    "load": "estimator",
    "Source": "sources",
    "open_source": "sources",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("streampca.plot")
    if name in _HOMES:
        return getattr(import_module(f"streampca.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'streampca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
