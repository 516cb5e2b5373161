"""What a model does to a block of rows: scores, outlier scores, likelihood, reconstruction."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from streampca.arrays import Array, Block, as_slice, is_sparse, split_range
from streampca.errors import ModelError
from streampca.model.model import Model
from streampca.moments.centring import Centred, Centring
from streampca.moments.preprocess import INVERSES
from streampca.moments.rounding import ROUNDOFF
from streampca.moments.rows import Workspace, squared_norms, subtract, times
from streampca.solvers.rank import NUMERICAL_RANK

# A float32 score is off by at most about this many roundings of its row's norm, provided that no
# sum has more terms than this. Left to itself, BLAS may add a whole row in one chain.
_ROUNDINGS, _LONGEST_SUM = 48, 1024
# The error that is promised for a score, in its standard deviations. Whitened scores must keep
# unit variance, so theirs is smaller.
_SCORE_ERROR, _WHITENED_ERROR = 1e-4, 2e-5
# Float32 is tried only if it would serve rows this many times the typical distance from the mean,
# on blocks of this many rows or more, and is given up for a block with this share of rows too far.
_HEADROOM, _LEAST_FLOAT32_ROWS, _MOST_FAR = 1.5, 64, 0.25
# Factors and norms within this many powers of ten from 1 have squares that float32 holds.
_FLOAT32_DECADES = 12
# A residual below this share of its row's squared norm has lost too many digits to subtraction.
_CANCELLED = 1e-6
# Residuals that are formed in full take this many values at a time, which bounds their memory.
_RESIDUAL_VALUES = 2**20
# Below this many standard deviations, the mean's remainder is lost in the products' own rounding.
_NEGLIGIBLE = 1e-14

#: Sums over rows, which add up across blocks and tasks. 0 for none.
Totals = Array | int
#: Which of a model's components, counted from 0.
Picked = Array | slice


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
    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> Totals:
        """Fill `out`, and give what `findings` needs to know about these rows."""

    def findings(self, totals: Totals) -> dict[str, Any]:
        """What it adds to the summary of a run."""
        return {}

    @property
    def nbytes(self) -> int:
        return sum(getattr(held, "nbytes", 0) for held in vars(self).values())


class _OnData(Operation):
    """An operation on the used columns of preprocessed rows."""

    def __init__(self, model: Model, picked: Picked = slice(None)) -> None:
        used = slice(None) if model.used.all() else model.used
        var, remainder = model.var[used], model.mean_remainder[used]
        remainder = np.where(np.abs(remainder) > _NEGLIGIBLE * np.sqrt(var), remainder, 0)
        self.centring = Centring.on(model.mean[used], remainder, var, model.recipe.settings.missing)
        self.factors = 1 / model.scale[used]
        #: Of the columns in a squared norm; None if they are all 1.
        self.weights = np.square(self.factors) if (self.factors != 1).any() else None
        #: From centred columns to unwhitened scores.
        self.loadings = np.ascontiguousarray((model.components[picked][:, used] * self.factors).T)
        self.variances, self.is_resolved = model.variances[picked], model.is_resolved[picked]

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
        norms = centred.squared_norms(self.weights)
        residuals = norms - squared_norms(scores)
        # Where the difference has cancelled, form the residual itself.
        if len(close := np.flatnonzero(residuals < _CANCELLED * norms)):
            safe = np.where(self.factors > 0, self.factors, 1)
            for rows in np.array_split(close, 1 + len(close) * len(safe) // _RESIDUAL_VALUES):
                left = centred.dense(rows) * self.factors - scores[rows] @ self.loadings.T / safe
                residuals[rows] = squared_norms(left)
        return residuals


class Scores(_OnData):
    """In float32 for the rows that are near enough to the mean to keep the promise."""

    def __init__(self, model: Model, picked: Picked = slice(None)) -> None:
        super().__init__(model, picked)
        self.width, settings = len(self.variances), model.recipe.settings
        if settings.whiten:
            self.loadings *= self.whitening
        allowed = _WHITENED_ERROR if settings.whiten else _SCORE_ERROR
        self.allowed_errors = allowed * (1 if settings.whiten else np.sqrt(self.variances))
        #: The farthest from the mean that float32 serves.
        self.safe_norm = allowed * np.sqrt(self.variances.min()) / (_ROUNDINGS * ROUNDOFF)
        sizes = np.append(self.factors[self.factors > 0], self.safe_norm)
        self.may_use_float32 = (
            settings.precision == "auto"
            and self.safe_norm > _HEADROOM * np.sqrt(model.facts.total_variance)
            and bool((np.abs(np.log10(sizes)) < _FLOAT32_DECADES).all())
        )

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> Totals:
        if not (self._suits_float32(block, out) and self._fill_in_float32(block, out, buffers)):
            centred = self.centring(block, first_row, buffers.wide)
            out[...] = centred.times(self.loadings)
            if centred.left_out is not None:
                out[centred.left_out] = np.nan
        return 0

    def _suits_float32(self, block: Block, out: Array) -> bool:
        is_tall = not is_sparse(block) and len(block) >= _LEAST_FLOAT32_ROWS
        is_narrow = is_tall and out.dtype != np.float64 and np.can_cast(block.dtype, np.float32)
        return self.may_use_float32 and is_narrow

    @cached_property
    def _float32(self) -> tuple[Centring, Array, Array | None, Array | None]:
        """The centring, loadings and weights, and the scores of the offset if they matter."""
        centring = self.centring.in_float32()
        lost = (centring.offset @ self.loadings).astype(np.float32)
        matters = (np.abs(lost) > self.allowed_errors / _ROUNDINGS).any()
        weights = None if self.weights is None else self.weights.astype(np.float32)
        return centring, self.loadings.astype(np.float32), weights, lost if matters else None

    def _fill_in_float32(self, block: Array, out: Array, buffers: Buffers) -> bool:
        """False if float32 serves too few of the rows."""
        with np.errstate(invalid="ignore", over="ignore"):
            centring, loadings, weights, lost = self._float32
            shifted = centring.shifted(block, buffers.narrow)
            scores = _in_short_sums(shifted, loadings, out if out.dtype == np.float32 else None)
            norms = squared_norms(shifted, weights)
        if lost is not None:
            subtract(scores, lost, scores)
        if not norms.max() <= self.safe_norm**2:
            far = np.flatnonzero(~(norms <= self.safe_norm**2))
            if len(far) > _MOST_FAR * len(block) or not np.isfinite(block[far]).all():
                return False
            scores[far] = self.centring(block[far], 0, buffers.wide).times(self.loadings)
        if scores is not out:
            out[...] = scores
        return True


def _in_short_sums(block: Array, loadings: Array, out: Array | None) -> Array:
    """`block @ loadings`, as a sum over strips of the block's columns."""
    first, *others = map(as_slice, split_range(range(len(loadings)), _LONGEST_SUM))
    out = times(block[:, first], loadings[first], out)
    for strip in others:
        out += times(block[:, strip], loadings[strip])
    return out


