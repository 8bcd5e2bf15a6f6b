"""`MuonAndSGD`'s update of one filter bank, in a third as many kernels as PyTorch's operations take."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actlab.tasks.optimiser import NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS
from actlab.tasks.vision.gpu.launch import launch
from actlab.tasks.vision.gpu.norm import add_to


@triton.jit(do_not_specialize=["terms"])
def _momentum(
    terms_at, velocity_at, weight_at, x_at, squares_at, size, terms, momentum, BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
):  # fmt: skip
    """Writes Nesterov's direction, and adds up its squares and the weight's."""
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = place < size
    partial = tl.zeros((BLOCK_T, BLOCK), tl.float32)
    for first in range(0, terms, BLOCK_T):
        term = first + tl.arange(0, BLOCK_T)[:, None]
        partial += tl.load(terms_at + (term * size + place[None, :]), (term < terms) & inside[None, :], 0.0)
    grad = tl.sum(partial, 0)
    velocity = momentum * tl.load(velocity_at + place, inside, 0.0) + grad
    direction, weight = grad + momentum * velocity, tl.load(weight_at + place, inside, 0.0)
    tl.debug_barrier()  # several threads may read each velocity, and one of them writes it
    tl.store(velocity_at + place, velocity, inside)
    tl.store(x_at + place, direction.to(x_at.dtype.element_ty), inside)
    add_to(squares_at, tl.sum(direction * direction), None)
    add_to(squares_at + 1, tl.sum(weight * weight), None)


@triton.jit
def _product(
    a_at, b_at, out_at, squares_at, rate_at, alpha, beta, power, rows: tl.constexpr, columns: tl.constexpr,
    depth: tl.constexpr, GRAM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`a @ b.T` if GRAM, else `alpha * a @ b + beta * b`; divided by that power of the direction's norm.

    With `rate_at`, `out_at` is the weight, which is rescaled and then takes that step against the result.
    """
    across = (columns + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // across * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, depth, BLOCK_K):
        along, down = first + tl.arange(0, BLOCK_K)[None, :], first + tl.arange(0, BLOCK_K)[:, None]
        a = tl.load(a_at + (row * depth + along), (row < rows) & (along < depth), 0.0)
        place = column * depth + down if GRAM else down * columns + column
        b = tl.load(b_at + place, (column < columns) & (down < depth), 0.0)
        total = tl.dot(a, b, total, input_precision="tf32x3")
    place, inside = row * columns + column, (row < rows) & (column < columns)
    if not GRAM:
        total = alpha * total + beta * tl.load(b_at + place, inside, 0.0).to(tl.float32)
    norm = tl.sqrt(tl.load(squares_at).to(tl.float32)) + 1e-7
    total *= 1 / (tl.where(power > 0, norm, 1.0) * tl.where(power > 1, norm, 1.0))
    if rate_at is not None:
        scale = tl.sqrt(rows / tl.load(squares_at + 1).to(tl.float32))
        total = tl.load(out_at + place, inside, 0.0) * scale - tl.load(rate_at) * total
    tl.store(out_at + place, total.to(out_at.dtype.element_ty), inside)


def update(
    weight: Tensor, velocity: Tensor, terms: Tensor, rate: Tensor, momentum: float, squares: Tensor,
    dtype: torch.dtype,
) -> None:  # fmt: skip
    """One step on a channels-last `weight`, whose gradient is the sum of `terms` (terms, rows, columns).

    `squares` is two zeros in fp64, and `dtype` that of the Newton-Schulz steps.
    """
    (a, b, c), (count, rows, columns) = NEWTON_SCHULZ, terms.shape
    x = terms.new_empty((rows, columns), dtype=dtype)
    wide, high = (128, 32) if count > 16 else (1024, 4)
    tensors = terms, velocity, weight, x, squares
    launch(_momentum, triton.cdiv(x.numel(), wide), *tensors, x.numel(), count, momentum, wide, high)

    def product(
        left: Tensor, right: Tensor, alpha: float, beta: float, power: float, last: bool = False
    ) -> Tensor:
        gram = not alpha
        width = rows if gram else right.shape[1]
        out = weight if last else x.new_empty((rows, width))
        programs, depth = triton.cdiv(rows, 64) * triton.cdiv(width, 64), left.shape[1]
        numbers = alpha, beta, power, rows, width, depth, gram, 64, 128 if gram else 64
        launch(_product, programs, left, right, out, squares, rate if last else None, *numbers, num_stages=3)
        return out

    for index in range(NEWTON_SCHULZ_STEPS):
        power = float(index == 0)  # the first step also divides the direction by its norm
        gram = product(x, x, 0.0, 0.0, 2 * power)
        x = product(product(gram, gram, c, b, 0.0), x, 1.0, a, power, index == NEWTON_SCHULZ_STEPS - 1)
