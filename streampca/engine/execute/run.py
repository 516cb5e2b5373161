"""One run of a job: what it may use, its checkpoint, and what it will have to say."""

import time
from dataclasses import dataclass, field
from typing import Any

from streampca.engine.execute.checkpoint import Checkpoint
from streampca.engine.execute.progress import Progress
from streampca.settings import Resources


@dataclass
class Run:
    resources: Resources
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    passes: int = 0
    #: By this run, in its longest pass.
    rows_read: int = 0
    absent_chunks: int = 0
    #: What else there is to say in the summary.
    notes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.started = time.perf_counter()
        self.progress = Progress(self.resources.progress)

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
