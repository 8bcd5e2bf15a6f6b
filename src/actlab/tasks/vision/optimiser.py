"""Muon for the convolutions and Nesterov SGD for the rest."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from actlab.tasks.optimiser import Optimiser, nesterov, orthogonalise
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


class MuonAndSGD(Optimiser):
    def __init__(self, network: Network, recipe: Recipe, device: str, dtype: torch.dtype) -> None:
        grouped = (
            (parameter, _GROUPS.get(type(module), ACTIVATIONS))
            for module in network.modules()
            for parameter in module.parameters(recurse=False)
            if parameter.requires_grad
        )
        super().__init__(grouped, device, dtype)
        self.momentum, self.sgd_momentum = recipe.momentum, recipe.sgd_momentum

    @torch.no_grad()
    def update(self, grads: Sequence[Tensor | None], rates: Tensor) -> None:
        filters, directions = [], []
        for parameter, group, velocity, grad in zip(
            self.parameters, self.groups, self.velocities, grads, strict=True
        ):
            if grad is None:
                continue
            momentum = self.momentum if group == FILTERS else self.sgd_momentum
            if group != FILTERS:
                grad = grad + rates[group, 1] * parameter
            direction = nesterov(velocity, grad, momentum)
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
