"""The estimator's methods that apply a model to rows, in memory or into a file."""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin

from streampca.arrays import Array
from streampca.engine.apply import export, uses
from streampca.engine.apply.application import Application
from streampca.engine.execute.run import Run
from streampca.errors import InputError
from streampca.estimator.inputs import batches_of, source_of
from streampca.estimator.results import Results
from streampca.model.operations import Totals
from streampca.settings import STATISTICAL
from streampca.sources.batches import is_batches
from streampca.sources.input import Reading
from streampca.sources.source import Source
from streampca.storage.locations import Location
from streampca.storage.publish import Target

# What is done with gaps may change after a fit. The other statistics shaped the components.
_SET_BY_FIT = tuple(name for name in STATISTICAL if name != "missing")
_READ_ONCE = (
    "fit_transform reads X twice, and an iterator can be read only once. Call fit, and then "
    "transform with a new iterator."
)


class Transforms(Results, TransformerMixin):
    fit: Callable[..., Any]

    def transform(self, X: Any) -> Any:
        """The scores, of shape (m, k): lazy for Dask input. A row that is left out scores NaN."""
        self._check_parameters()
        scores = uses.scores_of_few_rows(self._model, X)
        return self._apply(uses.SCORES, X) if scores is None else scores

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
        return self._apply(uses.RECONSTRUCTION, Z)

    def outlier_scores(self, X: Any) -> Any:
        """Two columns: Hotelling's T², and the squared residual Q."""
        return self._apply(uses.OUTLIERS, X)

    def score_samples(self, X: Any) -> Any:
        """Each row's log-likelihood under probabilistic PCA."""
        return self._apply(uses.LIKELIHOOD, X)[:, 0]

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows that are not left out."""
        return float(np.nanmean(self.score_samples(X)))

    def transform_to(
        self, X: Any, out: Any, *, dtype: Any = None, overwrite: bool = False
    ) -> dict[str, Any]:
        """Stream the scores to a file, whose suffix picks the format. Returns a summary."""
        return self._export(uses.SCORES, X, out, dtype, overwrite)

    def inverse_transform_to(
        self, Z: Any, out: Any, *, dtype: Any = None, overwrite: bool = False
    ) -> dict[str, Any]:
        """Stream a reconstruction to a file, in the shape of the data that gave the scores."""
        return self._export(uses.RECONSTRUCTION, Z, out, dtype, overwrite)

    def outlier_scores_to(
        self, X: Any, out: Any, *, dtype: Any = None, overwrite: bool = False
    ) -> dict[str, Any]:
        """Stream T² and Q to a file. The summary has the share of X's variance that is retained."""
        return self._export(uses.OUTLIERS, X, out, dtype, overwrite)

    def _apply(self, use: uses.Use, X: Any) -> Any:
        self._check(use)
        if is_batches(X):
            return np.concatenate([results for _, results, _ in self._each_batch(use, X)])
        application = use.application(self._source(use, X), self._model, None)
        return application.results(Run(self._resources))

    def _export(
        self, use: uses.Use, X: Any, out: Any, dtype: Any, overwrite: bool
    ) -> dict[str, Any]:
        self._check(use)
        run, target = Run(self._resources), Target(Location.of(out), overwrite, self._fitted.files)
        if is_batches(X):
            batches = self._each_batch(use, X, dtype)
            return export.export_batches(run, use, batches, self._model, target)
        return export.export(run, use, self._source(use, X), self._model, target, dtype)

    def _each_batch(
        self, use: uses.Use, X: Any, dtype: Any = None
    ) -> Iterator[tuple[Application, Array, Totals]]:
        """Each batch with its results; one of no rows if there is no batch."""
        model, batches = self._model, batches_of(X)
        no_rows = np.empty((0, use.input_width(model)))
        for batch, naming in chain([next(batches, (no_rows, nullcontext()))], batches):
            with naming:
                application = use.application(self._source(use, batch), model, dtype)
                results, totals = application.collect(Run(self._resources))
            yield application, results, totals

    def _source(self, use: uses.Use, X: Any) -> Source:
        return source_of(X, use.reading(self._model, Reading()))

    def _check_parameters(self) -> None:
        """Refuse a parameter that was changed after the fit, which would otherwise be ignored."""
        fitted, given = self._fitted, tuple(getattr(self, name) for name in _SET_BY_FIT)
        # By identity first, since comparing a long mask would slow the scoring of one row.
        if not (fitted.agreed and all(map(operator.is_, given, fitted.agreed))):
            fitted.recipe.check_settings(
                dict(zip(_SET_BY_FIT, given, strict=True)), "the estimator"
            )
            fitted.agreed = given

    def _check(self, use: uses.Use) -> None:
        self._check_parameters()
        if message := use.caveat(self._model):
            warnings.warn(message, stacklevel=4)
