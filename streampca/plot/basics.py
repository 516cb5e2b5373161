"""What every plot starts from: a model, axes and a few colours."""

from typing import Any

from streampca.errors import SettingsError, require
from streampca.model.model import Model

BLUE, ORANGE, GREY, PALE = "#2b6cb0", "#d9622b", "#7b8794", "#d5d9de"


def is_model(given: Any) -> bool:
    return isinstance(given, Model) or hasattr(type(given), "__streampca_model__")


def model_of(pca: Any, for_curves: bool = False) -> Model:
    if not is_model(pca):
        raise SettingsError(
            f"pca is a {type(pca).__name__}. Give a fitted StreamingPCA; streampca.load reads one "
            "from a model file."
        )
    return pca if isinstance(pca, Model) else pca.__streampca_model__(for_curves)


def new_axes(rows: int = 1, columns: int = 1, **options: Any) -> Any:
    pyplot = require("matplotlib.pyplot", "Plotting")
    return pyplot.subplots(rows, columns, layout="constrained", **options)[1]


def axes_or_new(ax: Any) -> Any:
    return new_axes() if ax is None else ax


def check_numbers(numbers: list[Any], count: int) -> None:
    for number in numbers:
        if number not in range(1, count + 1):
            raise SettingsError(
                f"There is no component {number!r}. They count from 1, as PC1 does, to {count:,}."
            )


def component_name(model: Model | None, number: int) -> str:
    if model is None or number > len(model.spectrum):
        return f"PC{number}"
    return f"PC{number} ({percent(model.spectrum[number - 1] / model.facts.total_variance)})"


def percent(share: float) -> str:
    """With the digits that it takes not to pass for 0% or 100%."""
    if 0 < share < 0.001:
        return f"{100 * share:.1g}%" if share >= 1e-6 else "<0.0001%"
    if 0.999 < share < 1 - 1e-12:
        return f"{share:.3%}" if share < 0.99999 else ">99.999%"
    return f"{min(share, 1):.1%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
