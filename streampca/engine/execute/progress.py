"""The progress bar, with the rate and the time left."""

import sys
import time
from typing import Any

from streampca.errors import size_text

_QUIET_SECONDS = 1.0


def _in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


class Progress:
    """By default it shows only where someone watches, and only once a job has proved long."""

    def __init__(self, wanted: bool | None) -> None:
        watched = _in_notebook() or bool(sys.stderr and sys.stderr.isatty())
        self._enabled = watched if wanted is None else wanted
        self._show_at = time.monotonic() + (0 if wanted else _QUIET_SECONDS)
        self._bar: Any = None
        self.begin("", 1, 0)

    def begin(self, title: str, total: int, unit_bytes: float) -> None:
        self._title, self._total, self._unit_bytes = title, total, unit_bytes
        self._done, self._skipped, self._started = 0.0, 0.0, time.monotonic()
        if self._bar:
            self._bar.reset(self._task)

    def skip(self, count: float) -> None:
        """Count work that an earlier run did, and so says nothing of the rate."""
        self._done, self._skipped = self._done + count, self._skipped + count

    def advance(self, count: float = 0) -> None:
        self._done += count
        if not self._enabled or (now := time.monotonic()) < self._show_at:
            return
        if self._bar is None:
            self._start()
        rate = (self._done - self._skipped) * self._unit_bytes / max(now - self._started, 1e-9)
        state = {"description": self._title, "total": self._total, "completed": self._done}
        self._bar.update(self._task, rate=f"{size_text(rate)}/s", **state)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _start(self) -> None:
        from rich import progress
        from rich.console import Console

        # A notebook redraws a line of text as a terminal does. Rich's own way needs ipywidgets.
        console = Console(stderr=True, force_jupyter=False, force_terminal=_in_notebook() or None)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            "{task.description}",
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            "{task.fields[rate]}",
            progress.TimeRemainingColumn(),
            "left",
            console=console,
            transient=console.is_terminal and not _in_notebook(),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", rate="")
        self._bar.start()
