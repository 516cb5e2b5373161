"""From the `X` of an estimator's method to sources."""

import weakref
from collections.abc import Callable, Iterator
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
from streampca.sources.tables.drift import naming_features
from streampca.sources.tables.rule import NO_VALUES


def source_of(X: Any, reading: Reading) -> Source:
    """What streampca does not know is left to scikit-learn, to convert or to refuse."""
    plain = isinstance(X, np.ndarray) and X.ndim > 1 and X.shape[1] and is_real(X.dtype)
    if not (plain or isinstance(X, Source) or issparse(X) or names_files(X) or opener_of(X)):
        X = on_host(X)
        _check_convertible(X)
        X = check_array(X, allow_nd=True, ensure_all_finite=False, ensure_min_samples=0)
    return as_source(X, reading)


def _check_convertible(X: Any) -> None:
    """scikit-learn would ask for these to be reshaped."""
    if not (hasattr(X, "__len__") or hasattr(X, "__array__") or np.isscalar(X)):
        raise InputError(
            f"X is a {type(X).__name__}, which streampca cannot read. Give an array, a table, "
            "the path of a file, or batches."
        )
    first = X[0] if isinstance(X, list | tuple) and X else None
    if (
        isinstance(first, list | tuple)
        and len(first) == 2
        and np.ndim(first[0]) > np.ndim(first[1])
    ):
        raise InputError(
            f"X is a {type(X).__name__} of pairs. If each is a row and its label, give "
            "[row for row, label in X]."
        )


def stacked_source(X: Any, reading: Reading) -> Source:
    """A list of batches can be read again, as one matrix, and so every solver can take it."""
    if not is_batches(X):
        return source_of(X, reading)
    source = _stacked_batches(X, reading)
    # A column with only nulls in the first batch is a feature if it is one in a later batch.
    if blanks := {name for name, why in source.first.set_aside.items() if why == NO_VALUES}:
        shown = (naming_features(one, reading).named_features for one in source.inputs)
        if named := blanks & frozenset().union(*shown):
            return _stacked_batches(
                X, replace(reading, named_features=reading.named_features | named)
            )
    return source


def _stacked_batches(X: Any, reading: Reading) -> Source:
    spans: list[Span] = []
    for number, (batch, naming) in enumerate(batches_of(X)):
        with naming:
            source = source_of(batch, replace(reading, alone=False))
        reading = replace(reading, habit=source.habit)
        for span in source.spans:
            name = span.input.name if span.input.origin else f"Batch {number:,}"
            spans.append(Span(replace(span.input, name=name), span.rows))
    return Source(tuple(spans), reading.habit)


def reopener(X: Any, reading: Reading) -> Callable[[], Source | None] | None:
    """A way to read some rows in memory again, which does not keep them there."""
    is_list = isinstance(X, list | tuple)
    try:
        references = list(map(weakref.ref, X if is_list else [X]))
    except TypeError:  # Lists of numbers.
        return None

    def reopen() -> Source | None:
        found = [reference() for reference in references]
        if any(one is None for one in found):
            return None
        return stacked_source(found if is_list else found[0], reading)

    return reopen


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
