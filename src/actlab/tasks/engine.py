"""One training step and one test batch: the two things that a CUDA graph may replace."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.tasks.optimiser import Optimiser

Arguments = tuple[Tensor, ...]
Function = Callable[..., Tensor]
Loss = Callable[..., tuple[Tensor, Tensor]]
Update = Callable[[Sequence[Tensor | None], Tensor], None]


@dataclass(frozen=True)
class Graphs:
    steps: dict[torch.Size, Function]
    """By the shape of the first input."""
    predict: Function
    batch: int
    """The one batch size that they take."""


class Engine(ABC):
    """A network and its optimiser. Nothing in here waits for the device.

    A batch is some inputs and then the labels; a step takes a batch and then a row of rates.
    """

    network: nn.Module
    optimiser: Optimiser
    device: str
    smoothing = 0.0
    detailed = False
    """Whether the vital signs go on with each example's own loss, without smoothing."""
    path = "plain"
    graphs: Graphs | None = None
    tried_graphs = False

    @abstractmethod
    def logits(self, *inputs: Tensor) -> Tensor:
        """In fp32, with the classes last."""

    def loss(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, in fp32 because the sum can pass fp16's range, and the step's vital signs.

        Those are the mean loss and the spread: how far the logits differ from one example to another.
        """
        logits, labels = self.logits(*batch[:-1]), batch[-1].flatten()
        loss = F.cross_entropy(logits.flatten(0, -2), labels, label_smoothing=self.smoothing, reduction="sum")
        logits = logits.detach()
        signs = torch.stack([loss.detach() / len(labels), (logits - logits[:1]).abs().mean()])
        if self.detailed:
            signs = torch.cat([signs, F.cross_entropy(logits.flatten(0, -2), labels, reduction="none")])
        return loss, signs

    def descend(self, loss: Loss, update: Update, *arguments: Tensor) -> Tensor:
        total, signs = loss(*arguments[:-1])
        parameters = self.optimiser.parameters
        grads = iter(
            torch.autograd.grad(total, [p for p in parameters if p.requires_grad], allow_unused=True)
        )
        update([next(grads) if p.requires_grad else None for p in parameters], arguments[-1])
        return signs

    def step(self, *arguments: Tensor) -> Tensor:
        """Trains on one batch and gives its vital signs."""
        if self.graphs:
            return self.graphs.steps[arguments[0].shape](*arguments)
        return self.descend(self.loss, self.optimiser.update, *arguments)

    @torch.no_grad()
    def predict(self, *inputs: Tensor) -> Tensor:
        """The logits of up to a training batch of inputs."""
        if not self.graphs:
            return self.logits(*inputs)
        count = len(inputs[0])
        if count < self.graphs.batch:
            filled = torch.arange(self.graphs.batch, device=self.device) % count
            inputs = tuple(each[filled] for each in inputs)
        return self.graphs.predict(*inputs)[:count]
