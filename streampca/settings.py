"""What the user asks for: the statistics (`Settings`) and the means (`Resources`)."""

import math
import os
from dataclasses import dataclass, fields
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from streampca.errors import SettingsError

#: A count, a share of the variance, "mle", or None for all.
Rank = int | float | str | None

_CHOICES = {
    "missing": ("error", "drop", "mean"),
    "solver": ("auto", "covariance", "gram", "iterative"),
    "precision": ("auto", "float64"),
}
#: The settings that give a model its meaning. Models combine only where these agree.
STATISTICAL = ("scale", "whiten", "feature_weight", "missing", "preprocess", "columns")
_MARGIN, _MOST_MARGIN = 0.12, 200e6


@dataclass(frozen=True)
class Settings:
    """The parameters of a fit, checked and held as plain values that JSON can store."""

    n_components: Rank = 0.99
    scale: bool = False
    whiten: bool = False
    feature_weight: Any = None
    missing: str = "error"
    preprocess: tuple[str, ...] = ()
    columns: Any = None
    solver: str = "auto"
    precision: str = "auto"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise SettingsError(f"{name} is {value!r}. Use one of: {', '.join(choices)}.")
        plain = {
            "n_components": checked_rank(self.n_components),
            "scale": _checked_flag("scale", self.scale),
            "whiten": _checked_flag("whiten", self.whiten),
            "preprocess": _checked_steps(self.preprocess),
            "feature_weight": plain_labelled(self.feature_weight),
            "columns": _plain_columns(self.columns),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def named_columns(self) -> frozenset[str]:
        listed = self.columns if isinstance(self.columns, list) else [self.columns]
        return frozenset(name for name in listed if isinstance(name, str))

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Resources:
    """What a job may use. Only `memory` can change the bytes of a result."""

    memory: int | str | None = None
    workers: int | None = None
    scheduler: Any = None
    progress: bool | None = None
    #: What the process holds before a job starts: Python and the libraries. It is a constant,
    #: not a measurement, so that the same command always makes the same plan.
    resident: int = 95 * 10**6

    def __post_init__(self) -> None:
        if self.workers is not None and not (_is_count(self.workers) and self.workers > 0):
            raise SettingsError(f"workers is {self.workers!r}. Use a whole number above 0.")

    @property
    def budget(self) -> int:
        """The bytes that one process may hold."""
        if self.memory is None:
            return _memory_allowed() // 2
        from dask.utils import parse_bytes

        try:
            budget = parse_bytes(self.memory)
        except (ValueError, AttributeError, OverflowError):
            budget = 0
        if budget <= 0:
            raise SettingsError(f"memory is {self.memory!r}. Use bytes, or text such as '2GB'.")
        return budget

    @property
    def usable(self) -> float:
        """The most bytes whose margin too fits the budget."""
        return max(self.budget / (1 + _MARGIN), self.budget - _MOST_MARGIN)

    @property
    def threads(self) -> int:
        from dask.system import cpu_count

        return int(self.workers or cpu_count())


def with_margin(arrays: float) -> float:
    """The memory that a process takes for some bytes of arrays, since the allocator keeps more."""
    return arrays + min(_MARGIN * arrays, _MOST_MARGIN)


def checked_rank(rank: Any) -> Rank:
    if rank is None or (isinstance(rank, str) and rank == "mle"):
        return rank
    if _is_count(rank) and rank > 0:
        return int(rank)
    if isinstance(rank, Real) and 0 < float(rank) < 1:
        return float(rank)
    raise SettingsError(
        f"n_components is {rank!r}. Use a whole number above 0, a share between 0 and 1, "
        "'mle', or None (-k all) for every component."
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise SettingsError(f"{name} is {value!r}. Use True or False.")
    return bool(value)


def _as_plain(value: Any) -> Any:
    if value is None or isinstance(value, str | dict):
        return value
    return np.asarray(sorted(value) if isinstance(value, set) else value).tolist()


def spells_mask(columns: Any) -> bool:
    """Zeros and ones with repeats are a mask, since nobody lists an index twice."""
    values = np.asarray(columns)
    if values.dtype.kind not in "iuf":
        return False
    distinct = np.unique(values).tolist()
    return set(distinct) <= {0, 1} and len(distinct) < values.size


def _plain_columns(columns: Any) -> Any:
    """A mask goes by its labels. Names and indices are labels themselves."""
    if hasattr(columns, "dims") and columns.ndim > 1 and columns.dtype != bool:
        columns = columns.fillna(0) != 0
    elif spells_mask(columns):
        columns = (columns if hasattr(columns, "dtype") else np.asarray(columns)) != 0
    is_mask = getattr(getattr(columns, "dtype", None), "kind", None) == "b"
    return plain_labelled(columns) if is_mask else _as_plain(columns)


def plain_labelled(given: Any, by_name: bool = True) -> Any:
    """An xarray or pandas object as plain values, with the labels that say where each belongs."""
    if hasattr(given, "dims"):
        coords = {str(name): _plain_coordinate(one, one.dims) for name, one in given.coords.items()}
        coords = {name: one for name, one in coords.items() if one["dims"]}
        return {"values": _as_plain(given), "dims": list(given.dims), "coords": coords}
    if not hasattr(given, "iloc") or given.ndim > 1:
        return _as_plain(given)
    if not by_name:
        dims = [given.index.name]
        coords = {dims[0]: _plain_coordinate(given.index, dims)}
        return {"values": _as_plain(given), "dims": dims, "coords": coords}
    if given.index.sort_values().tolist() == list(range(len(given))):  # These are positions.
        return _as_plain(given.sort_index())
    return {"values": _as_plain(given), "names": list(map(str, given.index))}


def _plain_coordinate(coordinate: Any, dims: Any) -> dict[str, Any]:
    values, own = np.asarray(coordinate.values), getattr(coordinate, "attrs", {})
    attrs = {name: str(own[name]) for name in ("units", "calendar", "standard_name") if name in own}
    if values.dtype.kind == "M":
        values = values.astype("M8[us]").view(np.int64)
        attrs = {"units": "microseconds since 1970-01-01"}
    elif values.dtype.kind not in "biuf":
        as_text = np.frompyfunc(lambda item: getattr(item, "isoformat", item.__str__)(), 1, 1)
        values = np.asarray(as_text(values))
    return {"dims": list(dims), "values": values.tolist(), "attrs": attrs}


def _checked_steps(steps: Any) -> tuple[str, ...]:
    listed = steps.split(",") if isinstance(steps, str) else () if steps is None else steps
    return tuple(_checked_step(str(step).strip()) for step in listed if step != "")


def _checked_step(step: str) -> str:
    if step in ("l2", "log1p", "sqrt"):
        return step
    try:
        name, total = step.split("=")
        if name == "total" and 0 < float(total) < math.inf:
            return f"total={float(total)!r}"
    except ValueError:
        pass
    raise SettingsError(
        f"preprocess has the step {step!r}. The steps are total=NUMBER, l2, log1p and sqrt."
    )


@cache
def _memory_allowed() -> int:
    """The least of what the machine, the cgroups and a Slurm job allow."""
    import psutil

    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if per_node := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(per_node * 2**20)
    elif per_cpu := int(os.environ.get("SLURM_MEM_PER_CPU", 0)):
        limits.append(per_cpu * int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) * 2**20)
    return min(limits)


def _cgroup_limits() -> list[int]:
    """The limits of this process's cgroups and of their parents, in versions 1 and 2."""
    membership = Path("/proc/self/cgroup")
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):
            for name in (level / "memory.max", "memory" / level / "memory.limit_in_bytes"):
                file = "/sys/fs/cgroup" / name
                if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                    limits.append(int(text))
    return limits
