"""What is written, and what every writer does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from typing import Any, Self

import numpy as np

from streampca.arrays import Array
from streampca.model.model import Model
from streampca.sources.labels import Coordinate, Label
from streampca.sources.layout import Layout
from streampca.sources.source import Source
from streampca.storage.containers.raw import RawArray
from streampca.storage.locations import Location
from streampca.storage.publish import write_errors

#: Labels are read and written this many rows at a time: a few megabytes of ordinary ids.
LABEL_ROWS = 2**17

#: Takes the results of some rows.
Write = Callable[[range, Array], None]


@dataclass(frozen=True, eq=False)
class Output:
    """All that any format needs to know, so that no writer asks what the results are."""

    #: Of the main array.
    name: str
    layout: Layout
    dtype: np.dtype
    model: Model
    source: Source
    #: Over the rows of the source.
    labels: Mapping[str, Label]
    dims: tuple[str, ...]
    #: Along the axes of the columns.
    coords: Mapping[str, Coordinate]
    #: For a table; None if the columns have only numbers.
    column_names: Sequence[str] | Array | None
    attrs: Mapping[str, str]
    #: Where AnnData keeps the main array, and what it keeps beside it.
    anndata_key: str
    anndata_elements: Mapping[str, Any] = field(default_factory=dict)
    #: About how many rows come at once.
    task_rows: int = 1


class Writer(ABC):
    """The file is whole only after a clean exit."""

    #: Set by `begin`.
    write: Write
    #: Whether `write` may be called in any order: from threads, and from other processes.
    takes_threads, takes_processes = True, False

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


def raw_write(location: Location, offset: int, layout: Layout, dtype: np.dtype) -> Write:
    """For an array that lies in a file as plain bytes. It needs neither a lock nor the GIL."""
    array = RawArray(layout.shape, dtype, (1,) * len(layout.shape), location, offset)
    return partial(_write_runs, array, layout)


def _write_runs(array: RawArray, layout: Layout, rows: range, block: Array) -> None:
    with write_errors(array.location), open(array.location.path, "r+b") as file:
        for box, view in layout.regions(rows, range(block.shape[1]), block):
            offsets = array.run_offsets(box)
            runs = np.ascontiguousarray(view, array.dtype).reshape(len(offsets), -1)
            for offset, run in zip(offsets, runs, strict=True):
                file.seek(offset)
                file.write(run.data)
