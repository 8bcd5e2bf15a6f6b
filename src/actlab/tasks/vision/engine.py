"""The vision network and its optimiser, on the path that suits the device."""

import torch
from torch import Tensor

from actlab.activations import Activation
from actlab.tasks.engine import Engine
from actlab.tasks.vision import fourier, network, winograd
from actlab.tasks.vision.augment import move
from actlab.tasks.vision.network import Network
from actlab.tasks.vision.optimiser import MuonAndSGD
from actlab.tasks.vision.recipe import Recipe


class VisionEngine(Engine):
    """Its inputs are raw pixels and their moves. The path is chosen by rule, never by a timing."""

    network: Network

    def __init__(
        self,
        activation: Activation,
        recipe: Recipe,
        classes: int,
        device: str,
        dtype: torch.dtype,
        plain: bool = False,
    ) -> None:
        convolve: network.Convolve = network.convolve
        if device == "cpu" and not plain:
            convolve, self.path = (
                (winograd.convolve, "Winograd") if dtype == torch.float32 else (fourier.convolve, "Fourier")
            )
        # On Apple GPUs, batch norm's gradient is wrong for channels-last maps (pytorch/pytorch#175189).
        self.layout = torch.contiguous_format if device == "mps" else torch.channels_last
        self.network = Network(activation, recipe, classes, convolve)
        self.network.to(device, memory_format=self.layout)  # type: ignore[call-overload]
        self.optimiser = MuonAndSGD(self.network, recipe, device, dtype)
        self.device, self.dtype, self.smoothing = device, dtype, recipe.smoothing
        self.detailed = bool(recipe.focus)

    def logits(self, *inputs: Tensor) -> Tensor:
        return self.network(
            self.network.normalise(move(*inputs)).to(self.dtype).contiguous(memory_format=self.layout)
        ).float()
