"""A formula as a graph of scalar operations, found by calling it on a symbol in place of a tensor.

This takes microseconds and depends on nothing inside PyTorch, so a graph is the same in every version.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

CONDITIONS = ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not")


class Untraceable(Exception):
    """The formula does something that a kernel cannot."""


class Expr:
    """One operation and its arguments. Equal graphs are one object, so `is` compares them."""

    __slots__ = ("__weakref__", "args", "label", "op")
    __hash__ = object.__hash__

    def __init__(self, op: str, args: tuple[Expr, ...], label: str) -> None:
        self.op, self.args, self.label = op, args, label

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Expr:
        return _call(func.__name__.removeprefix("special_"), *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "dtype":
            return _Dtype()
        if name not in OPERATIONS:  # At once, or `if x.is_cuda` would pass for true.
            raise Untraceable(f"it uses `{name}`")
        return partial(_call, name, self)

    def __bool__(self) -> bool:
        raise Untraceable("it branches on its input")


class _Dtype:
    """`x.dtype`, good only for a cast. A test with `is` cannot be caught, so one left unused is refused."""

    def __init__(self) -> None:
        self.cast = False
        (_TRACING.get() or _Trace()).dtypes.append(self)

    def __eq__(self, other: object) -> bool:
        raise Untraceable("it depends on its input's dtype")


@dataclass
class _Trace:
    dtypes: list[_Dtype] = field(default_factory=list)


_NODES: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_TRACING: ContextVar[_Trace | None] = ContextVar("tracing", default=None)


def _intern(op: str, args: tuple[Expr, ...] = (), label: str = "") -> Expr:
    if _TRACING.get() and not torch.is_grad_enabled():
        raise Untraceable("it sets its own gradient, with autograd.Function or no_grad")
    key = (op, label, *map(id, args))
    found = _NODES.get(key)
    return _NODES.setdefault(key, Expr(op, args, label)) if found is None else found


def symbol(name: str) -> Any:
    return _intern("symbol", label=name)


def number(value: Any) -> Any:
    """`value` as a graph that gives a number; a condition gives 0 or 1."""
    if isinstance(value, Expr):
        return node("where", value, 1, 0) if value.op in CONDITIONS else value
    if isinstance(value, torch.Tensor) and value.dim() == 0 and not value.requires_grad:
        value = value.item()
    if not isinstance(value, int | float):
        raise Untraceable(f"it uses a {type(value).__name__} other than its arguments")
    return _intern("constant", label=repr(float(value)))


def node(op: str, *args: Any) -> Any:
    conditions = {"where": 1, "not": 1, "and": 2, "or": 2}.get(op, 0)
    if not all(isinstance(arg, Expr) and arg.op in CONDITIONS for arg in args[:conditions]):
        raise Untraceable(f"it gives `{op}` something other than a comparison")
    return _intern(op, (*args[:conditions], *map(number, args[conditions:])))


def where(condition: Any, input: Any, other: Any) -> Any:
    return node("where", condition, input, other)


def _pow(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        return x if exponent == 1 else _pow(x, exponent - 1) * x
    if not isinstance(exponent, int | float) or abs(exponent) > 16 or 2 * exponent % 1:
        raise Untraceable("it has an exponent that is not a small multiple of 1/2")
    return node("pow", x, exponent) if exponent else number(1)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else node("clamp_min", x, _bound(min))
    return x if max is None else node("clamp_max", x, _bound(max))


def _bound(value: Any) -> Any:
    """A constant node only for a Python number: PyTorch's slope at a bound differs when that is a tensor."""
    bound = number(value)
    return node("detach", bound) if bound.op == "constant" and not isinstance(value, int | float) else bound


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + node("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return node("gelu", x)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = x if beta == 1 else x * beta
    soft = node("softplus", scaled)
    return where(scaled > threshold, x, soft if beta == 1 else soft / beta)


def _hardtanh(x: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _cast(x: Any, like: Any = torch.float32) -> Any:
    if isinstance(like, _Dtype):
        like.cast = True
    elif not isinstance(like, Expr) and like is not torch.float32:
        raise Untraceable("it changes dtype or device")
    return number(x)


_PRIMITIVES = (
    "add sub mul div neg abs sign sqrt exp expm1 log log1p sin cos tanh sigmoid erf silu maximum minimum "
    "lt le gt ge eq ne detach"
)
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(node, name) for name in _PRIMITIVES.split()},
    "where": where,
    "pow": _pow,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: node("pow", x, -0.5),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "max": lambda x, other: node("maximum", x, _tensor(other)),
    "min": lambda x, other: node("minimum", x, _tensor(other)),
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: where(x > 0, x, alpha * node("expm1", where(x > 0, 0, x))),
    "hardtanh": _hardtanh,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * node("tanh", node("softplus", x)),
    "zeros_like": lambda x: number(0),
    "ones_like": lambda x: number(1),
    "float": _cast,
    "to": _cast,
    "type_as": _cast,
}
"""What a formula may call, as `torch.name(x)`, `F.name(x)` or `x.name()`."""


