"""Chooses the path for a call, by rule: never by timing.

A small call takes tens of microseconds in all, so the way to the plain expression is kept short.
"""

from collections.abc import Sequence

from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from actlab.activations.definition import Activation
from actlab.activations.eligible import ordinary

# A GPU finishes the plain expression on a far larger tensor in the time that Python needs to start a kernel.
GPU_FACTOR = 64
_PLAIN_TYPES = (Tensor, Parameter)


def apply(activation: Activation, x: Tensor, dim: int = -1, values: Sequence[Tensor] = ()) -> Tensor:
    # Compilers and tracers must not see the size being read, or they would tie their graph to it.
    if (
        type(x) in _PLAIN_TYPES
        and not (is_dynamo_compiling() or _is_tracing())
        and x.numel() >= activation.fuse_from
        and worth_fusing(activation, x)
        and ordinary(x)
    ):
        from actlab.activations import fused

        return fused.apply(activation, x, dim, values)
    return activation.plain(x, dim, *values) if values else activation.plain(x, dim)


def worth_fusing(activation: Activation, x: Tensor) -> bool:
    if x.is_cpu:
        return x.numel() >= activation.fuse_from
    return not activation.native and x.numel() >= GPU_FACTOR * activation.fuse_from
