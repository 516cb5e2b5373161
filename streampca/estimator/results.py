"""The fitted attributes. After `partial_fit`, the first one that needs a solve brings it about."""

from html import escape
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from streampca.arrays import Array
from streampca.engine.fitted import Fitted
from streampca.model.model import Model
from streampca.model.operations import covariance
from streampca.settings import Resources, checked_rank

# Python with NumPy, SciPy, h5py, Dask and scikit-learn loaded.
_RESIDENT = 175 * 10**6
_BAR = "display:inline-block;height:.8em;background:#3b7dd8"
# What fits a notebook's cell: the components, the names for each, and the longest bar in em.
_SHOWN_COMPONENTS, _SHOWN_NAMES, _BAR_WIDTH = 10, 3, 8


def _read_only(array: Array) -> Array:
    """A change would reach some of the model's uses and not others."""
    view = array.view()
    view.flags.writeable = False
    return view


class Results:
    n_components: Any
    missing: str
    memory: int | str | None
    workers: int | None
    scheduler: Any
    progress: bool | None
    _state: Fitted

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    @property
    def _fitted(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This StreamingPCA is not fitted yet. Call fit or partial_fit.")
        return self._state

    @property
    def _resources(self) -> Resources:
        return Resources(self.memory, self.workers, self.scheduler, self.progress, _RESIDENT)

    @property
    def _model(self) -> Model:
        model = self._fitted.solved(checked_rank(self.n_components), self._resources)
        return model.treating_gaps(self.missing)

    def __streampca_model__(self, for_curves: bool) -> Model:
        """What `streampca.plot` asks of an estimator. Curves need the variances past k too."""
        if not for_curves:
            return self._model
        return self._fitted.for_curves(checked_rank(self.n_components), self._resources)

    @property
    def components_(self) -> Array:
        """The orthonormal components, of shape (k, n)."""
        return _read_only(self._model.components)

    @property
    def explained_variance_(self) -> Array:
        return _read_only(self._model.variances)

    @property
    def explained_variance_ratio_(self) -> Array:
        return self._model.shares

    @property
    def singular_values_(self) -> Array:
        return np.sqrt(self._model.variances * (self._model.facts.weight - 1))

    @property
    def mean_(self) -> Array:
        fitted = self._fitted
        return fitted.sums().mean() if fitted.is_stale else _read_only(self._model.mean)

    @property
    def var_(self) -> Array:
        return _read_only(self._model.var)

    @property
    def scale_(self) -> Array:
        """What each centred column is divided by: its deviation if scaled, over its weight."""
        return _read_only(self._model.scale)

    @property
    def noise_variance_(self) -> float:
        return self._model.noise_variance

    @property
    def n_components_(self) -> int:
        return self._model.count

    @property
    def n_samples_seen_(self) -> int:
        return self._fitted.rows

    @property
    def n_features_in_(self) -> int:
        return self._fitted.recipe.features.count

    @property
    def feature_names_in_(self) -> Array:
        if (names := self._fitted.recipe.features.names) is None:
            raise AttributeError("The columns of the training data have no names.")
        return _read_only(names)

    @property
    def summary_(self) -> dict[str, Any]:
        """What the command line prints with `--json`."""
        return self._model.summary() | self._fitted.notes

    @property
    def _n_features_out(self) -> int:
        """Despite its name, this is the documented hook of `ClassNamePrefixFeaturesOutMixin`."""
        return self._model.count

    def get_covariance(self) -> Array:
        """The n × n covariance that probabilistic PCA implies."""
        return covariance(self._model, self._resources.budget)

    def components_on_grid(self) -> Any:
        """The components in the features' own shape, with NaN where a column was left out.

        An `xarray.DataArray` with the input's coordinates if its axes had names, else an array.
        """
        return self._model.components_on_grid()

    # These two are IPython's public protocol, which scikit-learn's base class implements too.
    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**options)  # type: ignore[misc]
        if self.__sklearn_is_fitted__() and "text/html" in bundle:
            bundle["text/html"] = self._repr_html_()
        return bundle

    def _repr_html_(self) -> str:
        if not self.__sklearn_is_fitted__():
            return super()._repr_html_()  # type: ignore[misc]
        fitted = self._fitted
        size = f"{fitted.rows:,} rows × {self.n_features_in_:,} columns"
        head = f"<p><code>{escape(repr(self))}</code></p>"
        if fitted.is_stale:
            return f"{head}<p>{size}, solved when a result is asked for.</p>"
        return f"{head}<p>{size}; {_described(self._model)}"


def _described(model: Model) -> str:
    rows, shares = [], model.shares[:_SHOWN_COMPONENTS]
    for k, (share, total) in enumerate(zip(shares, shares.cumsum(), strict=True)):
        bar = f"<span style='{_BAR};width:{_BAR_WIDTH * share / shares[0]:.2f}em'></span>"
        largest = np.argsort(-np.abs(model.components[k]), kind="stable")[:_SHOWN_NAMES]
        names = model.names_of(largest)
        rows.append(
            f"<tr><th>PC{k + 1}<td>{model.variances[k]:.4g}<td>{share:.1%}"
            f"<td style='text-align:left'>{bar}<td>{total:.1%}"
            f"<td style='text-align:left'>{escape(', '.join(map(str, names)))}"
        )
    return (
        f"{model.count:,} components retain {min(1, model.shares.sum()):.2%} of the variance.</p>"
        "<table><tr><th><th>variance<th>share<th><th>cumulative<th>largest loadings"
        f"{''.join(rows)}</table>"
    )