def _tensor(value: Any) -> Any:
    if isinstance(value, int):
        raise Untraceable("it reduces over a dimension")
    return value


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    if name not in OPERATIONS or kwargs.pop("inplace", False):
        raise Untraceable(f"it uses `{name}`" + (" in place" if name in OPERATIONS else ""))
    return OPERATIONS[name](*args, **kwargs)


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        args = args[::-1] if reflected else args
        return _pow(*args) if op == "pow" else node(op, *args)

    return method


for _op in ("add", "sub", "mul", "div", "pow", "neg", "abs", *CONDITIONS):
    _name = {"div": "truediv", "not": "invert"}.get(_op, _op)
    setattr(Expr, f"__{_name}__", _operator(_op))
    if _op in ("add", "sub", "mul", "div", "pow"):
        setattr(Expr, f"__r{_name}__", _operator(_op, reflected=True))
# Called as a method, `where` takes its condition second.
setattr(Expr, "where", lambda x, condition, other: where(condition, x, other))  # noqa: B010


def trace(formula: Callable[..., Any], parameters: Sequence[str] = ()) -> Expr:
    """The graph of `formula(x, **parameters)`, over the symbols x, p0, p1 and so on."""
    symbols = {name: symbol(f"p{index}") for index, name in enumerate(parameters)}
    token = _TRACING.set(state := _Trace())
    try:
        with torch.enable_grad():
            graph = number(formula(symbol("x"), **symbols))
        if not all(dtype.cast for dtype in state.dtypes):
            raise Untraceable("it depends on its input's dtype")
        return graph
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"it is not a plain elementwise expression ({error})") from error
    finally:
        _TRACING.reset(token)


def ordered(roots: Iterable[Expr]) -> list[Expr]:
    """Every node under `roots`, once, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for arg in expr.args:
                visit(arg)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Any]) -> list[Any]:
    """`roots` with `rule` applied to every node, arguments first."""
    new: dict[Expr, Expr] = {}
    for expr in ordered(roots):
        new[expr] = rule(_intern(expr.op, tuple(new[arg] for arg in expr.args), expr.label))
    return [new[root] for root in roots]


def describe(root: Expr) -> str:
    """The graph as text, one node a line."""
    index = {expr: position for position, expr in enumerate(ordered([root]))}
    return "\n".join(f"{expr.op} {expr.label or [index[arg] for arg in expr.args]}" for expr in index)


_IN_PYTORCH: dict[str, Callable[..., Any]] = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "detach": torch.Tensor.detach,
    **{name: getattr(torch.nn.functional, name) for name in ("gelu", "silu", "softplus")},
}


def evaluate(root: Expr, x: torch.Tensor, **parameters: torch.Tensor) -> torch.Tensor:
    """The formula that gave this graph, in PyTorch's operations."""
    symbols = {"x": x} | {f"p{index}": value for index, value in enumerate(parameters.values())}
    found: dict[Expr, torch.Tensor] = {}
    for expr in ordered([root]):
        if expr.op == "symbol":
            found[expr] = symbols[expr.label]
        elif expr.op == "constant":
            found[expr] = x.new_full((), float(expr.label))
        elif expr.op in ("clamp_min", "clamp_max") and expr.args[1].op == "constant":
            found[expr] = getattr(torch, expr.op)(found[expr.args[0]], float(expr.args[1].label))
        else:
            operation = _IN_PYTORCH.get(expr.op) or getattr(torch, expr.op)
            found[expr] = operation(*(found[arg] for arg in expr.args))
    return found[root].expand_as(x)
