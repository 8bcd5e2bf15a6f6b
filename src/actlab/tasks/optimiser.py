"""What the tasks' optimisers share. They are tensor operations that never ask the host for a value."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.tasks.devices import has_bf16


class Optimiser(ABC):
    def __init__(self, grouped: Iterable[tuple[Tensor, int]], device: str, dtype: torch.dtype) -> None:
        """`grouped` gives each parameter with its place in a row of rates."""
        self.parameters, self.groups = map(list, zip(*grouped, strict=True))
        self.velocities = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.dtype = torch.bfloat16 if dtype.itemsize == 2 and has_bf16(device) else torch.float32
        """That of the Newton-Schulz steps."""

    def reset(self) -> None:
        for velocity in self.velocities:
            velocity.zero_()

    @abstractmethod
    def update(self, grads: Sequence[Tensor | None], rates: Tensor) -> None:
        """One step, in place. A parameter without a gradient stays as it is."""


def nesterov(velocity: Tensor, grad: Tensor, momentum: float) -> Tensor:
    """Adds `grad` to `velocity`, and gives the direction to step against."""
    return grad + momentum * velocity.mul_(momentum).add_(grad)


def orthogonalise(matrices: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Muon's three Newton-Schulz steps, which take each matrix's singular values towards 1.

    Matrices with the same shorter side go as one batch. Padding with columns of zeros changes no result.
    """
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    for rows in sorted({len(matrix) for matrix in wide}):
        members = [index for index, matrix in enumerate(wide) if len(matrix) == rows]
        columns = max([wide[index].shape[1] for index in members])
        x = torch.stack([F.pad(wide[index], (0, columns - wide[index].shape[1])) for index in members])
        x = (x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
        for _ in range(3):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
        for place, index in enumerate(members):
            wide[index] = x[place, :, : wide[index].shape[1]]
    return [new if new.shape == old.shape else new.T for new, old in zip(wide, matrices, strict=True)]
