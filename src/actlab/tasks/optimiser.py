"""What the tasks' optimisers share. They are tensor operations that never ask the host for a value."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.kernels.matmul import product
from actlab.tasks.devices import has_bf16

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
"""The coefficients of x, x³ and x⁵ in each of Muon's steps, from Keller Jordan's implementation."""
NEWTON_SCHULZ_STEPS = 3


class Optimiser(ABC):
    def __init__(self, grouped: Iterable[tuple[Tensor, Any]], device: str, dtype: torch.dtype) -> None:
        """`grouped` gives each parameter with its place in a row of rates."""
        self.parameters, self.groups = map(list, zip(*grouped, strict=True))
        self.velocities = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.dtype = torch.bfloat16 if dtype.itemsize == 2 and has_bf16(device) else torch.float32
        """That of the Newton-Schulz steps."""
        self.cpu_kernels = False
        """Whether the engine has found that C++ kernels can be used."""

    def orthogonalise(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        if self.cpu_kernels and self.dtype == torch.float32:
            return [orthogonalise_by_gram(matrix) for matrix in matrices]
        return orthogonalise(matrices, self.dtype)

    def state(self) -> list[Tensor]:
        """Every tensor that is carried from step to step."""
        return self.velocities

    def reset(self) -> None:
        for tensor in self.state():
            tensor.zero_()

    @abstractmethod
    def update(self, grads: Sequence[Tensor | None], rates: Tensor) -> None:
        """One step, in place. A parameter without a gradient stays as it is."""


def nesterov(velocity: Tensor, grad: Tensor, momentum: float) -> Tensor:
    """Adds `grad` to `velocity`, and gives the direction to step against."""
    return grad + momentum * velocity.mul_(momentum).add_(grad)


def orthogonalise(matrices: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Muon's Newton-Schulz steps, which take each matrix's singular values towards 1.

    Matrices with the same shorter side go as one batch. Padding with columns of zeros changes no result.
    """
    a, b, c = NEWTON_SCHULZ
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    for rows in sorted({len(matrix) for matrix in wide}):
        members = [index for index, matrix in enumerate(wide) if len(matrix) == rows]
        columns = max([wide[index].shape[1] for index in members])
        x = torch.stack([F.pad(wide[index], (0, columns - wide[index].shape[1])) for index in members])
        x = (x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        for place, index in enumerate(members):
            wide[index] = x[place, :, : wide[index].shape[1]]
    return [new if new.shape == old.shape else new.T for new, old in zip(wide, matrices, strict=True)]


def orthogonalise_by_gram(x: Tensor) -> Tensor:
    """The same steps for one matrix on a CPU, with half the arithmetic if it is long. It needs fp32.

    Each step multiplies x by a polynomial in its Gram matrix. Those commute, so x is needed only twice.
    """
    a, b, c = NEWTON_SCHULZ
    x, tall = x.contiguous(), len(x) > x.shape[1]
    gram = product(x.T, x) if tall else product(x, x.T)
    scale = 1 / (gram.trace().sqrt() + 1e-7)
    gram *= scale * scale
    factors = []
    for step in range(NEWTON_SCHULZ_STEPS):
        factor = product(gram, gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal().add_(a)
        factors.append(factor)
        if step < NEWTON_SCHULZ_STEPS - 1:
            gram = product(product(factor, gram), factor)
    total = reduce(product, factors).mul_(scale)
    return product(x, total) if tall else product(total, x)
