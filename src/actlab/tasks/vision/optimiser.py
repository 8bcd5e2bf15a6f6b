"""Muon for the convolutions and Nesterov SGD for the rest."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from actlab.tasks.optimiser import Optimiser, nesterov
from actlab.tasks.vision.network import Conv, Head, Network, Norm, Shortcut, Whitening
from actlab.tasks.vision.recipe import Recipe

FILTERS, BIASES, HEAD, WHITENING, ACTIVATIONS = range(5)
_KINDS = {Conv: FILTERS, Shortcut: FILTERS, Norm: BIASES, Head: HEAD, Whitening: WHITENING}


def schedule(recipe: Recipe, ends: Sequence[int], whiten_steps: int) -> Tensor:
    """Each rate and weight decay, shaped (steps, parts of the network, kinds of parameter, 2).

    Each of `Network.parts` trains until its step in `ends`, by when its rates have fallen to zero.
    """
    start = torch.tensor([recipe.lr, recipe.bias_lr, recipe.head_lr, recipe.bias_lr, recipe.activation_lr])
    lengths = torch.tensor(ends, dtype=torch.float32)[:, None].repeat(1, 5)
    lengths[:, WHITENING].clamp_(max=whiten_steps)
    rates = start * ((lengths - torch.arange(ends[-1])[:, None, None]) / lengths.clamp(min=1)).clamp(min=0)
    decay = torch.zeros(5)
    for kind in (BIASES, HEAD, WHITENING):
        decay[kind] = recipe.weight_decay * recipe.batch / start[kind]
    return torch.stack([rates, decay.expand_as(rates)], dim=-1)


class MuonAndSGD(Optimiser):
    def __init__(self, network: Network, recipe: Recipe, device: str, dtype: torch.dtype) -> None:
        grouped = (
            (parameter, (index, _KINDS.get(type(module), ACTIVATIONS)))
            for index, part in enumerate(network.parts)
            for module in nn.ModuleList(part).modules()
            for parameter in module.parameters(recurse=False)
            if parameter.requires_grad
        )
        super().__init__(grouped, device, dtype)
        self.momentum, self.sgd_momentum = recipe.momentum, recipe.sgd_momentum

    @torch.no_grad()
    def update(self, grads: Sequence[Tensor | None], rates: Tensor) -> None:
        filters, directions = [], []
        for parameter, (part, kind), velocity, grad in zip(
            self.parameters, self.groups, self.velocities, grads, strict=True
        ):
            if grad is None:
                continue
            momentum = self.momentum if kind == FILTERS else self.sgd_momentum
            if kind != FILTERS:
                grad = grad + rates[part, kind, 1] * parameter
            direction = nesterov(velocity, grad, momentum)
            if kind == FILTERS:
                filters.append((parameter.permute(0, 2, 3, 1), rates[part, kind, 0]))
                directions.append(direction.permute(0, 2, 3, 1).flatten(1))
            elif kind == ACTIVATIONS:
                # One value may serve a whole map, so its gradient has no size that a rate could be set for.
                parameter.sub_(rates[part, kind, 0] * direction.sign())
            else:
                parameter.sub_(rates[part, kind, 0] * direction)
        for (weight, rate), direction in zip(filters, self.orthogonalise(directions), strict=True):
            # Filter by filter, since one long sum would depend on the number of threads.
            size = torch.linalg.vector_norm(torch.linalg.vector_norm(weight, dim=(1, 2, 3)))
            rescaled = weight * (math.sqrt(len(weight)) / size)
            weight.copy_(rescaled - rate * direction.reshape(weight.shape).to(weight.dtype))
