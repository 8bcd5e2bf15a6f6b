"""Users' own formulas: from a decorator or a file, and on their way to another process."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any, overload

import torch
from torch import Tensor

from actlab.activations.definition import Activation, Formula
from actlab.activations.dispatch import announce, apply, observed
from actlab.activations.formulas import BUILTIN
from actlab.errors import UsageError, missing_path, unknown

REGISTERED: dict[str, Activation] = {}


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
        if key in BUILTIN:
            raise UsageError(f"{key!r} is a built-in activation. Give yours another name.")
        if not key.isidentifier():
            raise UsageError(f"{key!r} cannot name an activation. Pass name= with letters, digits and _.")
        REGISTERED[key] = _define(key, formula, concat, learn or {})
        return _function(REGISTERED[key])

    if isinstance(formula, str):
        raise UsageError(f"Pass the name by keyword: @actlab.activation(name={formula!r}).")
    return register if formula is None else register(formula)


def _define(name: str, formula: Formula, concat: bool, learn: Mapping[str, float]) -> Activation:
    if isinstance(formula, type | torch.nn.Module) or not callable(formula):
        raise UsageError(
            f"{name!r} is not a function. Write the activation as `def f(x): ...`, "
            "with @actlab.activation(learn=...) if it has parameters."
        )
    starts = {key: float(start) for key, start in learn.items()}
    summary = (inspect.getdoc(formula) or "your own formula").splitlines()[0]
    return _tried(Activation(name, formula, 2 if concat else 1, summary, starts), complete=False)


def _tried(defined: Activation, complete: bool) -> Activation:
    """`defined`, if it behaves on a small tensor. Until its file is `complete`, helpers may be missing."""
    name, x = defined.name, torch.linspace(-2, 2, 32, device="cpu").reshape(4, 8)
    given = x.clone()
    try:
        with torch.random.fork_rng(devices=[]):
            y = defined.formula(given, **{key: x.new_full((1,), at) for key, at in defined.learn.items()})
    except Exception as error:
        if isinstance(error, NameError) and not complete:
            return defined
        raise UsageError(
            f"Activation {name!r} failed on a tensor: {type(error).__name__}: {error}. "
            "It must take a tensor of any shape and return one of the same shape."
        ) from error
    if not isinstance(y, Tensor) or y.shape != x.shape:
        got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
        raise UsageError(
            f"Activation {name!r} must return a tensor of its input's shape, but gave {got} for (4, 8). "
            "For one that doubles the width, use @actlab.activation(concat=True)."
        )
    if not torch.equal(given, x):
        raise UsageError(f"Activation {name!r} overwrites its input. Write it without in-place operations.")
    return defined


def _function(defined: Activation) -> Formula:
    """What the decorator leaves in the formula's place: the same call, on the fast path."""

    @wraps(defined.formula)
    def function(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if observed(x):
            return announce(function, x, *args, **kwargs)
        dim = kwargs.pop("dim", -1) if defined.expansion == 2 else -1
        if args or kwargs or defined.learn:  # Kernels are made for the formula as its module calls it.
            starts = {key: x.new_tensor(at) for key, at in list(defined.learn.items())[len(args) :]}
            wide = torch.cat([x, -x], dim) if defined.expansion == 2 else x
            return defined.formula(wide, *args, **(starts | kwargs))
        return apply(defined, x, dim)

    function.activation = defined  # type: ignore[attr-defined]
    return function


def load(spec: str) -> Activation:
    """The activation that `file.py:function` names."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UsageError(f"Cannot read {spec!r} as an activation. Give a name, or file.py:function.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise missing_path("file", path)
    members = vars(run_file(path.resolve()))
    if name not in members:
        own = [key for key, value in members.items() if inspect.isfunction(value)]
        raise unknown(f"function in {file}:", name, own)
    decorated = getattr(members[name], "activation", None)
    if isinstance(decorated, Activation):
        return _tried(replace(decorated, name=spec, builtin=False), complete=True)
    return _tried(_define(spec, members[name], concat=False, learn={}), complete=True)


def run_file(path: Path) -> ModuleType:
    """The file as a module, run once for each content that it has."""
    source = path.read_bytes()
    name = f"actlab_user_{sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        sys.path.insert(0, str(path.parent))
        try:
            exec(compile(source, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise UsageError(f"Running {path.name} failed: {type(error).__name__}: {error}") from error
        finally:
            sys.path.remove(str(path.parent))
    return sys.modules[name]


def pack(defined: Activation) -> bytes:
    """The activation with its code, and the code it calls from files beside its own."""
    import cloudpickle

    home = getattr(sys.modules.get(getattr(defined.formula, "__module__", "")), "__file__", None)
    folder = Path(home).parent if home and "site-packages" not in Path(home).parts else None
    already = cloudpickle.list_registry_pickle_by_value()
    beside = [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and name == vars(module).get("__name__")
        and name not in already
        and name.partition(".")[0] not in ("actlab", "torch", *sys.stdlib_module_names)
        and Path(vars(module).get("__file__") or "/").parent == folder
    ]
    for module in beside:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(vars(defined)))
    finally:
        for module in beside:
            cloudpickle.unregister_pickle_by_value(module)


def unpack(packed: bytes) -> Activation:
    import cloudpickle

    defined = Activation(**cloudpickle.loads(packed))
    if defined.name.isidentifier():  # So that `actlab.get(name)` works in a worker too.
        REGISTERED.setdefault(defined.name, defined)
    return defined
