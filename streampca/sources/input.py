"""One input, and the options that say how to read it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from streampca.arrays import is_real
from streampca.errors import InputError, SettingsError
from streampca.sources.labels import Features, Label
from streampca.sources.layout import Layout
from streampca.sources.matrix import Matrix
from streampca.storage.locations import Location

MOST_COLUMNS = 10**9
MOST_ROWS = 10**14


class UnknownWidth(InputError):
    """A file has no row that shows its width. Another file of the same input may."""


@dataclass(frozen=True)
class Habit:
    """How a model's own inputs were read. Later inputs are read the same way where it applies."""

    key: str | None = None
    sample_axes: Sequence[int | str] | None = None
    id_columns: Sequence[str] = ()
    width: int | None = None
    #: Whether the user gave the key. If not, a file's only matrix may have any name.
    key_was_given: bool = False
    missing_value: Sequence[float] | None = None
    unwritten: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():  # A model file gives lists.
            if isinstance(value, list):
                object.__setattr__(self, name, tuple(value))


@dataclass(frozen=True)
class Reading:
    key: str | None = None
    sample_axes: Any = None
    id_columns: Any = None
    rows: slice | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    #: These two are the habit's where they are not given.
    missing_value: Any = None
    unwritten: str | None = None
    habit: Habit = Habit()
    #: The table columns that are features whatever they look like: `columns` names them, or
    #: the model has them.
    named_features: frozenset[str] = frozenset()
    #: The per-row array that holds the weights, which a table must not count as a feature.
    weight_key: str | None = None
    #: Whether this input is all the data, and so is a matrix even if it is one time step.
    alone: bool = False

    def __post_init__(self) -> None:
        for name in ("sample_axes", "id_columns"):
            if (value := getattr(self, name)) is not None:
                several = (value,) if isinstance(value, str | Integral) else value
                plain = tuple(item if isinstance(item, str) else int(item) for item in several)
                object.__setattr__(self, name, plain)
        if self.rows is not None and not (
            isinstance(self.rows, slice) and self.rows.step in (None, 1)
        ):
            raise SettingsError(f"rows is {self.rows!r}. Use a slice with no step.")
        markers = self.habit.missing_value if self.missing_value is None else self.missing_value
        object.__setattr__(self, "missing_value", _checked_markers(markers))
        object.__setattr__(self, "unwritten", self.unwritten or self.habit.unwritten)
        if self.unwritten not in (None, "fill", "skip"):
            raise SettingsError(f"unwritten is {self.unwritten!r}. Use 'fill' or 'skip'.")

    @property
    def required_key(self) -> str | None:
        """The key that an input with keys must have: this call's, or the one given to the model."""
        return self.key or (self.habit.key if self.habit.key_was_given else None)

    def label_columns(self, columns: Sequence[Any], place: object) -> list[Any]:
        """The columns of a table that the user has set apart from its features."""
        if absent := [name for name in self.id_columns or () if name not in columns]:
            raise InputError(f"{place}: id_columns names {absent[0]!r}, which is not a column.")
        named = self.habit.id_columns if self.id_columns is None else self.id_columns
        return [name for name in (*named, self.weight_key) if name in columns]

    def layout(
        self,
        shape: tuple[int, ...],
        place: object,
        dims: Sequence[str] | None = None,
        default: tuple[int, ...] = (0,),
    ) -> Layout:
        """The user's sample axes, or else the model's if they fit, or else the format's."""
        if len(shape) < (2 if default else 1):
            raise InputError(
                f"{place}: its shape is {shape}, and PCA needs two or more dimensions. "
                "Reshape your data to rows × columns."
            )
        if self.sample_axes is not None:
            if (axes := _axes(self.sample_axes, len(shape), dims)) is None:
                raise InputError(
                    f"{place}: sample_axes {self.sample_axes} must be some, not all, of its axes "
                    f"{tuple(dims or range(len(shape)))}."
                )
            return Layout(shape, axes)
        if self.habit.sample_axes is not None:
            axes = _axes(self.habit.sample_axes, len(shape), dims)
            if axes is not None and Layout(shape, axes).matrix_shape[1] == self.habit.width:
                return Layout(shape, axes)
        return Layout(shape, default)


