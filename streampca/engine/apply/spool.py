"""The results of a stream of batches, kept on disk with their labels until the stream ends."""

import pickle
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from streampca.arrays import Array, as_slice
from streampca.sources.conventions.plain import plain_input
from streampca.sources.input import Habit, Input, Reading
from streampca.sources.labels import Label
from streampca.sources.row_labels import stacked_label, stacked_labels
from streampca.sources.source import Source
from streampca.storage.containers.raw import RawArray
from streampca.storage.locations import Location


def spooled(
    batches: Iterable[tuple[Source, Array]], features: Collection[str] | None, folder: Path
) -> Source:
    """The results as one matrix, with the labels that every batch has. `folder` is private."""
    values_path, rows = folder / "values", 0
    labelled: list[tuple[int, dict[str, Label]]] = []
    with open(values_path, "wb") as values, open(folder / "labels", "wb") as labels:
        for source, block in batches:
            if not rows:
                dtype, width = block.dtype, block.shape[1]
            if len(block):
                values.write(np.ascontiguousarray(block, dtype).data)
                own = stacked_labels(source, features)
                kept = {name: _kept(label, len(block), labels) for name, label in own.items()}
                labelled.append((len(block), kept))
                rows += len(block)

    def first_rows(count: int) -> Input:
        array = RawArray((count, width), dtype, (1, 1), Location.of(values_path), 0)
        return plain_input("the batches", array, Reading())

    names = labelled[0][1] if labelled else {}
    shared = [name for name in names if all(name in own for _, own in labelled)]
    # Only the lengths of these inputs matter: they tell which batch a row is in.
    stand_ins = {first_rows(count): own for count, own in labelled if shared}
    stack = Source.of(list(stand_ins), Habit())
    joined = {
        name: stacked_label(stack, {one: own[name] for one, own in stand_ins.items()})
        for name in shared
    }
    return Source.of([replace(first_rows(rows), labels=joined)], Habit())


def _kept(label: Label, count: int, file: IO[bytes]) -> Label:
    """Write a label's values, and give a label that reads them back."""
    stored, rows, column = _Stored(file.name, file.tell()), range(count), None
    if label.read_arrow:
        import pyarrow as pa

        column = pa.concat_arrays(label.read_arrow(rows))
    pickle.dump((label.read(rows), column), file)
    return Label(stored.read, label.attrs, None, label.read_arrow and stored.read_arrow)


@dataclass(frozen=True)
class _Stored:
    path: str
    offset: int

    def read(self, rows: range) -> Array:
        return self._load()[0][as_slice(rows)]

    def read_arrow(self, rows: range) -> list[Any]:
        return [self._load()[1][as_slice(rows)]]

    def _load(self) -> tuple[Array, Any]:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return pickle.load(file)  # This process wrote it, where no other user can write.
