"""Turning a call such as `F.relu(x)` in a module's methods into `self.relu_call_1(x)`.

That is the edit that one would make by hand. It is made to the bytecode, since a notebook, a prompt or a
worker may have no source, with the assembler of `torch.compile`, which follows each Python release. The
edited methods go into a subclass, so other instances of the user's class are not affected.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from actlab.errors import UsageError
from actlab.models.inspect.expressions import Expression, cell_value, defined_in


def expressions(module: nn.Module) -> list[Expression]:
    """The activations that a module's methods compute, and that no attribute has taken over yet."""
    kind, redirected = _origin(type(module))
    return [
        each
        for each in _expressions(kind)
        if each.attribute not in redirected
        and (each.scale is None or isinstance(getattr(module, each.scale, None), int | float))
    ]


def redirected(kind: type[nn.Module], attributes: Iterable[str]) -> type[nn.Module]:
    """The class in which each of these expressions calls its attribute instead."""
    original, earlier = _origin(kind)
    return _subclass(original, tuple(sorted({*earlier, *attributes})))


def _origin(kind: type) -> tuple[type, tuple[str, ...]]:
    return getattr(kind, "_redirected_calls", (kind, ()))


@cache
def _expressions(kind: type) -> list[Expression]:
    counts: Counter[str] = Counter()
    found = []
    for base in kind.__mro__:
        for each in (each for inside in defined_in(base).values() for each in inside):
            counts[name := each.name.strip("_").lower()] += 1
            found.append(replace(each, attribute=f"{name}_call_{counts[name]}"))
    return found


def _edited(code: CodeType, edits: list[Expression], this: str) -> CodeType:
    from torch._dynamo import bytecode_transformation as assembler

    make = assembler.create_instruction
    load_self = "LOAD_DEREF" if this in code.co_cellvars + code.co_freevars else "LOAD_FAST"

    def edit(instructions: list[Any], _: object) -> None:
        changes: dict[int, list[Any]] = {}
        for each in (each for each in edits if each.code is code):
            changes |= {at: [make("NOP")] for at in (*each.span, *each.square)}
            new = [make(load_self, argval=this), make("LOAD_ATTR", argval=each.attribute)]
            if each.applies:  # With the input above the function, CALL takes it as it would take `self`.
                new += [make("SWAP", arg=2), make("CALL", arg=0)]
            elif each.pushes_null:
                new.insert(len(new) if sys.version_info >= (3, 13) else 0, make("PUSH_NULL"))
            changes[each.span.start] = new
        for at in sorted(changes, reverse=True):
            instructions[at : at + 1] = assembler.overwrite_instruction(instructions[at], changes[at])

    new = assembler.transform_code_object(code, edit)[0] if any(e.code is code for e in edits) else code
    inner = (_edited(c, edits, this) if isinstance(c, CodeType) else c for c in new.co_consts)
    return new.replace(co_consts=tuple(inner))


def _rewrapped(function: Any, edits: list[Expression]) -> FunctionType:
    """A copy of a method with its code edited, inside copies of its decorators."""
    code, cells, attributes = function.__code__, function.__closure__, vars(function)
    if old := attributes.get("__wrapped__"):
        new = _rewrapped(old, edits)
        cells = tuple(CellType(new) if cell_value(cell) is old else cell for cell in cells)
        attributes = {name: new if value is old else value for name, value in attributes.items()}
    else:
        code = _edited(code, edits, code.co_varnames[0])
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    vars(copy).update(attributes)
    return copy


@cache
def _subclass(kind: type, attributes: tuple[str, ...]) -> type:
    chosen = [each for each in _expressions(kind) if each.attribute in attributes]
    if len(chosen) < len(attributes):
        raise UsageError(
            f"{kind.__name__} no longer makes the calls that were swapped when this model was saved "
            f"({', '.join(attributes)}). Load it with the code that it was saved with."
        )

    def derive(base: type, bases: tuple[type, ...], members: dict[str, Any]) -> type:
        for name in defined_in(base):
            if edits := [each for each in chosen if each.method is inspect.unwrap(vars(base)[name])]:
                members[name] = _rewrapped(vars(base)[name], edits)
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        return type(base)(base.__name__, bases, members | names) if members else base

    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        """`type(model)(...)` has no attributes for the calls, so it makes the class as it was written."""
        object.__setattr__(self, "__class__", kind)
        self.__init__(*args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_module, (kind, attributes), self.__getstate__()

    def refuse_script(self: nn.Module) -> None:
        raise UsageError(
            f"torch.jit.script reads the source of {kind.__name__}, which does not have its swapped calls. "
            "Use torch.export or torch.compile."
        )

    # An edited copy of a base class goes just before it in the order that `super()` follows.
    parents = [new for base in kind.__mro__[1:] if (new := derive(base, (base,), {})) is not base]
    members = {"__init__": construct, "__reduce_ex__": reduce, "_redirected_calls": (kind, attributes)}
    return derive(kind, (kind, *parents), members | {"__prepare_scriptable__": refuse_script})


def blank_module(kind: type, attributes: tuple[str, ...]) -> nn.Module:
    """An empty instance to unpickle into. Saved models name this function, so it cannot move."""
    return object.__new__(_subclass(kind, attributes))
