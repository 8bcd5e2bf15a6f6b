"""Fast squared-ReLU activations for PyTorch, and a lab that tells you whether to use them."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from actlab.activations import ASQU as ASQU
    from actlab.activations import XIELU as XIELU
    from actlab.activations import ConcatGELU as ConcatGELU
    from actlab.activations import ConcatReLU as ConcatReLU
    from actlab.activations import ConcatReLU2 as ConcatReLU2
    from actlab.activations import FeedForward as FeedForward
    from actlab.activations import LeakyReLU2 as LeakyReLU2
    from actlab.activations import ReLU2 as ReLU2
    from actlab.activations import SignSquare as SignSquare
    from actlab.activations import SmeLU as SmeLU
    from actlab.activations import StarReLU as StarReLU
    from actlab.activations import activation as activation
    from actlab.activations import concat_gelu as concat_gelu
    from actlab.activations import concat_relu as concat_relu
    from actlab.activations import concat_relu2 as concat_relu2
    from actlab.activations import get as get
    from actlab.activations import leaky_relu2 as leaky_relu2
    from actlab.activations import relu2 as relu2
    from actlab.activations import sign_square as sign_square
    from actlab.activations import smelu as smelu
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
    "ASQU": "activations",
    "XIELU": "activations",
    "ConcatGELU": "activations",
    "ConcatReLU": "activations",
    "ConcatReLU2": "activations",
    "FeedForward": "activations",
    "LeakyReLU2": "activations",
    "ReLU2": "activations",
    "SignSquare": "activations",
    "SmeLU": "activations",
    "StarReLU": "activations",
    "activation": "activations",
    "concat_gelu": "activations",
    "concat_relu": "activations",
    "concat_relu2": "activations",
    "leaky_relu2": "activations",
    "relu2": "activations",
    "sign_square": "activations",
    "smelu": "activations",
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

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'actlab' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"actlab.{_EXPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
