"""Annotations of the columns that are true or false, however their writer spelled that."""

from collections.abc import Mapping

import numpy as np

from streampca.arrays import Array, is_real
from streampca.sources.labels import plain_values

# True, false and a null.
MOST_CATEGORIES = 3


def flags_among(columns: Mapping[str, Array]) -> dict[str, Array]:
    """R and loom write 0 and 1, and a merge in pandas leaves "True" and "False". Null is false."""
    flags = {}
    for name, values in columns.items():
        if is_real(values.dtype):
            true, false = values == 1, (values == 0) | (values != values)
        else:
            texts = plain_values(values)
            true, false = np.isin(texts, ("True", "TRUE")), np.isin(texts, ("False", "FALSE", ""))
        if (true | false).all():
            flags[name] = true
    return flags
