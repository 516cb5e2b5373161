"""The lists, tuples, texts and numbers that a pickle spells out. It is listed, and never run."""

import pickletools
from itertools import dropwhile, islice
from typing import Any

_VALUES = ("UNICODE", "STRING", "INT", "LONG", "FLOAT", "NONE")
# Enough of a pickle's opcodes to reach each column of the first rows.
_FIRST_OPCODES = 10_000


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


def holds_numbers(pickled: bytes) -> bool:
    """Whether a pickled array of objects starts with floats, booleans or vectors."""
    opcodes = ((code.name, argument) for code, argument, _ in pickletools.genops(pickled))
    # The array's own type and shape come before the list of its items.
    items = islice(dropwhile(lambda opcode: opcode[0] != "EMPTY_LIST", opcodes), 1, _FIRST_OPCODES)
    starts_list = False
    for name, argument in items:
        is_float = name == "BINFLOAT" and argument == argument  # NaN is also a missing text.
        if is_float or name in ("NEWTRUE", "NEWFALSE") or (starts_list and "BININT" in name):
            return True
        starts_list = name == "EMPTY_LIST" or (starts_list and name in ("MEMOIZE", "MARK"))
    return False
