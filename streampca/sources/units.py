"""Physical units, as UDUNITS understands them. It is loaded only where two spellings differ."""

from typing import Any

import numpy as np

from streampca.arrays import Array
from streampca.errors import require


def agree(first: str, second: str) -> bool:
    """Whether two spellings are of one unit."""
    if first.strip() == second.strip():
        return True
    own, other = _readings(first), _readings(second)
    if not own and not other:
        return first.lower().split() == second.lower().split()
    return any(unit in other for unit in own)


def converted(values: Array, own: str, wanted: str) -> Array:
    """Floats in another unit. They are infinite, and so match nothing, if it is of another kind."""
    if agree(own, wanted):
        return values
    for source in _readings(own):
        for target in filter(source.is_convertible, _readings(wanted)):
            return np.asarray(source.convert(values, target))
    return np.full_like(values, np.inf)


def _readings(text: str) -> list[Any]:
    """To UDUNITS a space is a product, but people also write "deg C" for "deg_C"."""
    cf_units, found = require("cf_units", "Comparing two spellings of a unit"), []
    text = "mbar" if text.strip().lower() == "mb" else text  # To UDUNITS it is a millibarn.
    for spelling in dict.fromkeys([text.strip(), "_".join(text.split())]):
        try:
            with cf_units.suppress_errors():
                found.append(cf_units.Unit(spelling))
        except ValueError:
            continue
    return found
