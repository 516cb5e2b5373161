"""The scores: a scatter of a few rows, or a density image of many."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca.engine.execute.run import Run
from streampca.errors import SettingsError, require
from streampca.model.model import Model
from streampca.plot import basics, labels, origins
from streampca.plot.colouring import Colouring, colouring_of
from streampca.plot.survey import Survey, survey
from streampca.plot.text import VERBATIM, drawable
from streampca.settings import Resources
from streampca.sources.labels import Label
from streampca.sources.source import Source

_KINDS = ("auto", "scatter", "density")


def scores(
    data: Any,
    X: Any = None,
    ax: Any = None,
    *,
    color: Any = None,
    components: Sequence[int] | None = None,
    kind: str = "auto",
) -> Any:
    """One component's scores against another's. Files are streamed, in bounded memory.

    Parameters
    ----------
    data : scores, or a fitted StreamingPCA
        Scores are an array, a frame, a path, a glob or a source.
    X : data or scores, optional
        With an estimator: rows for it to project, or scores that it made.
    ax : matplotlib.axes.Axes, optional
        Default: new axes in a new figure.
    color : str or array-like, optional
        The key of a per-row label, one value for each row, or one Matplotlib colour.
    components : one or two int, default=(1, 2)
        Counted from 1. One alone is drawn against the row's number.
    kind : {"auto", "scatter", "density"}, default="auto"
        A scatter shows up to 20,000 rows, and a seeded sample of more. "auto" draws more as a
        density image of them all, under the coloured sample if there is a `color`.
    """
    require("matplotlib", "Plotting")
    if kind not in _KINDS:
        raise SettingsError(f"kind is {kind!r}. Use one of: {', '.join(_KINDS)}.")
    if hasattr(X, "get_figure"):  # Scores need no X, so the axes may come second.
        X, ax = None, X
    model, source = _model_and_source(data, X)
    label = _label_for(source, color)
    run = Run(getattr(data, "_resources", Resources()) if model else Resources())
    numbers, found = _surveyed(run, model, source, components)
    ax = basics.axes_or_new(ax)
    title = color if isinstance(color, str) else str(getattr(color, "name", None) or "")
    colours = coloured(title, label, found) if label else color
    if kind == "density" or (kind == "auto" and not found.is_whole):
        draw_density(ax, found, as_backdrop=kind == "auto" and colours is not None)
    if kind == "scatter" or (kind == "auto" and (found.is_whole or colours is not None)):
        draw_scatter(ax, found, colours)
    name_axes(ax, model, numbers)
    return ax


def _model_and_source(data: Any, X: Any) -> tuple[Model | None, Source]:
    if basics.is_model(data) == (X is None):
        raise SettingsError(
            "Call scores(pca, X) with a fitted estimator, or scores(Z) with scores."
        )
    model = None if X is None else basics.model_of(data)
    return model, origins.opened(data if X is None else X, model)


def _label_for(source: Source, color: Any) -> Label | None:
    """None if all the points have one colour."""
    from matplotlib.colors import is_color_like

    if not isinstance(color, str):
        return None if color is None else labels.given_label(color, source.shape[0])
    if (label := labels.find_label(source, color)) or is_color_like(color):
        return label
    raise labels.no_such_label(source, color)


def _surveyed(
    run: Run, model: Model | None, source: Source, components: Sequence[int] | None
) -> tuple[list[int], Survey]:
    is_data = model is not None and not origins.holds_scores(source, model)
    held = range(1, model.count + 1) if model and is_data else origins.components_in(source)
    numbers = list(held[:2]) if components is None else np.ravel(components).tolist()
    if len(numbers) not in (1, 2):
        raise SettingsError(f"components is {components!r}. Give one or two, such as (1, 3).")
    if model and is_data:
        application = origins.projected(source, model, numbers)
    else:
        origins.check_scores(source, model)
        application = origins.stored(source, numbers)
    return numbers, survey(run, application, origins.deviations(model, numbers))


def coloured(title: str, label: Label, found: Survey) -> Colouring:
    return colouring_of(title, labels.values_at(label, found.point_rows), label.attrs)


def name_axes(ax: Any, model: Model | None, numbers: list[int]) -> None:
    names = [basics.component_name(model, number) for number in numbers[:2]]
    across, up = names if len(names) == 2 else ("Row", names[0])
    ax.set_xlabel(across, **VERBATIM)
    ax.set_ylabel(up, **VERBATIM)


def draw_density(ax: Any, found: Survey, as_backdrop: bool = False) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap, LogNorm

    counts = found.density.image()
    # Not from white, so that a cell with one row shows.
    shades = colormaps["Greys" if as_backdrop else "YlGnBu"](np.linspace(0.25, 1, 128))
    image = ax.imshow(
        np.ma.masked_equal(counts, 0),
        cmap=ListedColormap(shades),
        norm=LogNorm(1, max(2, counts.max())),
        extent=found.density.frame.ravel().tolist(),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
    )
    if not as_backdrop:
        _add_count_bar(ax, image)
        _note_beyond(ax, found.density.beyond)


def _add_count_bar(ax: Any, image: Any) -> None:
    from matplotlib.ticker import LogLocator

    ticks = LogLocator(subs=(1,) if image.norm.vmax > 200 else (1, 2, 5))
    bar = ax.figure.colorbar(image, ax=ax, ticks=ticks, format="{x:,.0f}", label="Rows in a cell")
    bar.minorticks_off()
    bar.outline.set_visible(False)


def draw_scatter(ax: Any, found: Survey, colours: Colouring | str | None) -> None:
    # Shuffled, or the last class of a sorted file would hide the others.
    order = np.random.default_rng(0).permutation(len(found.points))
    points, (low, high) = found.points[order, :2], found.frame[:2].T
    shown = points.clip(low, high)
    paints: Any = colours or basics.BLUE
    if isinstance(colours, Colouring):
        paints = np.array(colours.palette)[colours.codes[order]]
        (_add_ramp if colours.ticks else _add_legend)(ax, colours)
    size = np.clip(9000 / max(1, len(points)), 2, 28)
    marks = ax.scatter(*shown.T, size, paints, alpha=0.8, linewidths=0, rasterized=size < 4)
    if beyond := int((shown != points).any(1).sum()):
        ax.set(xlim=found.frame[0], ylim=found.frame[1])
        marks.set_clip_on(False)
        _note_beyond(ax, beyond)


def _note_beyond(ax: Any, rows: int) -> None:
    if rows:
        note = f"{basics.counted(rows, 'row')} beyond the frame, drawn on its edge"
        ax.set_title(note, loc="right", fontsize="small", color=basics.GREY)


def _add_legend(ax: Any, colours: Colouring) -> None:
    from matplotlib.lines import Line2D

    if not colours.names:
        return
    dots = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours.palette]
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2}
    size = "small" if len(dots) <= 15 else "x-small"
    # The names go in afterwards, since a legend drops those that begin with an underscore.
    legend = ax.legend(dots, ["-"] * len(dots), frameon=False, fontsize=size, **place)
    for text, name in zip(legend.get_texts(), colours.names, strict=True):
        text.set(text=drawable(name), **VERBATIM)
    legend.set_title(drawable(colours.title))
    legend.get_title().set(**VERBATIM)


def _add_ramp(ax: Any, colours: Colouring) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize

    bar = ax.figure.colorbar(ScalarMappable(Normalize(0, 1), ListedColormap(colours.ramp)), ax=ax)
    places, texts = zip(*colours.ticks, strict=True)
    bar.set_ticks(places, labels=texts)
    bar.set_label(drawable(colours.title, 40), **VERBATIM)
    bar.outline.set_visible(False)
