"""What a kernel is compiled for, and the sizes that follow from it."""

import platform
from dataclasses import dataclass
from functools import cache

import numpy as np

from streampca.arrays import ceil_div

#: A tile of sums is this many vectors wide. With its rows and one row of operands, it fills the
#: processor's registers: 32 with AVX-512, and 16 with AVX2.
TILE_VECTORS = 3
_TILE_ROWS = {64: 8, 32: 4}

#: The rows of the table of settings, and of the table of totals. Each has a value for each column.
FAR, NEAR, DITHER, LIMIT = range(4)
SUMS, NOISE_SUMS, SQUARES, SQUARED_SQUARES = range(4)


@cache
def vector_bytes() -> int:
    """The size of this processor's vectors; 0 if the kernel is not written for it."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return 0
    from llvmlite.binding import get_host_cpu_features

    features = get_host_cpu_features()
    if all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return 64 if features.get("avx512f") else 32
    return 0


@dataclass(frozen=True)
class Shape:
    width: int
    stored: np.dtype
    #: Whether a row's values lie side by side. If not, they are gathered one by one.
    is_contiguous: bool
    #: The type of the products. Only float32 ones are dithered.
    real: np.dtype
    is_weighted: bool
    #: The rows in a run, whose products are added in registers before they join the float64 sums.
    depth: int
    vector_bytes: int

    @property
    def lanes(self) -> int:
        return self.vector_bytes // self.real.itemsize

    @property
    def tile_rows(self) -> int:
        return _TILE_ROWS[self.vector_bytes]

    @property
    def panel(self) -> int:
        """The columns that are packed together, which are those of one tile."""
        return self.lanes * TILE_VECTORS

    @property
    def panels(self) -> int:
        return ceil_div(self.width, self.panel)

    @property
    def padded(self) -> int:
        return self.panels * self.panel

    @property
    def scratch_values(self) -> int:
        """A packed run, and after it that run's own totals."""
        return self.padded * (self.depth + SQUARED_SQUARES)
