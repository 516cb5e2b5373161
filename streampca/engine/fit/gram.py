"""The Gram solver, for few rows: the m × m matrix in one pass, the components in a second."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice
from streampca.engine.execute.checkpoint import storable
from streampca.engine.execute.passes import Pass
from streampca.engine.execute.run import Run
from streampca.engine.fit.gram_columns import ColumnReader, ColumnWork
from streampca.engine.fit.planned import PlannedFit
from streampca.errors import BudgetError, size_text
from streampca.model.model import Model, assemble, check_enough_rows, problem_of
from streampca.model.sums import Sums
from streampca.moments.blas import blas_threads
from streampca.moments.gram import GramSums, Standardiser, gram_sums, images, merge_sums, of_columns
from streampca.moments.missing import left_out
from streampca.moments.moments import Moments
from streampca.solvers.eigen import Eigen, leading, solve_threads
from streampca.solvers.gram import components_from, ritz_shortfall
from streampca.solvers.krylov import block_for

# The estimate of the float32 pass's error is only that, so it must be well inside the promise.
_GOAL = 0.1

storable(GramSums)


def solve_by_gram(run: Run, fit: PlannedFit) -> tuple[Sums, Model]:
    solver, found = _GramSolver(run, fit), None
    with fit.feed.explaining():
        if fit.plan.method.rounded and not run.checkpoint.get("float64"):
            found = solver.attempt(rounded=True)
        run.notes["gram_precision"] = "float32" if found else "float64"
        if found is None:
            run.checkpoint.put({"float64": True}, replacing=("gram True True", "gram True False"))
            found = solver.attempt(rounded=False)
    assert found is not None
    return fit.sums_of(found[0], ()), assemble(fit.recipe, *found, "gram")


class _GramSolver:
    def __init__(self, run: Run, fit: PlannedFit) -> None:
        self.run, self.feed, self.recipe, self.plan = run, fit.feed, fit.recipe, fit.plan
        self.reader, self.rows = ColumnReader(fit.feed, fit.plan), fit.feed.source.shape[0]
        self.threads = solve_threads(max(self.rows, fit.feed.width), run.resources.threads)
        self.weights = np.ones(self.rows)
        if fit.feed.weights:
            each: Any = [piece.row_weights() for piece in fit.feed.pieces(range(self.rows))]
            self.weights = np.concatenate(each)

    def attempt(self, rounded: bool) -> tuple[Moments, Eigen] | None:
        """With `rounded`, the first pass is in float32, and None says that it was not enough."""
        sums, weights = self._complete_sums(rounded)
        _, wanted = problem_of(self.recipe, sums.moments)
        if not np.isfinite(sums.matrix.diagonal()).all():
            return None
        # Scaled columns were brought to unit length, since m was not yet known.
        unit = sums.moments.weight - 1 if self.recipe.settings.scale else 1
        wanted = replace(wanted, total=wanted.total / unit)
        resident = self.run.resources.resident + self.feed.source.library_bytes
        room = self.plan.budget - resident - sums.matrix.nbytes
        spare = block_for(wanted.fixed) - wanted.fixed if rounded and wanted.fixed else 0
        workers = self.run.resources.threads
        rough = leading(sums.matrix, np.ones(self.rows), wanted, room, spare, workers)
        count = wanted.count(rough.values) or wanted.limit
        self._check_room(len(rough.vectors), room)
        vectors = np.pad(rough.vectors, ((0, max(0, count - len(rough.vectors))), (0, 0)))
        found, products = self._images(sums.moments, weights, vectors, with_products=rounded)
        with blas_threads(self.threads):
            eigen, rotation = components_from(found, count)
            if rounded:
                error = ritz_shortfall(eigen.values, rotation @ vectors, rotation @ products, count)
                if not error <= _GOAL:
                    return None
        further = np.empty(0) if rounded else rough.values[count:]
        return sums.moments, Eigen(np.append(eigen.values[:count], further) * unit, eigen.vectors)

    def _check_room(self, count: int, room: float) -> None:
        if (need := 8 * count * self.feed.width) > room:
            raise BudgetError(
                f"{count:,} components of {self.feed.width:,} columns need {size_text(need)}, "
                f"and the memory budget leaves {size_text(max(0, room))}. Ask for fewer, or "
                "raise memory."
            )

    def _complete_sums(self, rounded: bool) -> tuple[GramSums, Array]:
        """The sums, and each row's weight in them. Which rows count is known only at the end."""
        given, missing = self.weights, self.recipe.settings.missing
        check_enough_rows(int((given > 0).sum()), given.sum())
        sums = self._sums(f"gram {rounded} False", given, rounded)
        width, first_gap = int(sums.moments.seen.sum()), sums.first_gap
        out = left_out(missing, sums.gaps * (given > 0), width, lambda at: (at, int(first_gap[at])))
        weights = np.where(out.rows, 0, given)
        rows, weight = int((weights > 0).sum()), float(weights.sum())
        empty, incomplete = int(out.empty.sum()), int(out.incomplete.sum())
        check_enough_rows(rows, weight, empty + incomplete)
        if incomplete:
            sums = self._sums(f"gram {rounded} True", weights, rounded)
        moments = replace(sums.moments, rows=rows, weight=weight, empty_rows=empty)
        return replace(sums, moments=replace(moments, incomplete_rows=incomplete)), weights

    def _standardiser(self, columns: range, weights: Array) -> Standardiser:
        factors = self.recipe.column_weights
        factors = None if factors is None else factors[self.recipe.columns()[as_slice(columns)]]
        return Standardiser(columns.start, weights, self.recipe.settings.scale, factors)

    def _pass(self, title: str) -> AbstractContextManager[Pass]:
        is_held_whole = self.plan.passes == 1
        reads = int(not self.run.passes) if is_held_whole else self.plan.passes // 2
        return Pass.over(self.run, title, self.feed, self.plan.slots, reads)

    def _sums(self, name: str, weights: Array, rounded: bool) -> GramSums:
        method = replace(self.plan.method, rounded=rounded)

        def work_on(columns: range) -> ColumnWork:
            return partial(
                gram_sums, self._standardiser(columns, weights), method, self.plan.threads
            )

        with self._pass("Gram matrix") as one_pass:
            return one_pass.fold(name, self.reader.waves(one_pass, work_on), merge_sums)

    def _images(
        self, moments: Moments, weights: Array, vectors: Array, with_products: bool
    ) -> tuple[Array, Array]:
        """`vectors` times the standardised rows X, and if asked times X·Xᵀ."""

        def work_on(columns: range) -> ColumnWork:
            own = of_columns(moments, as_slice(columns))
            return partial(
                images, self._standardiser(columns, weights), own, vectors, with_products
            )

        found, products = np.empty((len(vectors), len(moments.origin))), np.zeros_like(vectors)
        with self._pass("Components") as one_pass:
            tasks, filled = chain.from_iterable(self.reader.waves(one_pass, work_on)), 0
            for _, (image, product) in one_pass.map(tasks):
                found[:, filled : filled + image.shape[1]] = image
                products += product
                filled += image.shape[1]
        return found, products
