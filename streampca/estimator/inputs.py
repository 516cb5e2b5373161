"""From the `X` of an estimator's method to sources."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from streampca.arrays import is_real
from streampca.errors import InputError, SettingsError
from streampca.sources.batches import each_batch, is_batches, on_host
from streampca.sources.input import Reading
from streampca.sources.objects import opener_of
from streampca.sources.opening import as_source, names_files
from streampca.sources.source import Source, Span


def source_of(X: Any, reading: Reading) -> Source:
    """What streampca does not know is left to scikit-learn, to convert or to refuse."""
    plain = isinstance(X, np.ndarray) and X.ndim > 1 and X.shape[1] and is_real(X.dtype)
    if not (plain or isinstance(X, Source) or issparse(X) or names_files(X) or opener_of(X)):
        X = check_array(on_host(X), allow_nd=True, ensure_all_finite=False, ensure_min_samples=0)
    return as_source(X, reading)


def stacked_source(X: Any, reading: Reading) -> Source:
    """A list of batches can be read again, as one matrix, and so every solver can take it."""
    if not is_batches(X):
        return source_of(X, reading)
    spans: list[Span] = []
    for number, (batch, naming) in enumerate(batches_of(X)):
        with naming:
            source = source_of(batch, replace(reading, alone=False))
        reading = replace(reading, habit=source.habit)
        for span in source.spans:
            spans.append(Span(replace(span.input, name=f"Batch {number:,}"), span.rows))
    return Source(tuple(spans), reading.habit)


def batches_of(X: Any) -> Iterator[tuple[Any, AbstractContextManager[None]]]:
    """Each batch, with a context that gives its errors their place in the stream."""
    if not is_batches(X):
        return iter([(X, nullcontext())])
    return ((batch, _naming(number)) for number, batch in enumerate(each_batch(X)))


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"In batch {number:,}, {error}",)
        raise


def weight_key(sample_weight: Any) -> str | None:
    return sample_weight if isinstance(sample_weight, str) else None


class WeightStream:
    """Deals one array of weights out to a stream of batches."""

    def __init__(self, given: Any, X: Any) -> None:
        self._given, self._taken = given, 0
        self._is_dealt = given is not None and is_batches(X) and np.ndim(given) > 0

    def take(self, count: int) -> Any:
        if not self._is_dealt:
            return self._given
        self._taken += count
        return np.asarray(self._given[self._taken - count : self._taken])

    def check_used_up(self) -> None:
        if self._is_dealt and self._taken != len(self._given):
            raise SettingsError(
                f"sample_weight has {len(self._given):,} values, and the batches have "
                f"{self._taken:,} rows. Give one weight for each row."
            )
