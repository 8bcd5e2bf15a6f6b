"""The text network's forward pass in fp32 on a CPU: C++ kernels for attention and the matrix products."""

from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.kernels import matmul
from actlab.kernels.cpu import fill, inline_function
from actlab.kernels.expr import symbol
from actlab.kernels.library import Library, lanes
from actlab.kernels.matmul import linear
from actlab.kernels.program import KernelSpec
from actlab.tasks.text.network import Block, Network, norm, rotate_and_attend
from actlab.tasks.text.recipe import HEAD_WIDTH


def logits(network: Network, text: Tensor) -> Tensor:
    x, length = network.embedding(text), text.shape[1]
    for block in cast(list[Block], network.blocks):
        if block is network.blocks[0]:  # Its input is one of 256 embeddings, so each is projected once.
            qkv = F.embedding(text, linear(norm(network.embedding.weight), block.attention.qkv.weight))
        else:
            qkv = linear(norm(x), block.attention.qkv.weight)
        x = x + linear(attend(qkv, network.cos[:length], network.sin[:length]), block.attention.out.weight)
        layers, normed = block.feed_forward, norm(x)
        up = linear(normed, layers.up.weight)
        if layers.gate is None:
            hidden = layers.activation(up)
        else:
            up = up if layers.up_activation is None else layers.up_activation(up)
            hidden = layers.activation(linear(normed, layers.gate.weight)) * up
        x = x + linear(hidden, layers.down.weight)
    return linear(norm(x), network.head.weight)


def libraries() -> list[Library]:
    return [_library(), matmul.library(lanes())]


def attend(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`rotate_and_attend`. The kernel takes lengths that are a multiple of two vectors."""
    if qkv.shape[1] % (2 * lanes()):
        return rotate_and_attend(qkv, cos, sin)
    return _Attention.apply(qkv.contiguous(), cos.contiguous(), sin.contiguous())


@cache
def _library() -> Library:
    code = fill(
        Path(__file__).with_name("attention.cpp.in"),
        torch.float32,
        head_width=HEAD_WIDTH,
        scale=HEAD_WIDTH**-0.5,
        exponential=inline_function("exponential", KernelSpec(symbol("x").exp(), torch.float32), 4),
    )
    return Library(matmul.source() + code, lanes())


class _Attention(torch.autograd.Function):
    """Saves only its input: the backward pass works out the softmax again."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(qkv, cos, sin)
        out = qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)
        ctx.sizes = *qkv.shape[:2], out.shape[2] // HEAD_WIDTH
        _library().call("attend", qkv, cos, sin, None, out, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        qkv, cos, sin = ctx.saved_tensors
        d_qkv = torch.empty_like(qkv)
        _library().call("attend", qkv, cos, sin, g.contiguous(), d_qkv, *ctx.sizes)
        return d_qkv, None, None
