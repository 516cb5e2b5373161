"""What a model does to a block of rows: scores, outlier scores, likelihood, reconstruction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from streampca.arrays import Array, Block, is_sparse
from streampca.errors import ModelError
from streampca.model.model import Model
from streampca.moments.centring import Centred, Centring
from streampca.moments.float32 import ROUNDOFF
from streampca.moments.preprocess import INVERSES
from streampca.moments.rows import Workspace, squared_norms, subtract, times
from streampca.solvers.rank import NUMERICAL_RANK

# A float32 score is off by at most about this many roundings of its row's norm.
_ROUNDINGS = 48


@dataclass
class Buffers:
    """One task's reused memory."""

    wide: Workspace = field(default_factory=lambda: Workspace(np.float64))
    narrow: Workspace = field(default_factory=lambda: Workspace(np.float32))


class Operation(ABC):
    """Gives one row of results for each row. It holds only arrays, and is sent to the workers."""

    #: The number of results for each row.
    width: int

    @abstractmethod
    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> None: ...


class _OnData(Operation):
    """An operation on the used columns of preprocessed rows."""

    def __init__(self, model: Model) -> None:
        used = slice(None) if model.used.all() else model.used
        mean, var = model.mean[used], model.var[used]
        far = np.square(mean) > 4 * var
        self.centring = Centring(mean, np.zeros_like(mean), far, model.recipe.settings.missing)
        self.factors = 1 / model.scale[used]
        #: From centred columns to unwhitened scores.
        self.loadings = np.ascontiguousarray((model.components[:, used] * self.factors).T)
        self.variances, self.is_resolved = model.variances, model.is_resolved
        self.is_scaled = bool((self.factors != 1).any())

    @cached_property
    def whitening(self) -> Array:
        return 1 / np.sqrt(np.where(self.is_resolved, self.variances, np.inf))

    def scores_and_residuals(self, centred: Centred) -> tuple[Array, Array]:
        """The unwhitened scores, and the squared distance of each row from the components."""
        scores = centred.times(self.loadings)
        spans_all = scores.shape[1] == len(self.factors)
        residuals = np.zeros(len(scores)) if spans_all else self._residuals(centred, scores)
        if centred.left_out is not None:
            scores[centred.left_out] = residuals[centred.left_out] = np.nan
        return scores, residuals

    def _residuals(self, centred: Centred, scores: Array) -> Array:
        norms = self._squared_norms(centred)
        residuals = norms - squared_norms(scores)
        # Where the difference has cancelled, form the residual itself.
        if len(close := np.flatnonzero(residuals < 1e-6 * norms)):
            safe = np.where(self.factors > 0, self.factors, 1)
            for rows in np.array_split(close, 1 + len(close) * len(safe) // 2**20):
                left = centred.dense(rows) * self.factors - scores[rows] @ self.loadings.T / safe
                residuals[rows] = squared_norms(left)
        return residuals

    def _squared_norms(self, centred: Centred) -> Array:
        values, rest, weights = centred.values, centred.rest, np.square(self.factors)
        if not is_sparse(values):
            return squared_norms(values, weights if self.is_scaled else None)
        squares = values.astype(np.float64).power(2)
        return squares @ weights - 2 * (values @ (rest * weights)) + np.square(rest) @ weights


class Scores(_OnData):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.width = model.count
        whiten = model.recipe.settings.whiten
        if whiten:
            self.loadings *= self.whitening
        # Whitened scores must keep unit variance, so their errors have to be smaller still.
        allowed = (2e-5 if whiten else 1e-4) * np.sqrt(model.variances[-1])
        self.safe_norm = allowed / (_ROUNDINGS * ROUNDOFF)
        typical_norm = np.sqrt(model.facts.total_variance)
        moderate = np.append(self.factors[self.factors > 0], self.safe_norm)
        self.may_narrow = (
            model.recipe.settings.precision == "auto"
            and self.safe_norm > 1.5 * typical_norm
            and bool((np.abs(np.log10(moderate)) < 12).all())
        )

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> None:
        narrow = self.may_narrow and out.itemsize <= 4 and not is_sparse(block) and len(block) >= 64
        if (
            narrow
            and np.can_cast(block.dtype, np.float32)
            and self._in_float32(block, out, buffers)
        ):
            return
        centred = self.centring(block, first_row, buffers.wide)
        out[...] = centred.times(self.loadings)
        if centred.left_out is not None:
            out[centred.left_out] = np.nan

    @cached_property
    def _narrow(self) -> tuple[Array, Array, Array, Array]:
        """The mean in float32, the scores of what that rounds away, the loadings and weights."""
        mean = self.centring.origin.astype(np.float32)
        lost = (self.centring.origin - mean) @ self.loadings
        return mean, *(a.astype(np.float32) for a in (lost, self.loadings, self.factors**2))  # type: ignore[return-value]

    def _in_float32(self, block: Array, out: Array, buffers: Buffers) -> bool:
        """Float32 serves the rows that are near enough to the mean. False if it serves too few."""
        with np.errstate(invalid="ignore", over="ignore"):
            mean, lost, loadings, weights = self._narrow
            centred = subtract(block, mean, buffers.narrow(block.shape))
            scores = times(centred, loadings, out if out.dtype == np.float32 else None)
            norms = squared_norms(centred, weights if self.is_scaled else None)
        if np.abs(lost).max() > self.safe_norm * ROUNDOFF:
            subtract(scores, lost, scores)
        if not norms.max() <= self.safe_norm**2:
            far = np.flatnonzero(~(norms <= self.safe_norm**2))
            if len(far) > len(block) // 4 or not np.isfinite(block[far]).all():
                return False
            scores[far] = (block[far] - self.centring.origin) @ self.loadings
        if scores is not out:
            out[...] = scores
        return True


class Outliers(_OnData):
    """Hotelling's T² and the squared residual Q, and then the squared norm if asked."""

    def __init__(self, model: Model, with_norms: bool = False) -> None:
        super().__init__(model)
        self.width = 2 + with_norms

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> None:
        scores, residuals = self.scores_and_residuals(self.centring(block, first_row, buffers.wide))
        np.square(scores, out=scores)
        out[:, 0], out[:, 1] = scores @ np.square(self.whitening), residuals
        if self.width > 2:
            out[:, 2] = scores @ np.ones(scores.shape[1]) + residuals


class LogLikelihood(_OnData):
    """Under probabilistic PCA, in the units of the preprocessed data."""

    width = 1

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        weighted = self.factors[self.factors > 0]
        self.noise, others = model.noise_variance, len(weighted) - model.count
        # With no variance left for some direction, the density is that on the data's own subspace.
        self.has_noise = others > 0 and self.noise > NUMERICAL_RANK * model.variances[0]
        variances = [*model.variances[model.is_resolved], *[self.noise] * (others * self.has_noise)]
        self.constant = np.log(2 * np.pi * np.array(variances)).sum() - 2 * np.log(weighted).sum()

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> None:
        scores, residuals = self.scores_and_residuals(self.centring(block, first_row, buffers.wide))
        distances = np.square(scores * self.whitening).sum(1)
        if self.has_noise:
            distances += residuals / self.noise
        out[:, 0] = -(distances + self.constant) / 2


class Reconstruction(Operation):
    """From scores back to rows. A column that was left out comes back as NaN."""

    def __init__(self, model: Model) -> None:
        settings = model.recipe.settings
        self.width = len(model.mean)
        self.loadings = model.components * np.where(np.isfinite(model.scale), model.scale, 0)
        if settings.whiten:
            self.loadings *= np.sqrt(model.variances * model.is_resolved)[:, np.newaxis]
        self.negated_mean = np.where(model.used, -model.mean, np.nan)
        self.steps = [step for step in settings.preprocess[::-1] if step in INVERSES]

    @cached_property
    def _narrow_loadings(self) -> Array:
        return self.loadings.astype(np.float32)

    @cached_property
    def _narrow_mean(self) -> Array:
        return self.negated_mean.astype(np.float32)

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> None:
        scores = block.toarray() if is_sparse(block) else block
        if scores.dtype == out.dtype == np.float32 and not self.steps:
            # Such scores have already been rounded as much as these products will be.
            subtract(times(scores, self._narrow_loadings, out), self._narrow_mean, out)
            return
        rows = out if out.dtype == np.float64 else buffers.wide(out.shape)
        times(scores.astype(np.float64, copy=False), self.loadings, rows)
        subtract(rows, self.negated_mean, rows)
        for step in self.steps:
            INVERSES[step](rows, out=rows)
        if rows is not out:
            out[...] = rows


@dataclass
class Copy(Operation):
    width: int

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> None:
        out[...] = block


def lasting_steps(model: Model) -> str | None:
    """What to tell the user about the preprocessing that a reconstruction cannot undo."""
    steps = [step for step in model.recipe.settings.preprocess if step not in INVERSES]
    if not steps:
        return None
    return f"{' and '.join(steps)} cannot be undone: the reconstruction is of the normalised rows."


def covariance(model: Model, budget: int) -> Array:
    """The covariance that probabilistic PCA implies, in the units of the preprocessed data."""
    if 8 * len(model.mean) ** 2 > budget:
        raise ModelError(
            f"A covariance of {len(model.mean):,} columns does not fit the memory budget. "
            "Use components_ and explained_variance_."
        )
    noise, scale = model.noise_variance, np.where(np.isfinite(model.scale), model.scale, 0)
    loadings = model.components * scale
    matrix = loadings.T * (model.variances - noise).clip(0) @ loadings
    matrix[np.diag_indices_from(matrix)] += noise * model.used * scale**2
    return matrix
