"""The text network, with Muon for its blocks' matrices and Adam for the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from actlab.activations import Activation
from actlab.tasks.kernels import KernelEngine
from actlab.tasks.optimiser import Optimiser, nesterov
from actlab.tasks.text import cpu
from actlab.tasks.text.network import Network
from actlab.tasks.text.recipe import Recipe

MUON, ADAM = range(2)
BETAS = 0.8, 0.95


def schedule(recipe: Recipe, steps: int) -> Tensor:
    """Both rates at each step: level for half the run, then a line to zero. Adam's is bias-corrected."""
    step = torch.arange(1, steps + 1)
    shape = (2 * (steps + 1 - step) / steps).clamp(max=1)
    correction = (1 - BETAS[1] ** step).sqrt() / (1 - BETAS[0] ** step)
    return torch.stack([recipe.lr * shape, recipe.adam_lr * shape * correction], dim=1)


class MuonAndAdam(Optimiser):
    def __init__(self, network: Network, recipe: Recipe, device: str, dtype: torch.dtype) -> None:
        grouped = (
            (parameter, MUON if name.startswith("blocks") and parameter.dim() == 2 else ADAM)
            for name, parameter in network.named_parameters()
        )
        super().__init__(grouped, device, dtype)
        self.squares = {
            i: torch.zeros_like(p) for i, p in enumerate(self.parameters) if self.groups[i] == ADAM
        }
        self.momentum = recipe.momentum

    def state(self) -> list[Tensor]:
        return [*self.velocities, *self.squares.values()]

    @torch.no_grad()
    def update(self, grads: Sequence[Tensor | None], rates: Tensor) -> None:
        matrices, directions = [], []
        for index, (parameter, velocity, grad) in enumerate(
            zip(self.parameters, self.velocities, grads, strict=True)
        ):
            if grad is None:
                continue
            if self.groups[index] == MUON:
                matrices.append(parameter)
                directions.append(nesterov(velocity, grad, self.momentum))
            else:
                size = self.squares[index].lerp_(grad * grad, 1 - BETAS[1]).sqrt()
                parameter.sub_(rates[ADAM] * velocity.lerp_(grad, 1 - BETAS[0]) / (size + 1e-8))
        for matrix, direction in zip(matrices, self.orthogonalise(directions), strict=True):
            # A taller matrix takes a longer step, so that each output moves as far whatever the hidden width.
            matrix.sub_(rates[MUON] * max(1, len(matrix) / matrix.shape[1]) ** 0.5 * direction.float())


class TextEngine(KernelEngine):
    network: Network

    def __init__(
        self, activation: Activation, recipe: Recipe, device: str, dtype: torch.dtype, plain: bool = False
    ) -> None:
        super().__init__(device, dtype, dtype == torch.float32 and not plain)
        self.network = Network(activation, recipe).to(device)
        self.optimiser = MuonAndAdam(self.network, recipe, device, dtype)
        self.device_type = torch.device(device).type

    def logits(self, *inputs: Tensor) -> Tensor:
        if self.kernels and self.kernels_ready(None, cpu.libraries):
            self.execution_mode = "C++ attention"
            return cpu.logits(self.network, *inputs)
        if self.dtype == torch.float32:
            return self.network(*inputs)
        # A CUDA graph allows no cache.
        with torch.autocast(self.device_type, self.dtype, cache_enabled=False):
            return self.network(*inputs).float()
