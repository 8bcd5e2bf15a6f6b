"""One training step and one test batch: the two things that a faster path may replace."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.activations import Activation
from actlab.tasks.devices import has_bf16
from actlab.tasks.vision import network, winograd
from actlab.tasks.vision.augment import move
from actlab.tasks.vision.optimiser import Optimiser
from actlab.tasks.vision.recipe import Recipe

Loss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
Update = Callable[[Sequence[Tensor | None], Tensor], None]


class Engine:
    """A network and its optimiser, run operation by operation. Nothing in here waits for the device."""

    compiles = False

    def __init__(
        self,
        activation: Activation,
        recipe: Recipe,
        classes: int,
        device: str,
        dtype: torch.dtype,
        plain: bool = False,
    ) -> None:
        fewer_products = device == "cpu" and dtype == torch.float32 and not plain
        convolve = winograd.convolve if fewer_products else network.convolve
        self.path = "Winograd" if fewer_products else "plain"
        self.network = network.Network(activation, recipe, classes, convolve).to(device)
        half = dtype.itemsize == 2 and has_bf16(device)
        self.optimiser = Optimiser(self.network, recipe, torch.bfloat16 if half else torch.float32)
        self.device, self.dtype, self.smoothing = device, dtype, recipe.smoothing

    def logits(self, pixels: Tensor, moves: Tensor) -> Tensor:
        return self.network(self.network.normalise(move(pixels, moves)).to(self.dtype)).float()

    def loss(self, pixels: Tensor, moves: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, in fp32 because the sum can pass fp16's range, and the step's vital signs.

        Those are the mean loss and the spread: how far the logits differ from image to image.
        """
        logits = self.logits(pixels, moves)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.smoothing, reduction="sum")
        return loss, torch.stack([loss / len(labels), (logits - logits[:1]).abs().mean()]).detach()

    def descend(
        self, loss: Loss, update: Update, pixels: Tensor, moves: Tensor, labels: Tensor, rates: Tensor
    ) -> Tensor:
        total, signs = loss(pixels, moves, labels)
        parameters = self.optimiser.parameters
        grads = iter(
            torch.autograd.grad(total, [p for p in parameters if p.requires_grad], allow_unused=True)
        )
        update([next(grads) if p.requires_grad else None for p in parameters], rates)
        return signs

    def step(self, pixels: Tensor, moves: Tensor, labels: Tensor, rates: Tensor) -> Tensor:
        """Trains on one batch and gives its vital signs."""
        return self.descend(self.loss, self.optimiser.update, pixels, moves, labels, rates)

    def predict(self, pixels: Tensor, moves: Tensor) -> Tensor:
        with torch.no_grad():
            return self.logits(pixels, moves)

    def prepare(self, pixels: Tensor, moves: Tensor, labels: Tensor, rates: Tensor) -> None:
        """Compiles what this path needs, given a fresh network and a first batch. May change weights."""
