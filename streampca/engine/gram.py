"""The Gram solver, for few rows: the m × m matrix in one pass, the components in a second."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.arrays import Array, as_slice
from streampca.containers.base import Tally
from streampca.engine.bands import ColumnReader, Loader
from streampca.engine.feed import Feed
from streampca.engine.journal import storable
from streampca.engine.plan import Plan, resident_bytes
from streampca.engine.run import Run
from streampca.engine.runner import Job, Runner, running
from streampca.engine.summing import Part
from streampca.errors import BudgetError, size_text
from streampca.model import check_enough_rows, problem_of
from streampca.moments.blas import blas_threads
from streampca.moments.gram import GramSums, Standardiser, gram_sums, images, merge_sums, of_columns
from streampca.moments.summary import BadValue, Moments
from streampca.recipe import Recipe
from streampca.solvers.eigen import Eigen, leading, solve_threads
from streampca.solvers.gram import components_from, ritz_shortfall
from streampca.solvers.krylov import block_for

storable(GramSums)


def solve_by_gram(run: Run, feed: Feed, recipe: Recipe, plan: Plan) -> tuple[Part, Eigen]:
    solver = _Solver(run, feed, recipe, plan)
    with feed.explaining():
        found = (
            solver.attempt(rounded=True)
            if plan.method.rounded and not run.journal.get("float64")
            else None
        )
        if found is None:
            run.journal.put({"float64": True}, replacing=("gram True True", "gram True False"))
            found = solver.attempt(rounded=False)
    assert found is not None
    if plan.passes == 1:  # The rows were held in memory.
        run.passes = min(1, run.passes)
    return Part(found[0]), found[1]


class _Solver:
    def __init__(self, run: Run, feed: Feed, recipe: Recipe, plan: Plan) -> None:
        self.run, self.feed, self.recipe, self.plan = run, feed, recipe, plan
        self.reader, self.rows = ColumnReader(feed, plan), feed.source.shape[0]
        self.threads = solve_threads(max(self.rows, feed.width), run.resources.threads)
        weights = [piece.row_weights() for piece in feed.pieces(range(self.rows))]
        self.weights = np.concatenate(weights) if feed.weights else np.ones(self.rows)  # type: ignore[arg-type]

    def attempt(self, rounded: bool) -> tuple[Moments, Eigen] | None:
        """With `rounded`, the first pass is in float32, and None says that it was not enough."""
        sums, weights = self._complete_sums(rounded)
        moments = sums.moments
        _, wanted = problem_of(self.recipe, moments)
        if not np.isfinite(sums.matrix.diagonal()).all():
            return None
        # Scaled columns were brought to unit length, since m was not yet known.
        unit = moments.weight - 1 if self.recipe.settings.scale else 1
        room = (
            self.plan.budget
            - resident_bytes(self.feed.source, self.run.resources)
            - sums.matrix.nbytes
        )
        spare = block_for(wanted.fixed) - wanted.fixed if rounded and wanted.fixed else 0
        with blas_threads(self.threads):
            limited = replace(wanted, total=wanted.total / unit)
            rough = leading(sums.matrix, np.ones(self.rows), limited, room, spare)
        count = limited.count(rough.values) or wanted.limit
        self._check_room(len(rough.vectors), room)
        vectors = np.pad(rough.vectors, ((0, max(0, count - len(rough.vectors))), (0, 0)))
        found, products = self._images(moments, weights, vectors, with_products=rounded)
        with blas_threads(self.threads):
            eigen, rotation = components_from(found, count)
            if (
                rounded
                and not ritz_shortfall(eigen.values, rotation @ vectors, rotation @ products, count)
                <= 0.1
            ):
                return None
        further = rough.values[count:] if not rounded else np.empty(0)
        return moments, Eigen(np.append(eigen.values[:count], further) * unit, eigen.vectors)

    def _check_room(self, count: int, room: float) -> None:
        if (need := 8 * count * self.feed.width) > room:
            raise BudgetError(
                f"{count:,} components of {self.feed.width:,} columns need {size_text(need)}, "
                f"and the memory budget leaves {size_text(max(0, room))}. Ask for fewer, or "
                "raise memory."
            )

    def _complete_sums(self, rounded: bool) -> tuple[GramSums, Array]:
        """The sums, and each row's weight in them. Which rows count is known only at the end."""
        missing, given = self.recipe.settings.missing, self.weights
        check_enough_rows(int((given > 0).sum()), given.sum())
        sums = self._sums(f"gram {rounded} False", given, rounded)
        empty = (given > 0) & (sums.gaps == sums.moments.seen.sum())
        incomplete = (given > 0) & (sums.gaps > 0) & ~empty & (missing != "mean")
        if missing == "error" and incomplete.any():
            row = int(incomplete.argmax())
            raise BadValue("gap", row, int(sums.first_gap[row]))
        weights = np.where(empty | incomplete, 0, given)
        counts: dict[str, Any] = {
            "empty_rows": int(empty.sum()),
            "incomplete_rows": int(incomplete.sum()),
        }
        check_enough_rows(int((weights > 0).sum()), weights.sum(), sum(counts.values()))
        if incomplete.any():
            sums = self._sums(f"gram {rounded} True", weights, rounded)
        counts |= {"rows": int((weights > 0).sum()), "weight": float(weights.sum())}
        return replace(sums, moments=replace(sums.moments, **counts)), weights

    def _standardiser(self, task: range, weights: Array) -> Standardiser:
        factors = self.recipe.column_weights
        factors = None if factors is None else factors[self.recipe.columns()[as_slice(task)]]
        return Standardiser(task.start, weights, self.recipe.settings.scale, factors)

    @contextmanager
    def _one_pass(self, title: str) -> Iterator[Runner]:
        with (
            self.run.one_pass(title, self.feed.source, max(1, self.plan.passes // 2)),
            running(self.run.resources, self.feed.source, self.plan.slots) as runner,
        ):
            yield runner

    def _job(self, runner: Runner, band: range, task: range, function: Callable[..., Any]) -> Job:
        loader = self.reader.loader(runner, band, self.run.progress.advance, task)
        return runner.task(partial(_on_columns, function, loader))

    def _sums(self, stage: str, weights: Array, rounded: bool) -> GramSums:
        band_of = {task: band for band in self.reader.bands() for task in self.reader.tasks(band)}
        waves = [
            tasks[at : at + 8]
            for tasks in map(self.reader.tasks, self.reader.bands())
            for at in range(0, len(tasks), 8)
        ]
        self.reader.absent_chunks = 0
        pace: dict[str, Any] = {"size": 2**20, "ahead": False, "scale": self.rows / self.feed.width}
        with self._one_pass("Gram matrix") as runner:

            def task_of(task: range) -> Job:
                summing = partial(gram_sums, self._standardiser(task, weights), rounded)
                return self._job(runner, band_of[task], task, summing)

            return self.run.fold(stage, runner, waves, task_of, merge_sums, **pace)

    def _images(
        self, moments: Moments, weights: Array, vectors: Array, with_products: bool
    ) -> tuple[Array, Array]:
        """`vectors` times the standardised rows X, and if asked times X·Xᵀ."""
        found, products = np.empty((len(vectors), len(moments.origin))), np.zeros_like(vectors)
        before = np.append(0, np.cumsum(moments.seen))
        with self._one_pass("Components") as runner:
            for band in self.reader.bands():

                def job_of(wave: list[range], band: range = band) -> Job:
                    (task,) = wave
                    own = of_columns(moments, as_slice(task))
                    work = partial(
                        images, self._standardiser(task, weights), own, vectors, with_products
                    )
                    return self._job(runner, band, task, work)

                waves = [[task] for task in self.reader.tasks(band)]
                for (task,), (image, product) in self.run.each(
                    runner, waves, job_of, scale=self.rows / self.feed.width
                ):
                    found[:, before[task.start] : before[task.stop]] = image
                    products += product
        return found, products


def _on_columns(function: Callable[..., Any], loader: Loader) -> Any:
    tally = Tally()
    result = function(loader(tally))
    return (
        replace(result, absent_chunks=tally.absent_chunks)
        if isinstance(result, GramSums)
        else result
    )
