"""`StreamingPCA`: its parameters, and the ways to fit, extend and store it."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, Self

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, clone

from streampca.engine.fit import Fit
from streampca.engine.fitted import Fitted, merged
from streampca.engine.run import Run
from streampca.errors import InputError
from streampca.estimator.inputs import WeightStream, batches_of, source_of, weight_key
from streampca.estimator.transforms import Transforms
from streampca.locations import Location
from streampca.publish import Target
from streampca.settings import STATISTICAL, Settings, checked_rank
from streampca.sources.batches import is_batches
from streampca.sources.files import find_files
from streampca.sources.input import Reading
from streampca.sources.opening import names_files
from streampca.state import UnsolvedError

_SETTINGS = tuple(field.name for field in fields(Settings))
# Sums this small are loaded with the model, which then no longer needs its file.
_EAGER_COLUMNS = 1024


class StreamingPCA(Transforms, ClassNamePrefixFeaturesOutMixin, BaseEstimator):
    """Exact principal component analysis of data that need not fit in memory.

    Each method's `X` is a path, glob or URL, or a list of those; a source from `open_source`; a
    NumPy, SciPy sparse, pandas, xarray, h5py, Zarr or Dask object; an `AnnData`; or an iterator
    of batches.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=0.99
        A count; the share of the variance to retain; Minka's estimate; or all.
    scale : bool, default=False
        Divide each column by its standard deviation.
    whiten : bool, default=False
        Give the scores unit variance.
    feature_weight : array-like or "coslat", optional
        A factor for each column, applied after scaling and broadcast over the features' shape.
    missing : {"error", "drop", "mean"}, default="error"
        What to do with scattered NaN. Wholly missing rows and columns are always left out.
    preprocess : sequence of str, default=()
        Row-wise steps, from "total=1e4", "l2", "log1p" and "sqrt".
    columns : names, indices, mask or str, optional
        The columns to use, or the name of a boolean annotation such as "highly_variable".
    solver : {"auto", "covariance", "gram", "iterative"}, default="auto"
        Only the covariance solver keeps sums, which updates and merges need.
    precision : {"auto", "float64"}, default="auto"
        "auto" uses float32 products where they are shown to keep the promised accuracy.
    memory : int or str, optional
        The budget of each process, such as "2GB". Default: half of what is allowed.
    workers : int, optional
        The number of threads. Default: the cores that are allowed.
    scheduler : distributed.Client, address or scheduler file, optional
        Default: the active client if there is one, else Dask's threads.
    progress : bool, optional
        Default: a bar in a terminal or notebook once a job has run for a second.
    """

    def __init__(
        self,
        n_components: int | float | str | None = 0.99,
        *,
        scale: bool = False,
        whiten: bool = False,
        feature_weight: Any = None,
        missing: str = "error",
        preprocess: Any = (),
        columns: Any = None,
        solver: str = "auto",
        precision: str = "auto",
        memory: int | str | None = None,
        workers: int | None = None,
        scheduler: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.whiten = whiten
        self.feature_weight = feature_weight
        self.missing = missing
        self.preprocess = preprocess
        self.columns = columns
        self.solver = solver
        self.precision = precision
        self.memory = memory
        self.workers = workers
        self.scheduler = scheduler
        self.progress = progress

    @property
    def _settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in _SETTINGS})

    def _reading(self, sample_weight: Any) -> Reading:
        named = self._settings.named_columns
        return Reading(named_features=named, weight_key=weight_key(sample_weight))

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit on all the rows. The weights are frequencies: an array, or a per-row array's key."""
        settings, run = self._settings, Run(self._resources)
        if is_batches(X):
            fitted = self._extended(None, run, X, sample_weight)
        else:
            source = source_of(X, replace(self._reading(sample_weight), alone=True))
            try:
                found = Fit.of(source, settings, run.resources, sample_weight).solved(run)
            except UnsolvedError as error:
                self._keep(Fitted.of(error.state, None, source), run)
                raise
            fitted = Fitted.of(*found, source)
        fitted.solved(settings.n_components, run.resources)
        return self._keep(fitted, run)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, and solve when a result is asked for. Files' rows are never added twice."""
        run = Run(self._resources)
        return self._keep(self._extended(vars(self).get("_state"), run, X, sample_weight), run)

    def update(self, X: Any, sample_weight: Any = None, *, trust_appends: bool = False) -> Self:
        """Add rows and solve, so that scores keep their meaning: the same k, and the same signs.

        With `trust_appends`, the old rows of a file that has grown are not checked.
        """
        run, earlier = Run(self._resources), vars(self).get("_state")
        fitted = self._extended(earlier, run, X, sample_weight, trust_appends)
        rank = checked_rank(self.n_components)
        same = fitted.model and fitted.model.recipe.settings.n_components == rank
        fitted.update(rank, run.resources, keep_count=bool(same))
        return self._keep(fitted, run)

    def _extended(
        self, earlier: Fitted | None, run: Run, X: Any, sample_weight: Any, trust: bool = False
    ) -> Fitted:
        """A copy with more rows, so that a refusal leaves the estimator as it was."""
        settings, fitted = self._settings, earlier and earlier.copy()
        if fitted:
            statistics = {name: getattr(settings, name) for name in STATISTICAL}
            fitted.recipe.check_settings(statistics, "the estimator")
        given, weights = self._reading(sample_weight), WeightStream(sample_weight, X)
        for batch, naming in batches_of(X):
            with naming:
                own = Run(run.resources)
                if fitted and names_files(batch) and isinstance(sample_weight, str | None):
                    source = fitted.unseen(own, find_files(batch, given), given)
                else:
                    source = source_of(batch, fitted.recipe.reading(given) if fitted else given)
                if source:
                    fitted = fitted or Fitted.empty(source, settings, sample_weight)
                    fitted.add(own, source, weights.take(source.shape[0]), trust)
                run.absorb(own)
        weights.check_used_up()
        if fitted is None:
            raise InputError("X: the iterator gave no batches. It may have been used up.")
        return fitted

    def _keep(self, fitted: Fitted, run: Run) -> Self:
        fitted.notes = run.summary()
        self._state = fitted
        return self

    def merge(self, *others: "StreamingPCA") -> Self:
        """A new estimator, equal to one fit on the rows of this one and of the others."""
        run, parts = Run(self._resources), [self._fitted, *(one._fitted for one in others)]
        names = [f"model {number}" for number in range(1, len(parts) + 1)]
        return clone(self)._keep(merged(run, parts, names), run)

    def with_components(self, n_components: int | float | str | None) -> Self:
        """A new estimator with another k, with no pass over the data."""
        other = clone(self).set_params(n_components=n_components)
        other._state = self._fitted.with_rank(checked_rank(n_components), self._resources)
        return other

    def save(self, path: Any, overwrite: bool = False) -> None:
        """Write the model file. Rows too few to solve are saved as sums, like a part's."""
        fitted, rank = self._fitted, checked_rank(self.n_components)
        if fitted.has_rows_for(rank) and not fitted.ledger().shard:
            with suppress(UnsolvedError):
                fitted.solved(rank, self._resources)
        fitted.save(Target(Location.of(path), overwrite))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_clone__(self) -> Self:
        """A client is shared, since it cannot be copied."""
        bare = object.__new__(type(self))
        bare.__dict__ = {**vars(self), "scheduler": None}
        twin = BaseEstimator.__sklearn_clone__(bare)
        twin.scheduler = self.scheduler
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if self.__sklearn_is_fitted__():
            self._fitted.state()  # The file may be gone by the time that this is unpickled.
        state = dict(super().__getstate__())
        if hasattr(self.scheduler, "scheduler"):
            state["scheduler"] = self.scheduler.scheduler.address
        return state


def load(path: Any, storage_options: Any = None) -> StreamingPCA:
    """Read a model file. Large sums stay in it until an update, a merge or a larger k."""
    fitted = Fitted.load(Location.of(path, storage_options))
    if fitted.recipe.width <= _EAGER_COLUMNS:
        fitted.state()
    estimator = StreamingPCA(**fitted.recipe.settings.as_dict())
    estimator._state = fitted
    return estimator
