"""`StreamingPCA`: its parameters, and the ways to fit, extend and store it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any, Self

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, clone

from streampca.engine import conductor
from streampca.engine.execute.checkpoint import Checkpoint
from streampca.engine.execute.run import Run
from streampca.engine.fitted import Fitted
from streampca.engine.gap_rule import with_gap_rule
from streampca.errors import InputError, SettingsError
from streampca.estimator.inputs import (
    WeightStream,
    batches_of,
    reopener,
    source_of,
    stacked_source,
)
from streampca.estimator.transforms import Transforms
from streampca.model.sums import UnsolvedError
from streampca.settings import STATISTICAL, Settings, checked_rank
from streampca.sources.batches import is_batches
from streampca.sources.files import find_files
from streampca.sources.input import Reading
from streampca.sources.opening import names_files
from streampca.storage.locations import Location
from streampca.storage.publish import Target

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
    checkpoint : path, optional
        Where a fit or an update of files saves its progress, so that the same call resumes.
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
        checkpoint: Any = None,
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
        self.checkpoint = checkpoint

    @property
    def _settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in _SETTINGS})

    @contextmanager
    def _running(self, X: Any) -> Iterator[Run]:
        if self.checkpoint is not None and is_batches(X):
            raise SettingsError("checkpoint cannot resume a stream of batches. Give it as files.")
        location = None if self.checkpoint is None else Location.of(self.checkpoint)
        run = Run(self._resources, Checkpoint(location))
        with run.checkpoint.kept_on_failure():
            yield run

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit on all the rows. The weights are frequencies: an array, or a per-row array's key."""
        settings = self._settings
        with self._running(X) as run:
            if is_batches(X) and not isinstance(X, list | tuple):
                fitted = self._extended(None, run, X, sample_weight)
            else:
                reading = replace(_reading(settings, sample_weight), alone=True)
                source = stacked_source(X, reading)
                planned = conductor.plan(source, settings, run.resources, sample_weight)
                try:
                    fitted = conductor.fit(run, planned)
                except UnsolvedError as error:
                    self._keep(Fitted.of(error.sums, inputs=source.locations), run)
                    raise
                fitted.in_memory = None if source.origins else reopener(X, reading)
            fitted.solved(settings.n_components, run.resources)
        return self._keep(fitted, run)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, and solve when a result is asked for. Files' rows are never added twice."""
        with self._running(X) as run:
            fitted = self._extended(vars(self).get("_state"), run, X, sample_weight)
        return self._keep(fitted, run)

    def update(self, X: Any, sample_weight: Any = None, *, trust_appends: bool = False) -> Self:
        """Add rows and solve, so that scores keep their meaning: the same k, and the same signs.

        With `trust_appends`, the old rows of a file that has grown are not checked.
        """
        rank = checked_rank(self.n_components)
        with self._running(X) as run:
            fitted = self._extended(vars(self).get("_state"), run, X, sample_weight, trust_appends)
            is_same_rank = bool(fitted.model and fitted.model.recipe.settings.n_components == rank)
            fitted = conductor.solve_as_update(run, fitted, rank, is_same_rank)
        return self._keep(fitted, run)

    def _extended(
        self, fitted: Fitted | None, run: Run, X: Any, sample_weight: Any, trust: bool = False
    ) -> Fitted:
        """With more rows. It is another object, so a refusal leaves the estimator as it was."""
        settings, weights = self._settings, WeightStream(sample_weight, X)
        given = _reading(settings, sample_weight)
        if fitted:
            fitted = with_gap_rule(fitted, settings.missing)
            statistics = {name: getattr(settings, name) for name in STATISTICAL}
            fitted.recipe.check_settings(statistics, "the estimator")
            fitted = conductor.settled(fitted)
        for batch, naming in batches_of(X):
            with naming:
                own = Run(run.resources, run.checkpoint)
                if fitted and names_files(batch) and isinstance(sample_weight, str | None):
                    source = conductor.unseen(own, fitted, find_files(batch, given), given)
                else:
                    source = source_of(batch, fitted.recipe.reading(given) if fitted else given)
                if source:
                    fitted = fitted or conductor.empty(source, settings, sample_weight)
                    own_weights = weights.take(source.shape[0])
                    fitted = conductor.extend(own, fitted, source, own_weights, trust)
                run.absorb(own)
        weights.check_used_up()
        if fitted is None:
            raise InputError("X: the iterator gave no batches. It may have been used up.")
        return fitted

    def _keep(self, fitted: Fitted, run: Run) -> Self:
        self._state = replace(fitted, notes=run.summary())
        return self

    def merge(self, *others: "StreamingPCA") -> Self:
        """A new estimator, equal to one fit on the rows of this one and of the others."""
        run, parts = Run(self._resources), [self._fitted, *(one._fitted for one in others)]
        names = [f"model {number}" for number in range(1, len(parts) + 1)]
        return clone(self)._keep(conductor.merge(run, parts, names), run)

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
        state = dict(super().__getstate__())
        if self.__sklearn_is_fitted__():
            state["_state"] = self._fitted.as_plain()
        if hasattr(self.scheduler, "scheduler"):
            state["scheduler"] = self.scheduler.scheduler.address
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_state" in state:
            self._state = Fitted.from_plain(state["_state"])


def _reading(settings: Settings, sample_weight: Any) -> Reading:
    weight_key = sample_weight if isinstance(sample_weight, str) else None
    return Reading(named_features=settings.named_columns, weight_key=weight_key)


def load(path: Any, storage_options: Any = None) -> StreamingPCA:
    """Read a model file. Large sums stay in it until an update, a merge or a larger k."""
    fitted = Fitted.load(Location.of(path, storage_options))
    if fitted.recipe.width <= _EAGER_COLUMNS:
        fitted.loaded()
    estimator = StreamingPCA(**fitted.recipe.settings.as_dict())
    estimator._state = fitted
    return estimator
