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
    from actlab.lab.comparison import compare as compare
    from actlab.lab.published import reproduce as reproduce
    from actlab.models.sparsity import sparsity as sparsity
    from actlab.models.swap import SwapWarning as SwapWarning
    from actlab.models.swap import swap as swap
    from actlab.models.watch import watch as watch
    from actlab.results import Result as Result
    from actlab.results import judge as judge
    from actlab.tasks.saved import load as load

# Exports load on first use, so that `import actlab` and `actlab --help` do not wait for torch.
_EXPORTS = {
    "get": "activations",
    "FeedForward": "activations",
    "activation": "activations",
    "UsageError": "errors",
    "swap": "models.swap",
    "watch": "models.watch",
    "sparsity": "models.sparsity",
    "SwapWarning": "models.swap",
    "compare": "lab.comparison",
    "reproduce": "lab.published",
    "load": "tasks.saved",
    "judge": "results",
    "Result": "results",
}


def __getattr__(name: str) -> "Callable[..., Tensor]":
    """Annotated for the built-in activation functions: type checkers know every other name from above."""
    if name in _EXPORTS:
        value = getattr(import_module(f"actlab.{_EXPORTS[name]}"), name)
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
