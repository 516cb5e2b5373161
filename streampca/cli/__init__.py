"""The command line. Each command imports what it needs when it runs, so that starting is quick."""

import json
import logging
import os
import sys
import traceback
from typing import NoReturn

from streampca.cli.failure import Failure, failure_of
from streampca.cli.terminal import Handler, say
from streampca.stopping import Stopped, stop_on_signals


def main() -> NoReturn:
    stop_on_signals()
    try:
        sys.exit(run(sys.argv[1:]))
    except Stopped as stop:
        message = "Interrupted. Run the same command again to go on."
        failure = Failure("Interrupted", message, 128 + stop.args[0], retryable=True)
        try:
            _report(failure, sys.argv[1:], lead="")
        finally:
            os._exit(failure.status)  # A plain exit would wait for the tasks that are running.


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
        message = f"{error}\nSee 'streampca {name}--help'."
        return _report(Failure("UsageError", message, 2), arguments)
    except Exception as error:
        if "--debug" in arguments:
            say("".join(traceback.format_exception(error)))
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        return _report(failure_of(error, arguments), arguments)
    finally:
        log.removeHandler(handler)
    return 0


def _report(failure: Failure, arguments: list[str], lead: str = "Error: ") -> int:
    say(lead + failure.message)
    if "--json" in arguments:  # Read from the words, since they may not have parsed.
        print(json.dumps(failure.summary()), flush=True)
    return failure.status
