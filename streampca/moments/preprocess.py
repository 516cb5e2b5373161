"""Row-wise preprocessing and the choice of columns, on dense and sparse blocks alike."""

from collections.abc import Sequence

import numpy as np

from streampca.arrays import Array, Block, is_sparse
from streampca.moments.missing import BadValue

_FUNCTIONS = {"log1p": np.log1p, "sqrt": np.sqrt}
INVERSES = {"log1p": np.expm1, "sqrt": np.square}


def sees_whole_rows(steps: Sequence[str]) -> bool:
    return any(step not in _FUNCTIONS for step in steps)


def prepare(block: Block, steps: Sequence[str], pick: Array | None, first_row: int) -> Block:
    """Apply the steps and keep the picked columns. The block itself stays as it is."""
    owned = False
    for position, step in enumerate(steps):
        factors = None if step in _FUNCTIONS else _row_factors(block, step, first_row)
        # Once no later step needs whole rows, the other columns need no more work.
        if pick is not None and not sees_whole_rows(steps[position + 1 :]):
            block, pick, owned = take_columns(block, pick), None, True
        block, owned = block.astype(np.float64, copy=not owned), True
        if factors is None:
            _apply(block, step, first_row)
        elif is_sparse(block):
            block.data *= factors.repeat(np.diff(block.indptr))
        else:
            block *= factors[:, np.newaxis]
    return block if pick is None else take_columns(block, pick)


def take_columns(block: Block, pick: Array) -> Block:
    if not is_sparse(block):
        return block.take(pick, axis=1)
    taken = block[:, pick]
    taken.sort_indices()
    return taken


def _row_factors(block: Block, step: str, first_row: int) -> Array:
    values = block.data if is_sparse(block) else block
    terms = np.square(values, dtype=np.float64) if step == "l2" else values
    sizes = _row_sums(block, terms)
    if np.isnan(sizes).any() and not np.isinf(terms).any():
        sizes = _row_sums(block, np.nan_to_num(terms))
    if not np.isfinite(sizes).all():
        infinite = _row_sums(block, np.isinf(terms)) > 0
        raise BadValue("infinity", first_row + int(np.argmax(infinite | np.isinf(sizes))), None)
    target, sizes = (1, np.sqrt(sizes)) if step == "l2" else (float(step.split("=")[1]), sizes)
    return np.divide(target, sizes, out=np.ones_like(sizes), where=sizes != 0)


def _row_sums(block: Block, terms: Array) -> Array:
    with np.errstate(invalid="ignore"):
        if not is_sparse(block):
            return terms.sum(1, dtype=np.float64)
        sums, filled = np.zeros(block.shape[0]), np.diff(block.indptr) > 0
        sums[filled] = np.add.reduceat(terms, block.indptr[:-1][filled], dtype=np.float64)
    return sums


def _apply(block: Block, step: str, first_row: int) -> None:
    values = block.data if is_sparse(block) else block
    # Left alone, these would become NaN and pass for missing values.
    if (outside := values <= -1 if step == "log1p" else values < 0).any():
        at = np.unravel_index(outside.argmax(), outside.shape)[0]
        row = np.searchsorted(block.indptr, at, "right") - 1 if is_sparse(block) else at
        raise BadValue(step, first_row + int(row), None)
    _FUNCTIONS[step](values, out=values)
