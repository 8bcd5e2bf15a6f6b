"""A byte-level GPT: pre-norm blocks with rotary attention and `actlab.FeedForward`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.activations import Activation, FeedForward, reset_activations, resolve
from actlab.tasks.seeds import stream
from actlab.tasks.text.recipe import HEAD_WIDTH, Recipe


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention. In bf16 on a CPU, PyTorch's fused kernel is slow on short sequences."""
    length = query.shape[-2]
    if not (query.is_cpu and query.dtype == torch.bfloat16 and length <= 256):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)
    future = query.new_full((length, length), -torch.inf).triu(1)
    return future.add(query @ key.mT, alpha=HEAD_WIDTH**-0.5).softmax(-1) @ value


def rotate_and_attend(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """From queries, keys and values (count, length, 3 x width) to the outputs (count, length, width)."""
    query, key, value = qkv.unflatten(-1, (3, -1, HEAD_WIDTH)).unbind(2)
    cos, sin = cos.to(value.dtype), sin.to(value.dtype)
    query, key = (each * cos + each.roll(HEAD_WIDTH // 2, -1) * sin for each in (query, key))
    mixed = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.out(rotate_and_attend(self.qkv(x), cos, sin))


class Block(nn.Module):
    def __init__(self, activation: Activation, recipe: Recipe) -> None:
        super().__init__()
        self.attention = Attention(recipe.width)
        hidden = recipe.hidden(activation.expansion)
        self.feed_forward = FeedForward(recipe.width, hidden, activation, gated=recipe.gated, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(norm(x), cos, sin)
        return x + self.feed_forward(norm(x))


class Network(nn.Module):
    """Takes bytes shaped (count, length), as int64, and gives the logits of each next byte."""

    cos: Tensor
    sin: Tensor

    def __init__(self, activation: Activation, recipe: Recipe) -> None:
        super().__init__()
        other = resolve("gelu") if recipe.alternate else activation
        with torch.random.fork_rng(devices=[]):  # `reset` draws the real weights
            self.embedding = nn.Embedding(256, recipe.width)
            self.blocks = nn.ModuleList(
                Block((activation, other)[i % 2], recipe) for i in range(recipe.layers)
            )
            self.head = nn.Linear(recipe.width, 256, bias=False)
        angles = torch.arange(recipe.context)[:, None, None] * 1000.0 ** -torch.linspace(
            0, 1, HEAD_WIDTH // 2
        )
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        """Starts afresh, in place. Layers that write to the residual stream or the logits start small.

        Hidden units are drawn one after another, on the CPU, so a narrower block gets the first of them. A
        gate gets the weights of the `up` layer whose place before the activation it takes.
        """
        layers = {
            name: each for name, each in self.named_modules() if isinstance(each, nn.Embedding | nn.Linear)
        }
        for name, layer in layers.items():
            block, _, kind = name.rpartition(".")
            if f"{block}.gate" in layers:
                name = {"gate": f"{block}.up", "up": f"{block}.gate"}.get(kind, name)
            gain = 0.1 if kind in ("out", "down", "head") else 1.0
            std = gain * layer.in_features**-0.5 if isinstance(layer, nn.Linear) else 1.0
            units = layer.weight.T if kind == "down" else layer.weight
            units.copy_(std * torch.randn(units.shape, generator=stream(seed, name), device="cpu"))
        reset_activations(self, seed)

    def forward(self, text: Tensor) -> Tensor:
        x, length = self.embedding(text), text.shape[1]
        for block in self.blocks:
            x = block(x, self.cos[:length], self.sin[:length])
        return self.head(norm(x))
