"""Writing to the terminal. Names from users' files can hold control codes, and stay text."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from streampca.errors import redact

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _write(stream: Any, text: str) -> None:
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], redact(text))
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say(text: str) -> None:
    _write(sys.stderr, text)


def show(
    summary: dict[str, Any], as_json: bool, in_words: Callable[[dict[str, Any]], Iterable[str]]
) -> None:
    """Print a command's result."""
    if as_json:
        print(json.dumps(summary), flush=True)
    else:
        _write(sys.stdout, "\n".join(in_words(summary)))


class Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
