"""The lists, tuples, texts and numbers that a pickle spells out. It is listed, and never run."""

import pickletools
from typing import Any

_VALUES = ("UNICODE", "STRING", "INT", "LONG", "FLOAT", "NONE")


def literal(pickled: bytes) -> Any:
    """The value of a pickle of protocol 0, as PyTables writes; None if it holds any object."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for code, argument, _ in pickletools.genops(pickled):
        if code.name in _VALUES:
            stack.append(argument)
        elif code.name == "MARK":
            marks.append(len(stack))
        elif code.name in ("LIST", "TUPLE"):
            items = stack[(start := marks.pop()) :]
            stack[start:] = [items if code.name == "LIST" else tuple(items)]
        elif code.name == "APPEND":
            item = stack.pop()
            stack[-1].append(item)
        elif code.name == "PUT":
            memo[argument] = stack[-1]
        elif code.name == "GET":
            stack.append(memo[argument])
        else:
            break
    return stack[0] if code.name == "STOP" else None
