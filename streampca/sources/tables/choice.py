"""The columns that were chosen as a table's features, and the input that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.sources.input import Input
from streampca.sources.labels import Label
from streampca.sources.matrix import Matrix
from streampca.sources.tables.columns import (
    Column,
    Kind,
    LabelsOnDemand,
    table_dtype,
)


@dataclass(frozen=True)
class Choice:
    columns: Sequence[Column]
    #: The positions of the feature columns, or of the one column of vectors.
    features: list[int]
    #: The length of the vectors; None where each column is one feature.
    vector_width: int | None
    #: The reason for each of the other positions.
    set_aside: dict[int, str]

    @property
    def width(self) -> int:
        return self.vector_width or len(self.features)

    @property
    def dtype(self) -> np.dtype:
        return table_dtype(self.columns[at] for at in self.features)

    @property
    def key(self) -> str:
        return self.columns[self.features[0]].name if self.vector_width else ""


def table_input(
    name: str, matrix: Matrix, choice: Choice, label_at: Callable[[int], Label | None], **rest: Any
) -> Input:
    """The input that a choice makes. `label_at` gives None for a column that cannot be read."""
    columns = choice.columns
    # The index comes first, since the first label names the rows.
    carried = sorted(choice.set_aside, key=lambda at: not columns[at].role)
    labels = {
        columns[at].name: label
        for at in carried
        if columns[at].kind not in (Kind.VECTOR, Kind.NESTED) and (label := label_at(at))
    }
    whole = (Kind.INTEGER, Kind.BOOLEAN)
    discrete = {columns[at].name: at for at in choice.features if columns[at].kind in whole}
    names = [columns[at].name for at in choice.features]
    return Input.table(
        name,
        matrix,
        None if choice.vector_width else np.array(names, object),
        labels=labels,
        set_aside={columns[at].name: reason for at, reason in choice.set_aside.items()},
        discrete=LabelsOnDemand(discrete, label_at),  # type: ignore[arg-type]
        **rest,
    )
