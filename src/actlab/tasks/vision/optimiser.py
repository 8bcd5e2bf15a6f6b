"""Muon for the convolutions and Nesterov SGD for the rest, as tensor operations that never ask the host."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.tasks.vision.network import Conv, Head, Network, Norm, Shortcut, Whitening
from actlab.tasks.vision.recipe import Recipe

FILTERS, BIASES, HEAD, WHITENING, ACTIVATIONS = range(5)
_GROUPS = {Conv: FILTERS, Shortcut: FILTERS, Norm: BIASES, Head: HEAD, Whitening: WHITENING}


def schedule(recipe: Recipe, steps: int, whiten_steps: int) -> Tensor:
    """The rate and the weight decay of each group at each step, shaped (steps, groups, 2)."""
    start = torch.tensor([recipe.lr, recipe.bias_lr, recipe.head_lr, recipe.bias_lr, recipe.activation_lr])
    lengths = torch.full((5,), float(steps))
    lengths[WHITENING] = min(whiten_steps, steps)
    rates = start * ((lengths - torch.arange(steps)[:, None]) / lengths.clamp(min=1)).clamp(min=0)
    decay = torch.zeros(5)
    for group in (BIASES, HEAD, WHITENING):
        decay[group] = recipe.weight_decay * recipe.batch / start[group]
    return torch.stack([rates, decay.expand_as(rates)], dim=2)


def orthogonalise(matrices: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Three Newton-Schulz steps, which take each matrix's singular values towards 1.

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


class Optimiser:
    def __init__(self, network: Network, recipe: Recipe, dtype: torch.dtype) -> None:
        """`dtype` is that of the Newton-Schulz steps."""
        owned = [
            (parameter, _GROUPS.get(type(module), ACTIVATIONS))
            for module in network.modules()
            for parameter in module.parameters(recurse=False)
            if parameter.requires_grad
        ]
        self.parameters = [parameter for parameter, _ in owned]
        self.groups = [group for _, group in owned]
        self.velocities = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.momentum, self.sgd_momentum, self.dtype = recipe.momentum, recipe.sgd_momentum, dtype

    def reset(self) -> None:
        for velocity in self.velocities:
            velocity.zero_()

    @torch.no_grad()
    def update(self, grads: Sequence[Tensor | None], rates: Tensor) -> None:
        """One step. `rates` is a row of `schedule`."""
        filters, directions = [], []
        for parameter, group, velocity, grad in zip(
            self.parameters, self.groups, self.velocities, grads, strict=True
        ):
            if grad is None:
                continue
            momentum = self.momentum if group == FILTERS else self.sgd_momentum
            if group != FILTERS:
                grad = grad + rates[group, 1] * parameter
            direction = grad + momentum * velocity.mul_(momentum).add_(grad)
            if group == FILTERS:
                filters.append(parameter.permute(0, 2, 3, 1))
                directions.append(direction.permute(0, 2, 3, 1).flatten(1))
            elif group == ACTIVATIONS:
                # One value may serve a whole map, so its gradient has no size that a rate could be set for.
                parameter.sub_(rates[group, 0] * direction.sign())
            else:
                parameter.sub_(rates[group, 0] * direction)
        for weight, direction in zip(filters, orthogonalise(directions, self.dtype), strict=True):
            rescaled = weight * (math.sqrt(len(weight)) / torch.linalg.vector_norm(weight))
            weight.copy_(rescaled - rates[FILTERS, 0] * direction.reshape(weight.shape).to(weight.dtype))
