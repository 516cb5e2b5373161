"""Ending a command soon after a signal, with its work saved."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_SIGNALS = [one for one in signal.Signals if one.name in ("SIGINT", "SIGTERM", "SIGHUP")]
# The size of a decomposition that takes a few seconds.
_LONG_CALL = 2700**3
_savers: list[Callable[[], None]] = []


class Stopped(KeyboardInterrupt):
    """Raised by a signal, whose number is its argument."""


def _stop(number: int, frame: Any) -> NoReturn:
    # A second signal must not cut the checkpoint short.
    signal.signal(number, signal.SIG_IGN)
    raise Stopped(number)


def stop_on_signals() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)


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
