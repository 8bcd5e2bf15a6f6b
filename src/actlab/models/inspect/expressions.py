"""Finding where a module's methods compute an activation: `F.relu(x)`, `x.relu() ** 2`, `x * x.sigmoid()`."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.models.inspect.bytecode import ACTIVATION_NAME, names_in
from actlab.models.inspect.curves import HIDDEN, definition, role

# Patterns over the words of `_word`, one word for each instruction.
_X = r"local:(?P<x>\w+) "
_AGAIN = r"local:(?P=x) "
_CALL = r"(?:null )?(?:swap )?"
_SCALE = r"(?:(?:const:[\d.]+|local:self \.\w+) )"
_SIGMOID = rf"(?:null )?global:\w+ (?:\.nn \.functional )?\.sigmoid {_CALL}"
_RELU_METHOD = rf"\.relu_? {_CALL}call0 "
_CONSTRUCTOR = rf"{_CALL}(?:const:[\d.]+ )*call\d "
_SQUARE = rf"\.square_? {_CALL}call0 |const:2(?:\.0)? \*\* |\.pow_? {_CALL}const:2(?:\.0)? call1 "
_TORCH_SQUARE = rf"global:torch \.square {_CALL}"
_SWISH = (
    rf"{_X}(?:{_SIGMOID}(?:{_AGAIN}|{_AGAIN}{_SCALE}\* |{_SCALE}{_AGAIN}\* )call1 "
    rf"|{_AGAIN}\.sigmoid {_CALL}call0 )\* "
)
_STOCK = {"ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "Hardswish"}


@dataclass(frozen=True)
class Expression:
    """One place in a method's code where an activation is computed."""

    method: FunctionType
    code: CodeType
    """That of the method, or of a function nested in it."""
    name: str
    function: Callable[..., Tensor]
    span: range
    """The instructions that load the function or, if `applies`, that apply it to the top of the stack."""
    applies: bool = False
    pushes_null: bool = False
    """Whether those instructions also push the NULL that a call takes in place of `self`."""
    square: tuple[int, ...] = ()
    """The instructions that square a ReLU's result, and so are part of the activation."""
    scale: str | None = None
    """The attribute `beta` of `x * sigmoid(self.beta * x)`."""
    attribute: str = ""


