"""The page's figures, drawn by `streampca.plot` and packed as PNG."""

from base64 import b64encode
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from typing import Any

from streampca import plot
from streampca.model.model import Model
from streampca.plot import points
from streampca.plot.basics import counted
from streampca.plot.geometry import geographic
from streampca.plot.loadings import form_of
from streampca.report.cloud import Cloud

_MOST_LOADINGS = 6
_DPI = 170
# A noisy picture that is larger gets a palette, which holds it to a byte a pixel.
_LARGE_BYTES = 200_000
_INK = "#3e4c59"
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa5b1",
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "text.color": "#1f2933",
}


@dataclass(frozen=True)
class Picture:
    caption: str
    address: str


def house_style() -> AbstractContextManager[Any]:
    """The page looks the same whatever a matplotlibrc says."""
    from matplotlib import style

    return style.context(["default", _STYLE])


def curves(model: Model) -> list[Picture]:
    captions = {
        plot.scree: "Scree: each component’s share of the variance.",
        plot.cumulative: "Cumulative variance, with the k for 90, 95 and 99%.",
        plot.reconstruction_error: "Reconstruction error of the training rows, relative to their "
        "spread about the mean, after any preprocessing and scaling.",
        plot.compression: "Compression ratio: the values in the used columns, over those in the "
        "scores, components and mean.",
    }
    return [_picture(text, partial(draw, model), (5.4, 3.1)) for draw, text in captions.items()]


def loadings(model: Model) -> dict[str, Any]:
    features = model.recipe.features
    form, is_map = form_of(features), geographic(features) is not None
    is_wide = is_map or form == "line"
    size = (5.4, 3.4) if is_map else (5.4, 2.6) if is_wide else (3.6, 3.0)
    drawn = [
        _picture(f"The loadings of PC{k}", partial(plot.components, model, k), size, trim=is_map)
        for k in range(1, min(model.count, _MOST_LOADINGS) + 1)
    ]
    return {"pictures": drawn, "is_wide": is_wide, "form": form, "has_gaps": not model.used.all()}


def scores(model: Model, cloud: Cloud) -> list[Picture]:
    found = cloud.survey

    def picture(caption: str, draw: Callable[[Any], None]) -> Picture:
        def named(ax: Any) -> None:
            draw(ax)
            points.name_axes(ax, model, cloud.numbers)

        return _picture(caption, named, (5.4, 4.1))

    if not found.scored:
        return []
    density = f"The density of all {counted(found.scored, 'row')}, on a log scale."
    return [
        picture(density, partial(points.draw_density, found=found)),
        picture(cloud.caption, partial(points.draw_scatter, found=found, colours=cloud.colouring)),
    ]


def _picture(
    caption: str, draw: Callable[[Any], Any], inches: tuple[float, float], trim: bool = False
) -> Picture:
    """`trim` cuts off the blank above and below a map, whose shape is its own."""
    from matplotlib.figure import Figure
    from matplotlib.transforms import Bbox

    figure, file = Figure(inches, _DPI, layout="constrained"), BytesIO()
    draw(figure.add_subplot())
    box = None
    if trim:
        figure.draw_without_rendering()
        bottom, top = figure.get_tightbbox().padded(0.05).intervaly
        box = Bbox([[0, bottom], [inches[0], top]])
    figure.savefig(file, format="png", bbox_inches=box, metadata={"Software": None})
    png = file.getvalue() if file.tell() <= _LARGE_BYTES else _with_palette(file)
    return Picture(caption, f"data:image/png;base64,{b64encode(png).decode()}")


def _with_palette(file: BytesIO) -> bytes:
    from PIL import Image  # Matplotlib depends on it.

    smaller = BytesIO()
    Image.open(file).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(smaller, "PNG")
    return smaller.getvalue()
