"""When a kernel may stand in for PyTorch's own operations."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

ENABLED = os.environ.get("ACTLAB_KERNELS") != "0"


def is_plain_tensor(x: Tensor) -> bool:
    """Whether `x` is a dense tensor of no subclass, outside any compiler, tracer or transform."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, nn.Parameter)
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and torch._C._has_storage(x)  # Not sparse, and not batched by vmap.
        and not (x.is_nested or x.is_neg() or x._is_zerotensor())
    )


def has_dispatch_mode() -> bool:
    """Whether a dispatch mode, such as `make_fx` or a FLOP counter, expects to see every operation."""
    return torch._C._len_torch_dispatch_stack() > 0


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without its slow import in a process that compiles nothing.

    A compiled function that calls `backward()` would otherwise compile pieces of an eager backward pass,
    and lose the link between a tensor and a result that were made in the same piece.
    """
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    return call


def has_kernels(x: Tensor) -> bool:
    return ENABLED and sys.platform == "linux" and (x.is_cpu or (x.is_cuda and not torch.version.hip))