def relu_squared(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.relu().square()


def scaled_swish(x: Tensor) -> Tensor:
    """Stands for `x * sigmoid(beta * x)` while a model is inspected. GELU's usual beta is assumed."""
    return x * torch.sigmoid(1.702 * x)


@cache
def defined_in(kind: type) -> dict[str, list[Expression]]:
    """The expressions in each method that a class itself defines."""
    if kind.__module__.startswith(("torch.nn.", "actlab.activations")):
        return {}
    found = {}
    for name, value in vars(kind).items():
        if name.startswith("__") or not isinstance(value, FunctionType) or not _can_rewrap(value):
            continue
        method = inspect.unwrap(value)
        words = names_in(method.__code__)
        if method.__code__.co_argcount and any(
            word == "sigmoid" or ACTIVATION_NAME.fullmatch(word) or _is_activation(_lookup(method, word))
            for word in words
        ):
            found[name] = list(_Scanner(method, method.__code__))
    return found


def _lookup(method: FunctionType, name: str) -> Any:
    cells = dict(zip(method.__code__.co_freevars, method.__closure__ or (), strict=True))
    return cell_value(cells[name]) if name in cells else method.__globals__.get(name)


def cell_value(cell: CellType) -> Any:
    return cell.cell_contents if cell != CellType() else None


def _is_activation(value: Any) -> bool:
    """A function is only called, to see its curve, if it is named or written like an activation."""
    if isinstance(value, type | ModuleType) or not callable(value):
        return False
    if isinstance(value, FunctionType) and len(words := value.__code__.co_names) <= 8:
        suggestive = any(ACTIVATION_NAME.fullmatch(w) or w in ("sigmoid", "tanh", "erf") for w in words)
    else:
        suggestive = isinstance(value, nn.Module | partial)
        suggestive &= bool(
            ACTIVATION_NAME.fullmatch(getattr(getattr(value, "func", type(value)), "__name__", ""))
        )
    named = ACTIVATION_NAME.fullmatch(str(getattr(value, "__name__", "")))
    return bool(suggestive or named or definition(value)) and role(value) == HIDDEN


def _word(instruction: Any, this: str) -> str:
    op, value = instruction.opname, instruction.argval
    if op == "LOAD_GLOBAL":
        return f"global:{value}"
    if op.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return "local:self" if value == this else f"local:{value}"
    if op in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(value, int | float):
        return f"const:{value}"
    words = {"LOAD_ATTR": f".{value}", "CALL": f"call{instruction.arg}", "PUSH_NULL": "null", "SWAP": "swap"}
    return {5: "*", 8: "**"}.get(instruction.arg, "?") if op == "BINARY_OP" else words.get(op, "?")


class _Scanner:
    """Finds the expressions in one piece of code, by patterns over a word for each instruction."""

    def __init__(self, method: FunctionType, code: CodeType) -> None:
        from torch._dynamo.bytecode_transformation import cleaned_instructions

        self.method, self.code, self.this = method, code, method.__code__.co_varnames[0]
        self.instructions = cleaned_instructions(code)
        self.words = [_word(each, self.this) for each in self.instructions]
        targets = {id(each.target) for each in self.instructions}
        self.jumped_to = {at for at, each in enumerate(self.instructions) if id(each) in targets}

    def __iter__(self) -> Iterator[Expression]:
        at = 0
        while at < len(self.words):
            found = self._swish(at) or self._relu_method(at) or self._function(at)
            at = found.span.stop if found else at + 1
            yield from [found] if found else []
        for inner in self.code.co_consts:
            if isinstance(inner, CodeType) and self.this in inner.co_freevars:
                yield from _Scanner(self.method, inner)

    def _match(self, pattern: str, start: int) -> range:
        """The instructions that match, unless a branch joins in their midst."""
        found = re.match(pattern, " ".join(self.words[start : start + 16]) + " ")
        span = range(start, start + (found[0].count(" ") if found else 0))
        return span if self.jumped_to.isdisjoint(span[1:]) else range(start, start)

    def _swish(self, at: int) -> Expression | None:
        if not (span := self._match(_SWISH, at)):
            return None
        words = self.words[at : span.stop]
        function = scaled_swish if words.count("*") > 1 else F.silu
        scale = words[words.index("local:self") + 1][1:] if "local:self" in words else None
        return Expression(self.method, self.code, "swish", function, span[1:], applies=True, scale=scale)

    def _relu_method(self, at: int) -> Expression | None:
        if not (span := self._match(_RELU_METHOD, at)) or self.words[at - 1] == "local:self":
            return None
        name = self.words[at][1:]
        return self._with_square(
            Expression(self.method, self.code, name, getattr(torch, name), span, True), span.stop
        )

    def _function(self, at: int) -> Expression | None:
        load = self.instructions[at]
        if load.opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
            return None
        name, value, stop = load.argval, _lookup(self.method, load.argval), at + 1
        while isinstance(value, ModuleType) and self.words[stop].startswith("."):
            value, stop = getattr(value, name := self.words[stop][1:], None), stop + 1
        pushes_null = load.opname == "LOAD_GLOBAL" and bool(load.arg and load.arg & 1)
        if name in _STOCK and value is getattr(nn, name) and (built := self._match(_CONSTRUCTOR, stop)):
            value = value(*(self.instructions[i].argval for i in built if self.words[i].startswith("const")))
            pushes_null, stop = pushes_null and self.words[stop] == "null", built.stop
        if not _is_activation(value):
            return None
        found = Expression(self.method, self.code, name, value, range(at, stop), pushes_null=pushes_null)
        ends = (i + 1 for i in range(stop, len(self.words)) if _is_call_of(load, self.instructions[i]))
        return self._with_square(found, next(ends, len(self.words)))

    def _with_square(self, found: Expression, end: int) -> Expression:
        """Take in the square of a ReLU whose call ends at `end`."""
        if found.name not in ("relu", "relu_") or end in self.jumped_to:
            return found
        square, start = tuple(self._match(_SQUARE, end)), found.span.start
        for before in range(max(start - 4, 0), start):
            if self._match(_TORCH_SQUARE, before).stop == start and self.words[end] == "call1":
                square = square or (*range(before, start), end)
        return replace(found, function=relu_squared, square=square) if square else found


def _is_call_of(load: Any, other: Any) -> bool:
    """A call starts, in the source, where the name of its function does."""
    here, there = load.positions, other.positions
    if not (other.opname in ("CALL", "CALL_KW") and here and there and here.col_offset is not None):
        return False
    return (here.lineno, here.col_offset) == (there.lineno, there.col_offset)


def _can_rewrap(function: Any) -> bool:
    """Whether each decorator around a method is a closure over what it wraps."""
    if not isinstance(function, FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    return inner is None or (
        any(cell_value(c) is inner for c in function.__closure__ or ()) and _can_rewrap(inner)
    )
