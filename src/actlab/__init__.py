"""Fast squared-ReLU activations for PyTorch, and a lab that tells you whether to use them."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from torch import Tensor

    from actlab.activations import FeedForward as FeedForward
    from actlab.activations import activation as activation
    from actlab.activations import get as get
    from actlab.activations.formulas import *  # noqa: F403
    from actlab.errors import UsageError as UsageError
    from actlab.lab.api import catalogue as catalogue
    from actlab.lab.api import compare as compare
    from actlab.lab.api import report as report
    from actlab.lab.api import reproduce as reproduce
    from actlab.lab.api import train as train
    from actlab.models.accelerate import accelerate as accelerate
    from actlab.models.convert import convert as convert
    from actlab.models.sparsity import sparsity as sparsity
    from actlab.models.swap import SwapWarning as SwapWarning
    from actlab.models.swap import swap as swap
    from actlab.models.watch import watch as watch
    from actlab.results import Result as Result
    from actlab.results import judge as judge
    from actlab.tasks.base import Outcome as Outcome
    from actlab.tasks.base import Task as Task
    from actlab.tasks.base import Trial as Trial
    from actlab.tasks.registry import register_task as register_task
    from actlab.tasks.saved import load as load
    from actlab.tools.bench import bench as bench

# Exports load on first use, so that `import actlab` and `actlab --help` do not wait for torch.
_EXPORTS = {
    "get": "activations",
    "FeedForward": "activations",
    "activation": "activations",
    "UsageError": "errors",
    "swap": "models.swap",
    "accelerate": "models.accelerate",
    "watch": "models.watch",
    "sparsity": "models.sparsity",
    "convert": "models.convert",
    "SwapWarning": "models.swap",
    **dict.fromkeys(("compare", "reproduce", "train", "report", "catalogue"), "lab.api"),
    **dict.fromkeys(("Task", "Trial", "Outcome"), "tasks.base"),
    "register_task": "tasks.registry",
    "load": "tasks.saved",
    "judge": "results",
    "Result": "results",
    "bench": "tools.bench",
}


def __getattr__(name: str) -> "Callable[..., Tensor]":
    """Annotated for the built-in activation functions: type checkers know every other name from above."""
    if name in _EXPORTS:
        value = getattr(import_module(f"actlab.{_EXPORTS[name]}"), name)
    elif name == "list":  # The command's name. It is not in __all__, where it would hide the built-in.
        return __getattr__("catalogue")
    elif name == "__all__":
        value = _exported()
    elif name.isidentifier() and not name.startswith("_") and find_spec(f"actlab.{name}"):
        value = import_module(f"actlab.{name}")
    elif not name.startswith("_") and name in _exported():
        value = getattr(import_module("actlab.activations"), name)
    else:
        raise AttributeError(f"module 'actlab' has no attribute {name!r}")
    globals()[name] = value
    return value


def _exported() -> list[str]:
    return [*_EXPORTS, *import_module("actlab.activations").BUILTIN_EXPORTS]


def __dir__() -> list[str]:
    return [*_exported(), "__version__"]