def _checked_markers(given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    several = given if np.ndim(given) else [given]
    if not all(is_real(np.asarray(marker).dtype) for marker in several):
        raise SettingsError(f"missing_value is {given!r}. Use one or more numbers, as in -9999.")
    return tuple(np.asarray(marker).item() for marker in several)


def _axes(given: Sequence[Any], rank: int, dims: Sequence[str] | None) -> tuple[int, ...] | None:
    numbers: dict[Any, int] = {axis: axis % rank for axis in range(-rank, rank)}
    numbers |= {dim: axis for axis, dim in enumerate(dims or ())}
    axes = tuple(numbers[axis] for axis in given if axis in numbers)
    return axes if len(set(axes)) == len(given) < rank else None


@dataclass(frozen=True)
class Origin:
    """The file behind an input, as it was when it was opened."""

    location: Location
    key: str
    stamp: str
    #: The other files that hold its values, as a virtual dataset's sources do.
    companions: tuple[str, ...] = ()
    #: Whether the key was left to the format's default.
    default_key: bool = False


def stamp_of(location: Location, companions: Sequence[str] = ()) -> str:
    others = (Location.of(path, location.storage_options) for path in companions)
    return "".join(place.stamp() for place in (location, *others))


@dataclass(frozen=True, eq=False)
class Input:
    #: What messages call it.
    name: str
    matrix: Matrix
    features: Features
    layout: Layout
    #: The type before any decoding.
    stored_dtype: np.dtype
    sample_dims: tuple[str, ...] | None = None
    #: What scores carry along. The first names the rows.
    labels: Mapping[str, Label] = field(default_factory=dict)
    #: Finds any other per-row array by its key.
    lookup: Callable[[str], Label | None] | None = None
    #: Loads AnnData's `obs` and `var`.
    frames: Callable[[], tuple[Any, Any]] | None = None
    #: What its values mean: `units`, `long_name`, `standard_name`, the `variable` that a CF array
    #: is, and `logged` if log1p was applied. In scores, what streampca wrote about them.
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    #: The files that a Python object reads from.
    backing: tuple[str, ...] = ()
    #: The columns of a table that are not features, each with the reason.
    set_aside: Mapping[str, str] = field(default_factory=dict)
    #: A table's integer and boolean features. Scores carry those that the model does not use.
    discrete: Mapping[str, Label] = field(default_factory=dict)
    #: The chunks that were never written.
    absent_chunks: int = 0
    #: Whether this call named the array, and so has said what it holds.
    key_is_given: bool = False

    def __post_init__(self) -> None:
        rows, columns = self.matrix.shape
        if not 0 < columns <= MOST_COLUMNS or not 0 <= rows <= MOST_ROWS:
            raise InputError(
                f"{self.name}: it declares {rows:,} rows and {columns:,} columns. streampca takes "
                f"1 to {MOST_COLUMNS:,} columns and up to {MOST_ROWS:,} rows. Check the axes."
            )
        if self.features.names is not None and len(self.features.names) != columns:
            raise InputError(
                f"{self.name}: it has {columns:,} columns and {len(self.features.names):,} names "
                "for them. Write it again."
            )

    @classmethod
    def table(
        cls, name: str, matrix: Matrix, names: Any = None, flags: Any = None, **rest: Any
    ) -> "Input":
        """An input that is stored as rows and columns."""
        features = Features(matrix.shape[1:], names, flags=flags or {})
        rest.setdefault("stored_dtype", matrix.dtype)
        return cls(name, matrix, features, Layout(matrix.shape), **rest)

    def per_row(self, key: str) -> Label:
        label = self.labels.get(key) or (self.lookup(key) if self.lookup else None)
        if label is None:
            raise InputError(f"{self.name}: it has no array '{key}' with one value for each row.")
        return label


def check_real(dtype: np.dtype, place: object) -> None:
    if not is_real(dtype):
        kinds = {"c": "complex numbers", "V": "records", "M": "dates", "m": "durations"}
        raise InputError(
            f"{place}: it holds {kinds.get(dtype.kind, 'text or objects')} ({dtype}), and PCA "
            "needs real numbers. Choose another array with the key."
        )
