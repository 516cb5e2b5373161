"""The product of shifted rows with themselves: by the compiled kernel, or else by BLAS."""

from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import Array, aligned_zeros, as_slice, split_range
from streampca.moments.blas import add_lower, add_squares, syrk
from streampca.moments.kernel import shape as rows_of
from streampca.moments.kernel.shape import Shape, vector_bytes
from streampca.moments.rows import Workspace, column_sums, subtract
from streampca.moments.threads import dealt, side_by_side

# A short run rounds least. A long one pays for its trip through sums that are out of cache. These
# are the widths up to which each depth is the better.
_DEPTHS = {1024: 128, 2048: 256}
_WIDE_DEPTH = 512
#: The rows of a float32 product by BLAS, whose own order of additions is not known.
_BLAS_DEPTH = 1024
#: A thread packs every column, so it needs this many of its own to multiply.
COLUMNS_PER_THREAD = 96


def depth_for(width: int, is_compiled: bool) -> int:
    """The most products that are added in their own type before they join the float64 sums."""
    if not is_compiled:
        return _BLAS_DEPTH
    return next((depth for widest, depth in _DEPTHS.items() if width <= widest), _WIDE_DEPTH)


def packing_bytes(width: int) -> int:
    """A packed run in float32, and one in float64 for the rows that float32 declines."""
    return 8 * width * depth_for(width, is_compiled=True)


class Product:
    """Adds rows to a scatter matrix, and to `totals`, as `kernel/code.py` sets out."""

    def __init__(self, width: int, real: Any, depth: int, is_compiled: bool, threads: int) -> None:
        self.real, self.depth, self._width = np.dtype(real), depth, width
        self._is_compiled = is_compiled
        self._threads = max(1, min(threads, width // COLUMNS_PER_THREAD))
        self._calls: dict[tuple[np.dtype, bool, bool], list[Any]] = {}
        self._work, self._square = Workspace(real), Workspace(real)
        padded = self._shape(self.real, True, False).padded if is_compiled else width
        self._settings, self._totals = aligned_zeros((4, padded), real), aligned_zeros((4, padded))
        #: Their rows are named in `kernel/shape.py`.
        self.settings, self.totals = self._settings[:, :width], self._totals[:, :width]

    def add_rows(
        self, block: Array, scatter: Array, noise: Array | None = None, factors: Array | None = None
    ) -> int:
        """Returns how many of the rows it has added: it stops at a run that is not within limits.

        Float32 products need `noise`. `factors` are the square roots of the rows' weights.
        """
        per_row = [
            None if one is None else np.asarray(one, self.real, "C") for one in (noise, factors)
        ]
        if self._is_compiled and scatter.ndim == 2 and _is_packable(block.dtype, self.real):
            return self._by_kernel(block, scatter, *per_row)
        with np.errstate(invalid="ignore", over="ignore"):
            return self._by_blas(block, scatter, *per_row)

    def add_columns(self, values: Array, scatter: Array) -> bool:
        """Add `values·valuesᵀ`, with no shift and no dither. False if they are not finite."""
        if self._is_compiled:
            self.settings[rows_of.LIMIT], count = np.inf, values.shape[1]
            return self._by_kernel(values.T, scatter, np.zeros(count, self.real), None) == count
        if self.real == np.float64:
            syrk(values, scatter, outer=True, threads=self._threads)
        else:
            square = self._square(scatter.shape)
            syrk(values, square, keep=0, outer=True, threads=self._threads)
            add_lower(scatter, square)
        return bool(np.isfinite(scatter.diagonal()).all())

    def _shape(self, stored: np.dtype, is_contiguous: bool, is_weighted: bool) -> Shape:
        rows = self._width, stored, is_contiguous
        return Shape(*rows, self.real, is_weighted, self.depth, vector_bytes())

    def _by_kernel(self, block: Array, scatter: Array, noise: Any, factors: Any) -> int:
        # The kernel trusts every size that it is given.
        count, width = block.shape
        needed = [noise] * (self.real.itemsize == 4) + [factors] * (factors is not None)
        is_square = scatter.shape == (width, width) and scatter.dtype == np.float64
        if not (width == self._width and is_square and scatter.flags.carray):
            raise TypeError("the scatter must be a float64 square as wide as the rows")
        if any(one is None or one.shape != (count,) for one in needed):
            raise TypeError("the noise and the factors must have one value for each row")
        rows = block.ctypes.data, *block.strides, count
        per_row = (0 if one is None else one.ctypes.data for one in (noise, factors))
        given = (scatter.ctypes.data, *rows, *per_row)
        calls = self._calls_for(
            block.dtype, block.strides[1] == block.itemsize, factors is not None
        )
        if len(calls) == 1:
            return calls[0](*given)
        return side_by_side([partial(call, *given) for call in calls])[0]

    def _calls_for(self, stored: np.dtype, is_contiguous: bool, is_weighted: bool) -> list[Any]:
        """One for each thread. Each has its own columns of the scatter, so no bit changes."""
        if (key := (stored, is_contiguous, is_weighted)) not in self._calls:
            from streampca.moments.kernel.compiler import BoundKernel

            shape = self._shape(*key)
            self._calls[key] = [
                BoundKernel(shape, self._settings, None if hand else self._totals, panels)
                for hand, panels in enumerate(dealt(shape.panels, self._threads))
            ]
        return self._calls[key]

    def _by_blas(self, block: Array, scatter: Array, noise: Any, factors: Any) -> int:
        far, near, dither, limit = self.settings
        is_narrow = self.real.itemsize == 4
        for run in map(
            as_slice, split_range(range(len(block)), self.depth if is_narrow else 2**62)
        ):
            values = subtract(block[run], far, self._work(block[run].shape))
            if is_narrow:
                values -= near + np.multiply.outer(noise[run], dither)
            if factors is not None:
                values *= factors[run, np.newaxis]
            sums = column_sums(values) if factors is None else factors[run] @ values
            if not np.isfinite(sums).all():
                return run.start
            if is_narrow:
                turned = (noise[run] if factors is None else noise[run] * factors[run]) @ values
                squares = np.einsum("ij,ij->j", values, values).astype(np.float64)
                if not ((squares <= limit) & ((squares > 0) | (turned == 0))).all():
                    return run.start
                square = self._square(scatter.shape)
                syrk(values, square, keep=0, threads=self._threads)
                add_lower(scatter, square)
                self.totals[rows_of.NOISE_SUMS] += turned
            else:
                diagonal = scatter.diagonal() if scatter.ndim == 2 else scatter
                before = diagonal.copy()
                add_squares(scatter, values, threads=self._threads)
                squares = diagonal - before
            self.totals[rows_of.SUMS] += sums
            self.totals[rows_of.SQUARES :] += squares, squares * squares
        return len(block)


def _is_packable(stored: np.dtype, real: np.dtype) -> bool:
    is_known = stored.isnative and stored.kind in "biuf" and stored.itemsize <= 8
    return is_known and (real.itemsize == 8 or np.can_cast(stored, real))
