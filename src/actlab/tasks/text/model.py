"""A trained text network, ready for use."""

from typing import Any

import torch
from torch import Tensor, nn

from actlab.activations import Activation
from actlab.errors import UsageError
from actlab.tasks.text.network import Network
from actlab.tasks.text.recipe import Recipe
from actlab.tasks.text.trainer import bits_per_byte


class LanguageModel(nn.Module):
    """Calling it calls the network, which reads at most `context` bytes at a time."""

    def __init__(self, network: Network, context: int) -> None:
        super().__init__()
        self.network, self.context = network, context

    def forward(self, text: Tensor) -> Tensor:
        if text.shape[1] > self.context:
            raise UsageError(
                f"The network reads at most {self.context} bytes, not {text.shape[1]:,}. Cut the text."
            )
        return self.network(text)

    def preprocess(self, text: str) -> Tensor:
        """Its UTF-8 bytes, as a batch of one."""
        return torch.tensor([list(text.encode())], dtype=torch.int64, device=self.network.cos.device)

    @torch.no_grad()
    def bits_per_byte(self, text: str) -> float:
        if len(encoded := self.preprocess(text)[0]) < 2:
            raise UsageError("The text must be at least two bytes long, since the first is not predicted.")
        return bits_per_byte(self.network, encoded, self.context, batch=32)


def build(activation: Activation, description: dict[str, Any]) -> LanguageModel:
    recipe = Recipe(**description["recipe"])
    return LanguageModel(Network(activation, recipe), recipe.context)
