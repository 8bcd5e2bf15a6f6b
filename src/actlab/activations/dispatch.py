"""Chooses the path for a call, by rule: never by timing.

A small call takes tens of microseconds in all, so the way to the plain expression is kept short.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode,
    handle_torch_function,
    has_torch_function_unary,
)

from actlab.activations.definition import Definition
from actlab.activations.eligible import is_plain_tensor

# A GPU finishes the plain expression on a far larger tensor in the time that Python needs to start a kernel.
GPU_FACTOR = 64
_PLAIN_TYPES = (Tensor, Parameter)


class ObservingMode(TorchFunctionMode):
    """A mode that sees a call such as `actlab.relu2(x)` whole, as it sees `F.relu(x)`.

    Other modes, tracers and tensor subclasses get the formula's own operations.
    """


def observed(x: Tensor) -> bool:
    """Whether an `ObservingMode` is waiting to see a call on `x`."""
    return (
        not is_dynamo_compiling()
        and has_torch_function_unary(x)
        and type(x) in _PLAIN_TYPES
        and isinstance(_get_current_function_mode(), ObservingMode)
    )


def announce(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Hand the call to the observer, which makes it again with itself out of the way."""
    return handle_torch_function(function, (x,), x, *args, **kwargs)


def apply(activation: Definition, x: Tensor, dim: int = -1, values: Sequence[Tensor] = ()) -> Tensor:
    """The activation of `x`, fused if that is possible and quicker. `values` are its learned arguments."""
    # Compilers and tracers must not see the size being read, or they would tie their graph to it.
    if (
        type(x) in _PLAIN_TYPES
        and not (is_dynamo_compiling() or _is_tracing())
        and x.numel() >= activation.fuse_from
        and worth_fusing(activation, x)
        and is_plain_tensor(x)
    ):
        from actlab.activations import fused

        return fused.apply(activation, x, dim, values)
    return activation.plain(x, dim, *values) if values else activation.plain(x, dim)


def worth_fusing(activation: Definition, x: Tensor) -> bool:
    if x.is_cpu:
        return x.numel() >= activation.fuse_from
    return not activation.native and x.numel() >= GPU_FACTOR * activation.fuse_from
