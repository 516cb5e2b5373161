"""Ending a command soon after a signal, with its work saved."""

import atexit
import os
import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

_SIGNALS = [one for one in signal.Signals if one.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# The size of a decomposition that takes a few seconds.
_LONG_CALL = 2700**3
# A command has five seconds to go, of which saving may take three.
_GRACE_SECONDS = 4.5
_savers: list[Callable[[], None]] = []


class Stopped(KeyboardInterrupt):
    """Raised by a signal, whose number is its argument."""


def _stop(number: int, frame: Any) -> NoReturn:
    # A second signal must not cut the checkpoint short.
    signal.signal(number, signal.SIG_IGN)
    raise Stopped(number)


def stop_on_signals() -> None:
    if hasattr(os, "fork"):
        with suppress(OSError):  # No more processes are allowed.
            _start_watchdog()
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)


def _start_watchdog() -> None:
    """A native call that is stuck with the GIL lets no handler run, nor any thread of ours.

    But Python's own C handler still writes each signal to a pipe, which a child process can watch.
    """
    command, (heard, told) = os.getpid(), os.pipe()
    if not (watchdog := os.fork()):
        try:
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            os.close(told)
            if _outlives_a_signal(heard) and os.getppid() == command:
                os.kill(command, signal.SIGKILL)
        finally:
            os._exit(0)
    os.close(heard)
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    # A signal to a forked worker is not one to the command.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    atexit.register(_end_watchdog, watchdog)


def _outlives_a_signal(pipe: int) -> bool:
    """The pipe closes when the command ends."""
    deadline = None
    while select.select([pipe], [], [], deadline and max(0, deadline - time.monotonic()))[0]:
        if not (number := os.read(pipe, 1)):
            return False
        if number[0] in _SIGNALS:
            deadline = deadline or time.monotonic() + _GRACE_SECONDS
    return True


def _end_watchdog(watchdog: int) -> None:
    with suppress(OSError):
        if os.waitpid(watchdog, os.WNOHANG) == (0, 0):
            os.kill(watchdog, signal.SIGKILL)
            os.waitpid(watchdog, 0)


@contextmanager
def saving_before_long_calls(save: Callable[[], None]) -> Iterator[None]:
    _savers.append(save)
    try:
        yield
    finally:
        _savers.remove(save)


@contextmanager
def native_call(operations: float) -> Iterator[None]:
    """Python hears no signal inside LAPACK. Before a long call, save and let the system end us."""
    is_long = operations > _LONG_CALL
    handled = [number for number in _SIGNALS if is_long and signal.getsignal(number) is _stop]
    for save in _savers if handled else ():
        save()
    for number in handled:
        signal.signal(number, signal.SIG_DFL)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, _stop)