class Outliers(_OnData):
    """Hotelling's T² and the squared residual Q."""

    width = 2

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.retained_in_training = min(1.0, float(model.shares.sum()))

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> Totals:
        scores, q = self.scores_and_residuals(self.centring(block, first_row, buffers.wide))
        np.square(scores, out=scores)
        t2, explained = scores @ np.square(self.whitening), scores @ np.ones(scores.shape[1])
        out[:, 0], out[:, 1] = t2, q
        counted = np.count_nonzero(is_counted := ~np.isnan(t2))
        rows = slice(None) if counted == len(out) else is_counted
        return np.array([len(out), counted, *(one[rows].sum() for one in (t2, q, explained))])

    def findings(self, totals: Totals) -> dict[str, Any]:
        """With the share of these rows' variance, about the model's mean, that it retains."""
        rows, counted, t2, q, explained = np.broadcast_to(totals, 5).tolist()
        return {
            "retained": explained / (explained + q) if explained + q else None,
            "retained_in_training": self.retained_in_training,
            "mean_t2": t2 / counted if counted else None,
            "mean_q": q / counted if counted else None,
            "rows_dropped": int(rows - counted),
        }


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

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> Totals:
        scores, residuals = self.scores_and_residuals(self.centring(block, first_row, buffers.wide))
        distances = np.square(scores * self.whitening).sum(1)
        if self.has_noise:
            distances += residuals / self.noise
        out[:, 0] = -(distances + self.constant) / 2
        return 0


class Reconstruction(Operation):
    """From scores back to rows. A column that was left out comes back as NaN."""

    def __init__(self, model: Model, picked: Picked) -> None:
        settings = model.recipe.settings
        self.width = len(model.mean)
        self.loadings = model.components[picked] * np.where(
            np.isfinite(model.scale), model.scale, 0
        )
        if settings.whiten:
            self.loadings *= np.sqrt(model.variances * model.is_resolved)[picked, np.newaxis]
        self.negated_mean = np.where(model.used, -model.mean, np.nan)
        self.steps = [step for step in settings.preprocess[::-1] if step in INVERSES]

    @cached_property
    def _narrow_loadings(self) -> Array:
        return self.loadings.astype(np.float32)

    @cached_property
    def _narrow_mean(self) -> Array:
        return self.negated_mean.astype(np.float32)

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> Totals:
        scores = block.toarray() if is_sparse(block) else block
        if scores.dtype == out.dtype == np.float32 and not self.steps:
            # Such scores have already been rounded as much as these products will be.
            subtract(times(scores, self._narrow_loadings, out), self._narrow_mean, out)
            return 0
        rows = out if out.dtype == np.float64 else buffers.wide(out.shape)
        times(scores.astype(np.float64, copy=False), self.loadings, rows)
        subtract(rows, self.negated_mean, rows)
        for step in self.steps:
            INVERSES[step](rows, out=rows)
        if rows is not out:
            out[...] = rows
        return 0


@dataclass
class Copy(Operation):
    width: int

    def __call__(self, block: Block, first_row: int, out: Array, buffers: Buffers) -> Totals:
        out[...] = block
        return 0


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
