"""Fast squared-ReLU activations for PyTorch, and a lab that tells you whether to use them."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from actlab.activations import get as get
    from actlab.errors import UsageError as UsageError

# Exports load on first use, so that `import actlab` and `actlab --help` do not wait for torch.
_EXPORTS = {
    "get": "activations",
    "UsageError": "errors",
}

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'actlab' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"actlab.{_EXPORTS[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
