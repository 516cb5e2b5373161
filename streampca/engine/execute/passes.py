"""The pass: one read of a source, as tasks whose results come back in order.

Every solver, projection, check and plot reads through it. So it alone knows of the runner, the
progress bar, the checkpoint, retries, and whether the inputs stayed as they were.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from streampca.engine.execute.cluster import runner_for
from streampca.engine.execute.feed import Feed, Piece
from streampca.engine.execute.run import Run
from streampca.engine.execute.runner import Graph, Runner
from streampca.engine.execute.upstream import Upstream
from streampca.errors import InputError
from streampca.sources.input import stamp_of
from streampca.sources.lazy import computed
from streampca.sources.source import Source
from streampca.storage.locations import retried, retrying

T = TypeVar("T")

# The share of the budget in which the shared results of a Dask input's own graph may wait.
_UPSTREAM_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Task:
    """Some work on some rows. It may run twice, so it must change nothing."""

    work: Callable[[list[Piece]], Any]
    #: Gives the pieces of some rows, as `Feed.pieces` does, when the task is about to be sent.
    pieces: Callable[[range], list[Piece]]
    rows: range
    #: How much of those rows it stands for, if other tasks take their other columns.
    extent: float = 1

    @property
    def progress(self) -> float:
        return len(self.rows) * self.extent


#: Tasks whose results are merged before the client sees them. A checkpoint follows each wave.
Wave = list[Task]


class Pass:
    def __init__(self, run: Run, runner: Runner) -> None:
        self.run, self.runner, self.rows_read = run, runner, 0.0
        self._upstream = Upstream(runner, _UPSTREAM_SHARE * run.resources.budget)

    @classmethod
    @contextmanager
    def over(cls, run: Run, title: str, feed: Feed, slots: int, reads: int = 1) -> Iterator["Pass"]:
        """`slots` tasks fit a process at once. The summary counts this pass as `reads` passes."""
        source = feed.source
        run.progress.begin(title, source.shape[0], source.row_bytes)
        try:
            with feed.explaining(), runner_for(run.resources, source, slots) as runner:
                yield (one_pass := cls(run, runner))
        except InputError:
            check_unchanged(source)  # If an input has changed, that is the cause.
            raise
        finally:
            run.progress.close()
        check_unchanged(source)
        if reads and one_pass.rows_read:
            run.passes += reads
            run.rows_read = max(run.rows_read, round(one_pass.rows_read))
            run.absent_chunks = sum(one.absent_chunks for one in source.inputs)

    def map(self, tasks: Iterable[Task], ahead: bool = True) -> Iterator[tuple[range, Any]]:
        """Each task's rows and result, in order. With `ahead`, one more result may be waiting."""
        for (task,), result in self._results(([task] for task in tasks), None, ahead):
            yield task.rows, result
            del result  # Before the next task starts, which may need its memory.

    def fold(
        self,
        name: str,
        waves: Iterable[Wave],
        merge: Callable[..., T],
        start: T | None = None,
        ahead: bool = False,
    ) -> T:
        """Merge each wave's results on the workers in a fixed tree, and the waves in order here.

        So the total and the number of waves are all that the checkpoint needs, under `name`.
        """
        done, total, waves = self._resumed(name, waves, start)
        for _, merged in self._results(waves, merge, ahead):
            # Into the newer one, so that an interrupt cannot tear the total.
            consume = self.runner.in_process
            total = merged if total is None else merge(merged, total, consume=consume)
            done += 1
            self.run.checkpoint.put({name: (done, total)})
            del merged
        assert total is not None
        return total

    def fold_in_place(
        self,
        name: str,
        waves: Iterable[Wave],
        add: Callable[[T | None, Iterator[tuple[range, Any]]], T],
        start: T | None = None,
    ) -> T:
        """Add each wave's results to the one total that there is room for, in this process."""
        done, total, waves = self._resumed(name, waves, start)
        for wave in waves:
            self.run.checkpoint.is_torn = True
            total = add(total, self.map(wave, ahead=False))
            done += 1
            self.run.checkpoint.put({name: (done, total)})
        assert total is not None
        return total

    def _resumed(
        self, name: str, waves: Iterable[Wave], start: T | None
    ) -> tuple[int, T | None, Iterator[Wave]]:
        done, total = self.run.checkpoint.get(name, (0, start))
        waves = iter(waves)
        self.run.progress.skip(sum(task.progress for wave in islice(waves, done) for task in wave))
        return done, total, waves

    def _results(
        self, waves: Iterable[Wave], merge: Callable[..., Any] | None, ahead: bool
    ) -> Iterator[tuple[Wave, Any]]:
        sent: deque[Wave] = deque()

        def graphs() -> Iterator[Graph]:
            for wave in waves:
                sent.append(wave)
                yield self.runner.tree(list(map(self._graph, wave)), merge)

        with closing(self.runner.results(graphs(), self.run.progress.advance, ahead)) as results:
            for result in results:
                wave = sent.popleft()
                self.rows_read += (rows := sum(task.progress for task in wave))
                self.run.progress.advance(rows)
                yield wave, result
                del result

    def _graph(self, task: Task) -> Graph:
        """A Dask input's blocks become dependencies of the task, so that no computation nests."""
        pieces, steps, waits = task.pieces(task.rows), dict[Any, Any](), []
        for at, piece in enumerate(pieces):
            if piece.matrix.is_lazy:
                needed, keys, first_row = self._upstream.blocks_of(piece.matrix, piece.rows)
                steps |= needed
                waits.append((at, keys, first_row))
                pieces[at] = replace(piece, matrix=None)  # type: ignore[arg-type]
        places = [(at, len(keys), first_row) for at, keys, first_row in waits]
        blocks = [key for _, keys, _ in waits for key in keys]
        return self.runner.call(partial(_work, task.work, pieces, places), blocks, steps)


def _work(
    work: Callable[[list[Piece]], T],
    pieces: list[Piece],
    places: list[tuple[int, int, int]],
    *blocks: Any,
) -> T:
    """Run a task on a worker. `places` says which of the computed blocks are which piece's."""
    pieces, waiting = list(pieces), iter(blocks)
    for at, count, first_row in places:
        pieces[at] = replace(pieces[at], matrix=computed(list(islice(waiting, count)), first_row))
    return retried(partial(work, pieces))


def check_unchanged(source: Source) -> None:
    for origin in source.origins:
        stamp = retrying(origin.location, partial(stamp_of, origin.location, origin.companions))
        if stamp != origin.stamp:
            raise InputError(
                f"{origin.location}: it changed after it was opened, so its rows may be a mix of "
                "old and new. Run this again once nothing is writing to it."
            )
