"""The vision network and its optimiser, on the path that suits the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from actlab.activations import Activation
from actlab.tasks.devices import has_bf16
from actlab.tasks.engine import FastPath, Step
from actlab.tasks.kernels import KernelEngine
from actlab.tasks.vision import network
from actlab.tasks.vision.augment import jitter, move, resize
from actlab.tasks.vision.cpu import forward, fourier, winograd
from actlab.tasks.vision.network import Network
from actlab.tasks.vision.optimiser import MuonAndSGD
from actlab.tasks.vision.recipe import Recipe


class Stage(NamedTuple):
    """A stretch of training in which every step runs the same operations."""

    side: int
    """What the images are resized to."""
    jitter: bool = False
    whitening: bool = True
    """Whether the whitening layer's bias still trains. Its gradient needs the costliest input gradient."""
    frozen: int = 0
    """How many of `Network.parts` have stopped training. Their norms use the running statistics."""


class VisionEngine(KernelEngine):
    """Its inputs are raw pixels, their moves and, with jitter, their changes of light: see `augment`.

    The path is chosen by rule, never by a timing.
    """

    network: Network
    optimiser: MuonAndSGD

    def __init__(
        self,
        activation: Activation,
        recipe: Recipe,
        classes: int,
        device: str,
        dtype: torch.dtype,
        plain: bool = False,
    ) -> None:
        super().__init__(device, dtype, not plain)
        convolve: network.Convolve = network.convolve
        if device == "cpu" and not plain and dtype != torch.float32:
            convolve, self.execution_mode = fourier.convolve, "Fourier"
        elif self.kernels:
            convolve, self.execution_mode = winograd.convolve, "Winograd"
        # On Apple GPUs, batch norm's gradient is wrong for channels-last maps (pytorch/pytorch#175189).
        self.layout = torch.contiguous_format if device == "mps" else torch.channels_last
        self.network = Network(activation, recipe, classes, convolve)
        self.network.to(device, memory_format=self.layout)  # type: ignore[call-overload]
        self.optimiser = MuonAndSGD(self.network, recipe, device, dtype)
        self.smoothing, self.example_losses = recipe.smoothing, bool(recipe.focus)
        self.most_values_per_pixel = max(24, recipe.width1, recipe.width2 / 4, recipe.width3 / 16)

    def enter(self, stage: Stage) -> None:
        super().enter(stage)
        for part in self.network.parts[: stage.frozen]:
            nn.ModuleList(part).eval()
        for parameter, (index, _) in zip(self.optimiser.parameters, self.optimiser.groups, strict=True):
            parameter.requires_grad_(index >= stage.frozen)
        self.network.whiten.bias.requires_grad_(stage.whitening and not stage.frozen)

    def test_inputs(self, batch: Sequence[Tensor]) -> Sequence[Tensor]:
        return batch[:2]

    def side(self, pixels: Tensor) -> int:
        return self.stage.side if self.stage and self.network.training else pixels.shape[1]

    def logits(self, *inputs: Tensor) -> Tensor:
        pixels, moves, *light = inputs
        pixels = resize(jitter(pixels, *light) if light else pixels, self.side(pixels))
        side = pixels.shape[1]
        if self.kernels and self.kernels_ready(
            side, lambda: forward.libraries(self.network, side, self.dtype)
        ):
            return forward.logits(self.network, pixels, moves, self.dtype).float()
        images = self.network.normalise(move(pixels, moves))
        return self.network(images.to(self.dtype).contiguous(memory_format=self.layout)).float()

    def give_up_kernels(self) -> None:
        super().give_up_kernels()
        if self.execution_mode == "Winograd":
            self.execution_mode = "plain"
            for module in self.network.modules():
                if isinstance(module, network.Conv):
                    module.convolve = network.convolve

    def fast_path(self, example: Step) -> FastPath:
        """Triton kernels on NVIDIA GPUs from Ampere on, if 32-bit offsets reach across the largest map."""
        largest = example.batch[0][..., 0].numel() * self.most_values_per_pixel
        if self.device == "cpu" or torch.version.hip or not has_bf16(self.device) or largest >= 2**31:
            return super().fast_path(example)
        from actlab.tasks.vision.gpu.step import fast_path

        return fast_path(self, self.network, self.optimiser, self.side)
