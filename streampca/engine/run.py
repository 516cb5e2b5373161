"""One run of a job: its means, its counts, and the fold that every pass is."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from streampca.engine.journal import Journal
from streampca.engine.progress import Progress
from streampca.engine.runner import Job, Runner
from streampca.engine.tasks import row_bytes_of
from streampca.errors import InputError
from streampca.locations import retrying
from streampca.settings import Resources
from streampca.sources.input import stamp_of
from streampca.sources.source import Source

T = TypeVar("T")


@dataclass
class Run:
    resources: Resources
    journal: Journal = field(default_factory=Journal)
    passes: int = 0
    #: By this run, in its longest pass.
    rows_read: int = 0
    absent_chunks: int = 0
    #: What else there is to say in the summary.
    notes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.started = time.perf_counter()
        self.progress = Progress(self.resources.progress)
        self._read_in_pass = 0

    def summary(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("passes", "rows_read", "absent_chunks")}
        return self.notes | counts | {"seconds": time.perf_counter() - self.started}

    def absorb(self, other: "Run") -> None:
        """Count the run of one batch as a part of this run's pass."""
        self.passes = max(self.passes, other.passes)
        self.rows_read += other.rows_read
        self.absent_chunks += other.absent_chunks
        for name, value in other.notes.items():
            adds_up = name in self.notes and isinstance(value, int | list)
            self.notes[name] = self.notes[name] + value if adds_up else value

    @contextmanager
    def one_pass(self, title: str, source: Source, rereads: int = 1) -> Iterator[None]:
        self._read_in_pass = 0
        self.absent_chunks = sum(one.absent_chunks for one in source.inputs)
        self.progress.begin(title, source.shape[0], row_bytes_of(source))
        try:
            yield
        except InputError:
            check_unchanged(source)  # If so, that is the cause.
            raise
        finally:
            self.progress.close()
        self.passes += rereads * bool(self._read_in_pass)
        self.rows_read = max(self.rows_read, self._read_in_pass)

    def each(
        self,
        runner: Runner,
        waves: Iterable[list[range]],
        job_of: Callable[[list[range]], Job],
        size: int = 1,
        ahead: bool = True,
        scale: float = 1,
    ) -> Iterator[tuple[list[range], Any]]:
        """Each wave with its result. `scale` turns the length of a range into rows of progress."""
        sent: deque[list[range]] = deque()

        def jobs() -> Iterator[Job]:
            for wave in waves:
                sent.append(wave)
                yield job_of(wave)

        with closing(runner.results(jobs(), size, self.progress.advance, ahead)) as results:  # type: ignore[type-var]
            for result in results:
                wave = sent.popleft()
                rows = round(wave[-1].stop * scale) - round(wave[0].start * scale)
                self._read_in_pass += rows
                self.progress.advance(rows)
                yield wave, result
                del result

    def fold(
        self,
        stage: str,
        runner: Runner,
        waves: Iterable[list[range]],
        task_of: Callable[[range], Job],
        merge: Callable[..., T],
        total: T | None = None,
        **pace: Any,
    ) -> T:
        """Merge each wave's results on the workers, and the waves in order here.

        So the total and the number of the next wave are all that it takes to resume.
        """
        done, total = self.journal.get(stage, (0, total))
        waves = iter(waves)
        self.progress.skip(
            round(sum(sum(map(len, wave)) for wave in islice(waves, done)) * pace.get("scale", 1))
        )

        def job_of(wave: list[range]) -> Job:
            return runner.tree(list(map(task_of, wave)), merge)

        for _, part in self.each(runner, waves, job_of, **pace):
            # Into the new part, so that an interrupt cannot tear the total.
            total = part if total is None else merge(part, total, consume=runner.in_process)
            done += 1
            self.journal.put({stage: (done, total)})
            del part
        assert total is not None
        return total


def check_unchanged(source: Source) -> None:
    for origin in filter(None, (one.origin for one in source.inputs)):
        stamp = retrying(origin.location, partial(stamp_of, origin.location, origin.companions))
        if stamp != origin.stamp:
            raise InputError(
                f"{origin.location}: it changed after it was opened, so its rows may be a mix of "
                "old and new. Run this again once nothing is writing to it."
            )
