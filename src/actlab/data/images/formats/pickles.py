"""Reads plain data out of a pickle without running it.

`pickletools.genops` only parses. Nothing that the file names is imported or called: a call is kept as an
inert `Call`, and a NumPy array is rebuilt from the bytes in its state.
"""

import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Call:
    function: Any
    arguments: Any
    state: Any = None


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def parse(content: bytes) -> Any:
    """The pickled value. Raises ValueError if it is damaged, or more than containers, scalars and calls."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int) -> list[Any]:
        items = stack[len(stack) - count :]
        del stack[len(stack) - count :]
        return items

    try:
        for opcode, argument, _ in pickletools.genops(content):
            name = opcode.name
            if name in ("PROTO", "FRAME", "STOP"):
                continue
            elif name == "MARK":
                marks.append(len(stack))
            elif name.endswith("PUT") or name == "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name.endswith("GET"):
                stack.append(memo[argument])
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in ("EMPTY_LIST", "EMPTY_DICT"):
                stack.append([] if name == "EMPTY_LIST" else {})
            elif argument is not None:  # A number, a string, bytes or the name of a global.
                stack.append(argument)
            else:
                marked = pickletools.markobject in opcode.stack_before
                taken = len(opcode.stack_before) - (name in ("APPEND", "SETITEM", "BUILD"))
                _combine(name, pop(len(stack) - marks.pop() if marked else taken), stack)
        return stack.pop()
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("the pickle is damaged") from error


def _combine(name: str, items: list[Any], stack: list[Any]) -> None:
    if name.startswith("TUPLE") or name == "STACK_GLOBAL":
        stack.append(tuple(items))
    elif name.startswith("APPEND"):
        stack[-1].extend(items)
    elif name.startswith("SETITEM"):
        stack[-1].update(zip(map(text, items[::2]), items[1::2], strict=True))
    elif name == "REDUCE" and items[0] == "_codecs encode":  # How Python 3 writes bytes in protocol 2.
        stack.append(items[1][0])
    elif name == "REDUCE":
        stack.append(Call(*items))
    elif name == "BUILD":
        stack[-1].state = items[0]
    else:
        raise ValueError(f"the pickle holds more than plain data ({name})")


def text(value: Any) -> Any:
    """Python 2's strings come back as text or as bytes, depending on who last saved them."""
    return value.decode("latin-1") if isinstance(value, bytes) else value


def array(value: Any) -> NDArray[Any]:
    """A parsed list of whole numbers, or a parsed NumPy array of them."""
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return np.array(value, np.int64)
    try:
        if value.state is None:  # Protocol 5 passes the bytes to a function.
            content, kind, shape, order = value.arguments
        else:
            _, shape, kind, fortran, content = value.state
            order = "F" if fortran else "C"
        dtype = np.dtype(text(kind.state[1]) + text(kind.arguments[0]))
        if dtype.kind not in "iu":
            raise TypeError(dtype)
        raw = content.encode("latin-1") if isinstance(content, str) else content
        return np.frombuffer(raw, dtype).reshape(shape, order=order)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("it holds no array of whole numbers") from error
