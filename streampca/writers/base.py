"""What is written, and what every writer does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, Self

import numpy as np

from streampca.arrays import Array
from streampca.model.model import Model
from streampca.sources.labels import Label
from streampca.sources.layout import Layout
from streampca.sources.source import Source
from streampca.storage.locations import Location


@dataclass(frozen=True, eq=False)
class Output:
    #: "scores", "data" or "outliers".
    name: str
    layout: Layout
    dtype: np.dtype
    model: Model
    #: Over the rows of the source.
    labels: Mapping[str, Label]
    source: Source
    dims: tuple[str, ...] = ()
    attrs: Mapping[str, str] = field(default_factory=dict)
    #: About how many rows come at once.
    task_rows: int = 1

    @property
    def column_names(self) -> list[str]:
        width, names = self.layout.matrix_shape[1], self.model.recipe.features.names
        if self.name == "data":
            return [f"x{column}" for column in range(width)] if names is None else names.tolist()
        return [f"PC{k + 1}" for k in range(width)] if self.name == "scores" else ["T2", "Q"]


class Writer(ABC):
    """Takes the rows in order. The file is whole only after a clean exit."""

    #: Set where workers can write for themselves: a picklable `write`.
    shared: Callable[[range, Array], None] | None = None

    def __init__(self, location: Location, output: Output) -> None:
        self.location, self.output = location, output
        self.handles = ExitStack()

    def __enter__(self) -> Self:
        try:
            self.begin()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            with self.handles:
                self.finish()
        else:
            with suppress(OSError, RuntimeError):  # The first error is the one to report.
                self.handles.close()

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def write(self, rows: range, block: Array) -> None: ...

    def ranges(self) -> Iterable[range] | None:
        """The rows that must be written together, if any must."""
        return None

    def write_labels(self, rows: range) -> None:  # noqa: B027
        """For formats that keep labels apart from the rows."""

    def finish(self) -> None:  # noqa: B027
        """For formats that have something to write last."""


def unused(name: str, taken: set[str]) -> str:
    """The name, with a number if it is taken. It is then taken too."""
    variants = chain([name], (f"{name}_{number}" for number in count(1)))
    free = next(variant for variant in variants if variant not in taken)
    taken.add(free)
    return free


def write_regions(array: Any, layout: Layout, rows: range, block: Array) -> None:
    for box, view in layout.regions(rows, range(block.shape[1]), block):
        array[box] = view
