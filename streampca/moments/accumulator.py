"""The running sums of complete rows: the inner loop of a fit."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.arrays import MIB, Array, Block, is_sparse
from streampca.moments.blas import add_squares
from streampca.moments.moments import Moments, pooled_mean
from streampca.moments.product import Product, depth_for
from streampca.moments.stretch import MOST_ROWS, Closed, Spread, Stretch, typical_row

#: Above this share of non-zero values, the dense product is the faster.
DENSE_FILL = 0.22
# A stretch may weigh this many times the last one, whose mean is its shift. So the squares that it
# sums are never more than a few times the scatter that they end up in.
_GROWTH = 2
# Past this many rows, a dithered stretch would come round to the same noise too often.
_MOST_DITHERED_ROWS = 4 * MOST_ROWS
# Sums of squared bytes stay below 2²⁴, and so are exact in float32, over this many rows.
_EXACT_DEPTH = 256
# A stretch's variance is expected to be within this factor of the last one's. So one outlier does
# not set the dither, nor does a quiet stretch make the next rare value a surprise.
_VARIANCE_MEMORY = 8
# Closed stretches are settled together: this many, or as many as hold this many values.
_MOST_UNSETTLED, _UNSETTLED_VALUES = 256, MIB


@dataclass(frozen=True)
class Method:
    """How rows are summed."""

    missing: str
    #: Keep only the diagonal of the scatter.
    diagonal: bool = False
    #: Allow the float32 products that are exact, and those that round.
    exact_bytes: bool = False
    rounded: bool = False
    #: Multiply by the compiled kernel, and not by BLAS.
    compiled: bool = False


class Accumulator:
    """Adds blocks to some moments, in their own memory.

    Each stretch of rows is multiplied about a shift near its own mean. The corrections for those
    shifts are terms of rank one, which are applied many at a time.
    """

    def __init__(self, start: Moments, method: Method, seed: int, threads: int) -> None:
        self._settled, self._method, self._threads = start, method, threads
        self.width = len(start.origin)
        self._rows, self._errors = start.rows, np.array([start.rounding, start.bias])
        self._random = np.random.default_rng(seed) if method.rounded else None
        self._products: dict[tuple[type, bool], Product] = {}
        self._stretch: Stretch | None = None
        self._unsettled: list[Closed] = []
        #: Where the last stretch's rows lay, and their weight.
        self._spread: Spread | None = None
        self._last_weight = 0.0

    @property
    def seen(self) -> Array:
        return self._settled.seen

    def add(self, block: Block, weights: Array | None, first_row: int) -> int:
        """Add rows until some hold NaN or infinity. Returns how many it has added."""
        if not self._rows:
            self._settled = replace(self._settled, first_row=first_row)
        if not is_sparse(block):
            done = self._add_dense(block, weights)
        elif self._settled.is_diagonal or block.nnz < DENSE_FILL * block.shape[0] * block.shape[1]:
            done = self._add_sparse(block, weights)
        else:
            done = self._add_dense(block.toarray(), weights)
        self._rows += done
        return done

    def result(self) -> Moments:
        self._close()
        self._settle()
        rounding, bias = self._errors
        return replace(self._settled, rows=self._rows, rounding=rounding, bias=bias)

    def _add_sparse(self, block: Block, weights: Array | None) -> int:
        from streampca.moments.sparse import add_sparse_product

        with np.errstate(invalid="ignore", over="ignore"):
            found = add_sparse_product(self._settled.scatter, block, weights, self._threads)
        if found is None:
            return 0
        self._keep(Closed(*found, float(block.shape[0] if weights is None else weights.sum())))
        return block.shape[0]

    def _add_dense(self, block: Array, weights: Array | None) -> int:
        done, real = 0, self._real_for(block, weights)
        while done < len(block):
            rows = block[done : done + MOST_ROWS]
            own = None if weights is None else weights[done : done + MOST_ROWS]
            stretch = self._stretch_for(rows, own, real)
            taken = stretch.add(rows, own, self._settled.scatter)
            done += taken
            if taken < len(rows):
                self._close()
                if stretch.product.real == np.float64:
                    break
                real = np.float64  # It may be an outlier, which float64 takes.
        return done

    def _real_for(self, block: Array, weights: Array | None) -> type:
        if weights is not None or self._settled.is_diagonal:
            return np.float64
        if block.dtype.itemsize == 1:
            return np.float32 if self._method.exact_bytes else np.float64
        return np.float32 if self._random and np.can_cast(block.dtype, np.float32) else np.float64

    def _stretch_for(self, block: Array, weights: Array | None, real: type) -> Stretch:
        weight, stretch = len(block) if weights is None else float(weights.sum()), self._stretch
        is_exact = real is np.float32 and block.dtype.itemsize == 1
        is_alike = stretch and stretch.product is self._products.get((real, is_exact))
        if stretch and is_alike and stretch.weight + weight <= stretch.most_weight:
            return stretch
        self._close()
        with np.errstate(invalid="ignore", over="ignore"):
            self._stretch = self._new_stretch(block, weights, weight, real, is_exact)
        return self._stretch

    def _new_stretch(
        self, block: Array, weights: Array | None, weight: float, real: type, is_exact: bool
    ) -> Stretch:
        most_weight = _GROWTH * self._last_weight
        spread = self._spread if weight <= most_weight else None
        if self._random and real is np.float32 and not is_exact:
            spread = spread or Spread.sampled(block)
            if spread.suits_float32:
                most_weight = min(max(weight, most_weight), _MOST_DITHERED_ROWS)
                return Stretch.dithered(
                    self._product(real, False), spread, most_weight, self._random
                )
            real = np.float64
        shift = spread.mean if spread else typical_row(block, weights)
        shift = np.rint(shift).clip(*_byte_range(block.dtype)) if is_exact else shift
        return Stretch(self._product(real, is_exact), shift, max(weight, most_weight))

    def _product(self, real: type, is_exact: bool) -> Product:
        if (key := (real, is_exact)) not in self._products:
            width, compiled = self.width, self._method.compiled
            depth = depth_for(width, compiled)
            # A float64 run takes twice as long, and so is worth its trip at half the depth.
            depth = depth if real is np.float32 and not is_exact else min(depth, _EXACT_DEPTH)
            self._products[key] = Product(width, real, depth, compiled, self._threads)
        return self._products[key]

    def _close(self) -> None:
        stretch, self._stretch = self._stretch, None
        if not (stretch and stretch.weight):
            return
        with np.errstate(invalid="ignore", over="ignore"):
            closed, spread = stretch.closed()
            if self._spread and self._random:
                earlier = self._spread.variance
                kept = spread.variance.clip(earlier / _VARIANCE_MEMORY, earlier * _VARIANCE_MEMORY)
                spread = Spread(spread.mean, np.where(earlier > 0, kept, spread.variance))
        if errors := stretch.errors():
            self._errors += errors
        self._spread, self._last_weight = spread, closed.weight
        self._keep(closed)

    def _keep(self, closed: Closed) -> None:
        self._unsettled.append(closed)
        if len(self._unsettled) >= min(_MOST_UNSETTLED, _UNSETTLED_VALUES // len(closed.sums)):
            self._settle()

    def _settle(self) -> None:
        """Move the products from their own shifts to the common mean, and take the dither out."""
        if not self._unsettled:
            return
        settled, closed, self._unsettled = self._settled, self._unsettled, []
        weights = np.array([[one.weight] for one in closed] + [[settled.weight]])
        undoing = [one.undoing for one in closed if one.undoing]
        with np.errstate(invalid="ignore", over="ignore"):
            drifts = np.array([one.sums for one in closed]) / weights[:-1]
            shifts = np.array([*(one.shift for one in closed), settled.origin])
            origin, offset, distances = pooled_mean(
                shifts, np.vstack([drifts, settled.offset]), weights
            )
            added = np.vstack([distances * np.sqrt(weights), *(rows[0] for rows in undoing)])
            taken = np.vstack([drifts * np.sqrt(weights[:-1]), *(rows[1] for rows in undoing)])
            add_squares(settled.scatter, taken, factor=-1, threads=self._threads)
            add_squares(settled.scatter, added, threads=self._threads)
        self._settled = replace(settled, origin=origin, offset=offset, weight=float(weights.sum()))


def _byte_range(dtype: np.dtype) -> tuple[int, int]:
    return (-128, 127) if dtype.kind == "i" else (0, 255)
