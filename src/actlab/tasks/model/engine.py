"""A step of any model: eager PyTorch, under autocast on a GPU, with AdamW and clipping in one kernel."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.adamw import adamw

from actlab.tasks.engine import Engine, Step
from actlab.tasks.model.network import logits_of
from actlab.tasks.model.recipe import Recipe
from actlab.tasks.optimiser import Optimiser


def schedule(recipe: Recipe, steps: int) -> Tensor:
    """The rate at each step, on the CPU: a line up to `lr`, then half a cosine down towards zero."""
    step, rising = torch.arange(steps, dtype=torch.float64), round(recipe.warmup * steps)
    falling = (1 + torch.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2
    return recipe.lr * torch.where(step < rising, (step + 1) / max(1, rising), falling)


class AdamW(Optimiser):
    """PyTorch's fused AdamW. Only matrices and filters decay, but for those that a timm model exempts."""

    def __init__(self, network: nn.Module, recipe: Recipe, device: str) -> None:
        exempt = {
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in network.named_modules()
            for name in getattr(module, "no_weight_decay", tuple)()
        }
        decays = (
            (parameter, recipe.weight_decay * (parameter.dim() > 1 and name not in exempt))
            for name, parameter in network.named_parameters()
            if parameter.requires_grad
        )
        super().__init__(decays, device, torch.float32)
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.counts = [torch.zeros((), device=device) for _ in self.parameters]
        self.recipe = recipe

    def state(self) -> list[Tensor]:
        return [*self.velocities, *self.squares, *self.counts]

    @torch.no_grad()
    def update(self, grads: Sequence[Tensor | None], rates: Tensor) -> None:
        """Each gradient must have its parameter's strides, as those that `backward` leaves do."""
        recipe, divisor = self.recipe, None
        dense = {index: grad.to_dense() for index, grad in enumerate(grads) if grad is not None}
        if recipe.clip:
            divisor = (nn.utils.get_total_norm(list(dense.values())) / recipe.clip).clamp(min=1)
            if divisor.is_mps:  # PyTorch divides inside the fused kernel only on other devices.
                dense, divisor = {index: grad / divisor for index, grad in dense.items()}, None
        for decay in dict.fromkeys(self.groups):
            chosen = [index for index in dense if self.groups[index] == decay]
            parameters, gradients, means, squares, counts = (
                [tensors[index] for index in chosen]  # type: ignore[index]
                for tensors in (self.parameters, dense, self.velocities, self.squares, self.counts)
            )
            adamw(
                parameters, gradients, means, squares, [], counts, fused=True, grad_scale=divisor,
                beta1=recipe.beta1, beta2=recipe.beta2, lr=float(rates), weight_decay=decay, eps=1e-8,
                amsgrad=False, maximize=False,
            )  # fmt: skip


class ModelEngine(Engine):
    """It is never captured as a CUDA graph: a user's `forward` may branch on values, as experts do."""

    capturable = False

    def __init__(self, network: nn.Module, recipe: Recipe, device: str, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.network, self.recipe = network.to(device), recipe
        self.optimiser = AdamW(self.network, recipe, device)

    def output(self, *inputs: Tensor) -> Any:
        mixed = self.dtype != torch.float32
        with torch.autocast(torch.device(self.device).type, self.dtype) if mixed else nullcontext():
            return self.network(*inputs)

    def logits(self, *inputs: Tensor) -> Tensor:
        return logits_of(self.output(*inputs)).float()

    def _forward(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss with any auxiliary one, and the metrics of `Engine.loss`."""
        output, recipe = self.output(*batch[:-1]), self.recipe
        logits = logits_of(output).float()
        loss = F.cross_entropy(logits.flatten(0, -2), batch[-1].flatten(), label_smoothing=recipe.smoothing)
        some = logits.detach()[..., :64]  # Enough to see a collapse, without passes over a whole vocabulary.
        metrics = torch.stack([loss.detach(), (some - some[:1]).abs().mean()])
        auxiliary = (
            output.get("aux_loss") if isinstance(output, Mapping) else getattr(output, "aux_loss", None)
        )
        return loss if auxiliary is None else loss + recipe.aux_loss * auxiliary, metrics

    def plain_step(self, step: Step) -> Tensor:
        if not self.network.training:
            self.enter(step.stage)
        loss, metrics = self._forward(*step.batch)
        loss.backward()  # Unlike `autograd.grad`, this works with re-entrant checkpointing.
        parameters = self.optimiser.parameters
        self.optimiser.update([parameter.grad for parameter in parameters], step.rates)
        for parameter in parameters:
            parameter.grad = None
        return metrics
