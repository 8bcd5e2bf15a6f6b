"""Chooses the path for a call, by rule: never by timing."""

import torch
from torch import Tensor

from actlab.activations.definition import Activation
from actlab.activations.eligible import ordinary

# A GPU finishes the plain expression on a far larger tensor in the time that Python needs to start a kernel.
_GPU_FACTOR = 64


def apply(activation: Activation, x: Tensor, dim: int = -1, *values: Tensor) -> Tensor:
    # Compilers and tracers must not see the size being read, or they would tie their graph to it.
    if not torch.compiler.is_compiling() and not torch._C._is_tracing() and worth_fusing(activation, x):
        from actlab.activations import fused

        if ordinary(x):
            return fused.apply(activation, x, dim, values)
    return activation.plain(x, dim, *values)


def worth_fusing(activation: Activation, x: Tensor) -> bool:
    if type(x) not in (Tensor, torch.nn.Parameter) or x.numel() < activation.fuse_from:
        return False
    return x.is_cpu or (not activation.native and x.numel() >= _GPU_FACTOR * activation.fuse_from)
