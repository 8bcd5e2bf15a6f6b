"""Batched fp32 matrix products on a CPU, at nearly full speed on matrices too small for a BLAS library."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from actlab.kernels.library import Library, lanes, source_beside


def source() -> str:
    """For other kernels to use its `multiply`."""
    return source_beside(__file__, "matmul.cpp")


@cache
def library(width: int) -> Library:
    return Library(f"#define MATMUL\n{source()}", width)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for matrices. PyTorch multiplies, or refuses, those that the kernel cannot take.

    The kernel's result does not depend on the number of threads.
    """
    if lanes(b.shape[1]) < 4 or a.shape[1] != len(b) or not a.dtype == b.dtype == torch.float32:
        return a @ b
    (rows, depth), columns = a.shape, b.shape[1]
    out = a.new_empty(rows, columns)
    # A batch of one, whose stride is not used.
    matrices: tuple[Any, ...] = a, 0, *a.stride(), b.contiguous(), 0, columns, out, 0, columns
    library(lanes(columns)).call("matmul", *matrices, 1, rows, columns, depth, torch.get_num_threads())
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:  # type: ignore[override]
        (x, weight), (for_x, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return product(g, weight) if for_x else None, product(g.T, x) if for_weight else None


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` without a bias."""
    return _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
