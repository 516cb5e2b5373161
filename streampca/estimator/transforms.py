"""The estimator's methods that apply a model to rows, in memory or into a file."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin

from streampca.arrays import Array
from streampca.engine.apply import export
from streampca.engine.apply.projection import Projection
from streampca.engine.execute.run import Run
from streampca.errors import InputError
from streampca.estimator.inputs import batches_of, source_of
from streampca.estimator.results import Results
from streampca.model.operations import lasting_steps
from streampca.sources.batches import is_batches
from streampca.sources.source import Source
from streampca.storage.locations import Location
from streampca.storage.publish import Target

_READ_ONCE = (
    "fit_transform reads X twice, and an iterator can be read only once. Call fit, and then "
    "transform with a new iterator."
)


class Transforms(Results, TransformerMixin):
    fit: Callable[..., Any]

    def transform(self, X: Any) -> Any:
        """The scores, of shape (m, k): lazy for Dask input. A row that is left out scores NaN."""
        scores = export.scores_at_once(self._model, X)
        return self._apply("scores", X) if scores is None else scores

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and then read the rows again for their scores."""
        if isinstance(X, Iterator):
            raise InputError(_READ_ONCE)
        scores = self.fit(X, sample_weight=sample_weight).transform(X)
        if is_batches(X) and not len(scores):
            raise InputError(_READ_ONCE)
        return scores

    def inverse_transform(self, Z: Any) -> Any:
        """The rows, of shape (m, n), that some scores stand for."""
        self._warn_of_lasting_steps()
        return self._apply("data", Z)

    def outlier_scores(self, X: Any) -> Any:
        """Two columns: Hotelling's T², and the squared residual Q."""
        return self._apply("outliers", X)

    def score_samples(self, X: Any) -> Any:
        """Each row's log-likelihood under probabilistic PCA."""
        return self._apply("likelihood", X)[:, 0]

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows that are not left out."""
        return float(np.nanmean(self.score_samples(X)))

    def transform_to(
        self, X: Any, out: Any, *, dtype: Any = None, overwrite: bool = False
    ) -> dict[str, Any]:
        """Stream the scores to a file, whose suffix picks the format. Returns a summary."""
        return self._export("scores", X, out, dtype, overwrite)

    def inverse_transform_to(
        self, Z: Any, out: Any, *, dtype: Any = None, overwrite: bool = False
    ) -> dict[str, Any]:
        """Stream a reconstruction to a file, in the shape of the data that gave the scores."""
        self._warn_of_lasting_steps()
        return self._export("data", Z, out, dtype, overwrite)

    def outlier_scores_to(
        self, X: Any, out: Any, *, dtype: Any = None, overwrite: bool = False
    ) -> dict[str, Any]:
        """Stream T² and Q to a file. The summary has the share of X's variance that is retained."""
        return self._export("outliers", X, out, dtype, overwrite)

    def _warn_of_lasting_steps(self) -> None:
        if message := lasting_steps(self._model):
            warnings.warn(message, stacklevel=3)

    def _projection(self, name: str, X: Any, dtype: Any = None) -> Projection:
        model = self._model
        return export.projection_of(
            name, source_of(X, export.reading_for(name, model)), model, dtype
        )

    def _apply(self, name: str, X: Any) -> Any:
        if is_batches(X):
            return np.concatenate([results for _, results in self._each_batch(name, X)])
        projection = self._projection(name, X)
        if projection.feed.source.first.matrix.is_lazy:
            return projection.lazy()
        return projection.collect(Run(self._resources))

    def _each_batch(self, name: str, X: Any, dtype: Any = None) -> Iterator[tuple[Source, Array]]:
        """Each batch with its results; one of no rows if there is no batch."""
        model, batches = self._model, batches_of(X)
        no_rows = np.empty((0, model.count if name == "data" else len(model.mean)))
        for batch, naming in chain([next(batches, (no_rows, nullcontext()))], batches):
            with naming:
                projection = self._projection(name, batch, dtype)
                results = projection.collect(Run(self._resources))
            yield projection.feed.source, results

    def _export(self, name: str, X: Any, out: Any, dtype: Any, overwrite: bool) -> dict[str, Any]:
        run, target = Run(self._resources), Target(Location.of(out), overwrite, self._fitted.files)
        if is_batches(X):
            results = self._each_batch(name, X, dtype)
            return export.export_batches(run, name, results, self._model, target)
        return export.export(run, name, self._projection(name, X, dtype), self._model, target)
