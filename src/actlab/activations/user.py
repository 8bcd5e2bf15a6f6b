"""Users' own activations: from a function, a class or a module, and on their way to another process."""

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, overload

from torch import nn

from actlab.activations import constants
from actlab.activations.definition import Formula
from actlab.activations.functional import as_function
from actlab.activations.instances import Copier
from actlab.activations.modules import BUILTIN, Activation
from actlab.activations.probe import ROWS, find_layout
from actlab.common.user_code import modules_beside, pickle_by_value
from actlab.errors import UsageError

REGISTERED: dict[str, Activation] = {}

# Any other name is the user's to take, so that a new built-in activation breaks no program.
_RESERVED = {"relu", "gelu", "silu", "relu2", "sign_square", "concat_relu", "concat_relu2", "concat_gelu"}
_RESERVED |= {"star_relu", "leaky_relu2", "asqu", "smelu", "xielu"}


@overload
def activation(formula: Formula, /) -> Formula: ...
@overload
def activation(
    *, name: str = "", concat: bool = False, learn: Mapping[str, float] | None = None
) -> Callable[[Formula], Formula]: ...
def activation(
    formula: Formula | None = None,
    /,
    *,
    name: str = "",
    concat: bool = False,
    learn: Mapping[str, float] | None = None,
) -> Any:
    """Give a formula a name, a module and the fast path.

    `concat=True` applies it to `x` and `-x`. `learn={"slope": 0.1}` makes its argument `slope` a parameter
    that starts at 0.1. Defining a name again replaces it; modules made before keep the old formula.
    """

    def register(formula: Formula) -> Formula:
        key = name or getattr(formula, "__name__", "")
        if key in _RESERVED:
            raise UsageError(f"{key!r} is a built-in activation. Give yours another name.")
        if isinstance(formula, type | nn.Module):
            raise UsageError("A module or its class needs no decorator. Pass it wherever a name is taken.")
        if not key.isidentifier():
            raise UsageError(f"{key!r} cannot name an activation. Pass name= with letters, digits and _.")
        starts = {argument: float(start) for argument, start in (learn or {}).items()}
        defined = replace(define(formula, key), expansion=2 if concat else 1, learn=starts)
        try:
            layout = find_layout(defined)
        except UsageError as error:
            if not isinstance(error.__cause__, NameError):
                raise
            layout = ROWS  # It calls a helper further down its file. This layout suits any formula.
        REGISTERED[key] = replace(defined, layout=layout)
        return as_function(REGISTERED[key])

    if isinstance(formula, str):
        raise UsageError(f"Pass the name by keyword: @actlab.activation(name={formula!r}).")
    return register if formula is None else register(formula)


def define(given: Any, name: str = "") -> Activation:
    """The activation for a function, a module, a module class, or a `partial` of one. It is not yet tried."""
    code = _code_of(given)
    is_module = isinstance(code, type) and issubclass(code, nn.Module)
    if not callable(given) or (inspect.isclass(given) and not is_module):
        raise UsageError(
            f"{name or given!r} is not an activation. Give a name, a function of a tensor, "
            "an nn.Module or its class, or file.py:name."
        )
    overrides = {} if name else _settings(given)
    name = (name or _name_of(code)) + constants.suffix(overrides)
    summary = (code.__doc__ or "").strip().partition("\n")[0] or "your own formula"
    defined = Activation(name, given, description=summary, overrides=overrides)
    if not (is_module or _takes_nothing(given)):
        return replace(defined, takes_dim="dim" in constants.arguments(given))
    make = Copier(given) if isinstance(given, nn.Module) else given
    per_channel = bool(constants.channel_arguments(make))
    return replace(defined, formula=_no_formula, make_module=make, per_channel=per_channel)


def _takes_nothing(given: Any) -> bool:
    """Whether it is a function that makes a module, such as `lambda: nn.LeakyReLU(0.2)`."""
    return inspect.isfunction(given) and not inspect.signature(given).parameters


def _code_of(given: Any) -> Any:
    """The function or the class behind what the user gave."""
    while isinstance(given, partial | Copier):
        given = given.func if isinstance(given, partial) else given.module
    return given if inspect.isroutine(given) or inspect.isclass(given) else type(given)


def _name_of(code: Any) -> str:
    """Its own name, after its package's if an activation already has that name: `torch.relu`."""
    name = code.__name__.strip("<>")
    package = (getattr(code, "__module__", None) or "torch").partition(".")[0].strip("_")
    return f"{package}.{name}" if name in BUILTIN or name in REGISTERED else name


def _settings(given: Any) -> dict[str, Any]:
    """The plain values that set a `partial` or a module apart from others of its kind."""
    if not isinstance(given, partial | nn.Module):
        return {}
    defaults = constants.arguments(_code_of(given)) | {"inplace": False}
    return {
        name: value
        for name, value in (given.keywords if isinstance(given, partial) else vars(given)).items()
        if isinstance(value, constants.SCALARS) and value != defaults.get(name)
        if not name.startswith("_") and name not in ("training", "inplace")
    }


def _no_formula(*_: Any, **__: Any) -> NoReturn:
    raise UsageError("This needs a formula, and was given a module. Write the activation as a function.")


def pack(defined: Activation) -> bytes:
    """The activation with its code, and the code that it calls from files beside its own."""
    return pickle_by_value(vars(defined), modules_beside(_code_of(defined.make_module or defined.formula)))


def unpack(packed: bytes, registered: bool = True) -> Activation:
    defined = Activation(**pickle.loads(packed))
    if registered and defined.name.isidentifier():  # So that `actlab.get(name)` works in a worker too.
        REGISTERED.setdefault(defined.name, defined)
    return defined
