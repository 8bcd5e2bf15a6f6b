"""A model that `actlab train --model` saved, ready for use."""

from typing import Any

import torch
from torch import Tensor, nn

from actlab.activations import Activation
from actlab.errors import UsageError
from actlab.tasks.model.architectures import ModelLike, restore_architecture
from actlab.tasks.model.images import ImageNetwork
from actlab.tasks.model.network import assemble, logits_of
from actlab.tasks.model.recipe import ImageRecipe, TextRecipe
from actlab.tasks.model.tokens import Tokenizer, score_text
from actlab.tasks.vision.classifier import Classifier


class TokenModel(nn.Module):
    """A language model with its tokenizer. From tokens (count, length), it gives next-token logits."""

    def __init__(self, network: nn.Module, tokenizer: Tokenizer, context: int) -> None:
        super().__init__()
        self.network, self.tokenizer, self.context = network, tokenizer, context

    def forward(self, tokens: Tensor) -> Tensor:
        return logits_of(self.network(tokens))

    def preprocess(self, text: str) -> Tensor:
        """Its tokens, as a batch of one."""
        return self.tokenizer.encode(text)[None].to(next(self.parameters()).device, torch.int64)

    @torch.no_grad()
    def bits_per_byte(self, text: str) -> float:
        if len(tokens := self.preprocess(text)[0]) < 2:
            raise UsageError("The text must be at least two tokens long, since the first is not predicted.")
        return score_text(self, tokens, self.tokenizer.bytes_per_token(text, tokens), self.context, batch=8)


def build(activation: Activation, description: dict[str, Any], model: ModelLike | None) -> nn.Module:
    architecture = restore_architecture(description["model"], model)
    if "classes" in description:
        sizes = description["sizes"]
        network, _ = assemble(architecture, sizes, activation, ImageRecipe(**description["recipe"]), 0)
        wrapped: Any = ImageNetwork(network, sizes["image_size"])
        return Classifier(wrapped, description["classes"], description["image_size"])
    recipe = TextRecipe(**description["recipe"])
    sizes = {"vocab_size": description["vocab_size"], "context": recipe.context}
    network, _ = assemble(architecture, sizes, activation, recipe, 0)
    return TokenModel(network, Tokenizer(description["tokenizer"]), recipe.context)
