"""The command line. Each command imports what it needs when it runs, so that starting is quick."""

import logging
import os
import sys
import traceback
from typing import NoReturn

from streampca.cli.terminal import Handler, say
from streampca.errors import StreamPCAError
from streampca.stopping import Stopped, stop_on_signals


def main() -> NoReturn:
    stop_on_signals()
    try:
        sys.exit(run(sys.argv[1:]))
    except Stopped as stop:
        say("Interrupted. Run the same command again to go on.")
        os._exit(128 + stop.args[0])  # A plain exit would wait for the tasks that are running.


def run(arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    from cyclopts import CycloptsError

    from streampca.cli.commands import app

    log, handler = logging.getLogger("streampca"), Handler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    if arguments[:1] == ["--debug"]:
        arguments = [*arguments[1:], "--debug"]
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        name = "".join(f"{word} " for word in arguments[:1] if word in app)
        say(f"Error: {error}\nSee 'streampca {name}--help'.")
        return 2
    except Exception as error:
        return _report(error, debug="--debug" in arguments)
    finally:
        log.removeHandler(handler)
    return 0


def _report(error: Exception, debug: bool) -> int:
    if debug:
        say("".join(traceback.format_exception(error)))
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    elif isinstance(error, StreamPCAError):
        say(f"Error: {error}")
    elif isinstance(error, MemoryError):
        say("Error: the machine ran out of memory. Set --memory to what is free.")
    else:
        say(f"Error: {type(error).__name__}: {error}\nRun it with --debug for the traceback.")
    return 2 if isinstance(error, StreamPCAError) and isinstance(error, ValueError) else 1
