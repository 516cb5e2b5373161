"""From a label's values to colours, with the legend or the colour bar that explains them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.plot.density import frame_of
from streampca.sources import times

_MOST_CATEGORIES = 20
_LEVELS = 64
_OTHER, _MISSING = "#4b5563", "#c9ced4"
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?|NaT|")


@dataclass(frozen=True, eq=False)
class Colouring:
    title: str
    palette: Sequence[str]
    #: Each point's place in the palette.
    codes: Array
    #: For categories: the name of each colour.
    names: Sequence[str] = ()
    #: For numbers and times: places from 0 to 1 along the ramp, with their text.
    ticks: Sequence[tuple[float, str]] = ()

    @property
    def ramp(self) -> Sequence[str]:
        """The palette of numbers and times, without its colour for missing values."""
        return self.palette[:_LEVELS]


def colouring_of(title: str, values: Array, attrs: Mapping[str, Any]) -> Colouring:
    values = _with_dates(values)
    if values.dtype.kind in "mM":
        numbers, attrs = times.encode(values)
        return _graded(title, np.where(np.isnat(values), np.nan, numbers), attrs)
    if values.dtype.kind not in "iuf":
        return _categorical(title, [str(value) for value in values.tolist()])
    distinct = np.unique(values[np.isfinite(values)])
    is_codes = len(distinct) <= _MOST_CATEGORIES and not (distinct % 1).any()
    if is_codes and not times.is_cf_time(attrs):
        texts = [str(int(value)) if np.isfinite(value) else "" for value in values.tolist()]
        return _categorical(title, texts)
    return _graded(title, values.astype(np.float64), attrs)


def _with_dates(values: Array) -> Array:
    """AnnData keeps dates as text."""
    is_text = values.dtype == object and len(set(values)) > _MOST_CATEGORIES
    if is_text and all(_DATE.fullmatch(str(value)) for value in values):
        with suppress(ValueError):
            return values.astype(str).astype("M8[s]")
    return values


def _categorical(title: str, texts: list[str]) -> Colouring:
    counts = Counter(filter(None, texts))
    names = sorted((name for name, _ in counts.most_common(_MOST_CATEGORIES)), key=_natural)
    palette, places = _distinct_colours()[: len(names)], {n: at for at, n in enumerate(names)}
    other = len(names)
    if rest := len(counts) - len(names):
        names, palette = [*names, f"({rest:,} more)"], [*palette, _OTHER]
    if "" in texts:
        places[""] = len(names)
        names, palette = [*names, "(missing)"], [*palette, _MISSING]
    return Colouring(title, palette, np.array([places.get(t, other) for t in texts], int), names)


def _natural(name: str) -> list[Any]:
    """Cluster 2 comes before cluster 10."""
    pattern = r"((?:^-)?[0-9]{1,18})"
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(pattern, name))]


def _distinct_colours() -> list[str]:
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    # The strong colours come first. Greys are kept for what has no name.
    order = [at for at in (*range(0, 20, 2), *range(1, 20, 2)) if at not in (14, 15)]
    colours = [to_hex(colormaps["tab20"](at)) for at in order]
    return [*colours[:9], "#1b2a6b", *colours[9:], "#00593c"]


def _graded(title: str, values: Array, attrs: Mapping[str, Any]) -> Colouring:
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    is_present = np.isfinite(values)
    if not len(present := values[is_present]):
        return _categorical(title, [""] * len(values))
    low, high = frame_of(present, float(present.min()), float(present.max()))
    codes = np.full(len(values), _LEVELS)
    codes[is_present] = ((present - low) / (high - low) * _LEVELS).clip(0, _LEVELS - 1)
    ramp = list(map(to_hex, colormaps["viridis"](np.linspace(0, 0.95, _LEVELS))))
    if times.is_cf_time(attrs):
        marks = np.unique(np.linspace(max(low, present.min()), min(high, present.max()), 4))
        texts = _date_texts(times.decode(_whole_if_large(marks), attrs))
    else:
        marks, texts = _round_numbers(low, high)
        title += f" ({attrs['units']})" if attrs.get("units") else ""
    ticks = list(zip(((marks - low) / (high - low)).tolist(), texts, strict=True))
    return Colouring(title, [*ramp, _MISSING], codes, ticks=ticks)


def _whole_if_large(marks: Array) -> Array:
    """Whole numbers since 1970 decode without cftime."""
    return np.rint(marks).astype(np.int64) if np.ptp(marks) > 10 or len(marks) == 1 else marks


def _date_texts(dates: Array) -> list[str]:
    """To the day, the minute or the second: the first that tells them apart."""
    texts = [str(date).replace("T", " ") for date in dates]
    for length in (10, 16, 19):
        if len(set(cut := [text[:length] for text in texts])) == len(texts):
            return cut
    return texts


def _round_numbers(low: float, high: float) -> tuple[Array, list[str]]:
    from matplotlib.ticker import MaxNLocator

    marks = np.asarray(MaxNLocator(5).tick_values(low, high))
    marks = marks[(marks >= low) & (marks <= high)]
    marks = marks if len(marks) else np.array([low, high])
    return marks, [f"{0 if abs(mark) < 1e-9 * (high - low) else mark:.10g}" for mark in marks]
