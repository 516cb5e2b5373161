"""Curves against the number of components, which all follow from the variances."""

from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.model.model import Model
from streampca.plot.basics import BLUE, GREY, ORANGE, axes_or_new, model_of, percent

MILESTONES = (0.9, 0.95, 0.99)
_MOST_MARKERS = 40
_MILESTONE = {"color": "#1f2933", "markerfacecolor": "white", "markersize": 7, "zorder": 2.2}
_LEGEND = {"framealpha": 0.95, "edgecolor": "none"}


def scree(pca: Any, ax: Any = None, *, log: bool | None = None, most: int | None = None) -> Any:
    """Each component's share of the variance, with the chosen k.

    Parameters
    ----------
    pca : fitted StreamingPCA
    ax : matplotlib.axes.Axes, optional
        Default: new axes in a new figure.
    log : bool, optional
        Use a log scale. Default: if the kept variances span more than a factor of 100.
    most : int, optional
        The components to show. Default: to a little past k and past 99% of the variance.
    """
    model, ax = model_of(pca, for_curves=True), axes_or_new(ax)
    shares = model.spectrum / model.facts.total_variance
    if log is None:
        log = bool(model.variances[model.is_resolved][-1] < 0.01 * model.variances[0])
    if log:  # Rounding error would stretch the scale over 16 powers of ten.
        shares = np.where(shares > 1e-12 * shares[0], shares, np.nan)
    _draw_curve(ax, model, shares, most, f"k = {model.count:,}")
    if log:
        ax.set_yscale("log")
    else:
        ax.set_ylim(bottom=0)
    ax.set(xlabel="Component", ylabel="Share of the variance")
    ax.yaxis.set_major_formatter(_as_percent)
    return ax


def cumulative(pca: Any, ax: Any = None, *, most: int | None = None) -> Any:
    """The share of the variance that k components retain, with the k for 90, 95 and 99%."""
    model, ax = model_of(pca, for_curves=True), axes_or_new(ax)
    kept = retained(model)
    chosen = f"k = {model.count:,} retains {percent(kept[model.count - 1])}"
    shown = _draw_curve(ax, model, kept, most, chosen)
    for share, marker in zip(MILESTONES, "^sD", strict=True):
        count = count_for(model, share)
        at = ([count], [kept[count - 1]]) if count and count <= shown else ([], [])
        needs = f"k = {count:,}" if count else f"k > {len(kept):,}"
        ax.plot(*at, marker, label=f"{share:.0%}: {needs}", **_MILESTONE)
    ax.set(xlabel="Components kept", ylabel="Variance retained", ylim=(0, 1.04))
    ax.yaxis.set_major_formatter(_as_percent)
    ax.legend(loc="lower right" if kept[shown // 2] > 0.45 else "upper left", **_LEGEND)
    return ax


def reconstruction_error(pca: Any, ax: Any = None, *, most: int | None = None) -> Any:
    """The root mean square error of the training rows, over their own deviation, against k."""
    model, ax = model_of(pca, for_curves=True), axes_or_new(ax)
    errors = relative_errors(model)
    chosen = f"k = {model.count:,}: {percent(errors[model.count - 1])}"
    _draw_curve(ax, model, errors, most, chosen)
    ax.set(xlabel="Components kept", ylabel="Relative error (RMS)", ylim=(0, None))
    ax.yaxis.set_major_formatter(_as_percent)
    return ax


def compression(pca: Any, ax: Any = None, *, most: int | None = None) -> Any:
    """The values in the data, over those in the scores, components and mean, against k."""
    model, ax = model_of(pca, for_curves=True), axes_or_new(ax)
    ratios = compression_ratios(model)
    chosen = f"k = {model.count:,}: {times_text(ratios[model.count - 1])}"
    _draw_curve(ax, model, ratios, most, chosen)
    ax.set(xlabel="Components kept", ylabel="Compression ratio", yscale="log")
    _label_ratios(ax.yaxis)
    return ax


def retained(model: Model) -> Array:
    """For each k that the model knows of."""
    kept = np.cumsum(model.spectrum) / model.facts.total_variance
    return np.where(kept > 1 - 1e-12, 1, kept)


def relative_errors(model: Model) -> Array:
    return np.sqrt(1 - retained(model))


def compression_ratios(model: Model) -> Array:
    rows, columns = float(model.facts.rows), float(model.used.sum())
    return rows * columns / (np.arange(1, len(model.spectrum) + 1) * (rows + columns) + columns)


def count_for(model: Model, share: float) -> int | None:
    """The k that a fit would choose for a share; None if it is past the known variances."""
    return model.wanting(share).count(model.spectrum)


def times_text(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 100 else f"{ratio:.3g}×"


def _draw_curve(ax: Any, model: Model, values: Array, most: int | None, chosen: str) -> int:
    """Blue as far as k, and grey from there. Returns the number of components shown."""
    count, shown = model.count, min(len(values), max(1, most or _usual_reach(model)))
    numbers, values = np.arange(1, shown + 1), values[:shown]
    style = {"marker": "o" if shown <= _MOST_MARKERS else "", "markersize": 4}
    ax.plot(numbers[:count], values[:count], color=BLUE, linewidth=2, zorder=2.1, **style)
    ax.plot(numbers[count - 1 :], values[count - 1 :], color=GREY, linewidth=1.2, **style)
    if count <= shown:
        ax.axvline(count, color=ORANGE, linestyle="--", linewidth=1.2, label=chosen, zorder=1.9)
        ax.legend(loc="upper right", **_LEGEND)
    ax.set_xlim(min(0.5, 1 - shown / 40), shown + max(0.5, shown / 40))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.grid(alpha=0.25)
    return shown


def _usual_reach(model: Model) -> int:
    last = count_for(model, MILESTONES[-1]) or len(model.spectrum)
    return max(20, int(1.25 * max(model.count, last)))


def _as_percent(share: float, _: Any) -> str:
    return f"{100 * share:.4g}%"


def _label_ratios(axis: Any) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    low, high = axis.get_view_interval()
    steps = (1,) if high > 1000 * low else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps) if high > 5 * low else MaxNLocator(5))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda ratio, _: times_text(ratio))
