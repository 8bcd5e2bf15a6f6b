"""The network's forward pass, put together from the kernels. Autograd gives the backward pass."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from actlab.kernels import matmul
from actlab.kernels.library import Library, lanes
from actlab.kernels.matmul import linear
from actlab.tasks.vision.cpu import maps, norm, winograd
from actlab.tasks.vision.cpu.norm import normalise_and_activate, whiten_and_activate
from actlab.tasks.vision.network import Conv, Group, Network, Norm, Shortcut, Whitening


def logits(network: Network, pixels: Tensor, moves: Tensor, dtype: torch.dtype) -> Tensor:
    x = whiten_and_activate(maps.moved_images(network, pixels, moves), network.whiten, network.act, dtype)
    for group in (network.group1, network.group2, network.group3):
        x = _group(group, x)
    return network.head(x)


def _group(group: Group, x: Tensor) -> Tensor:
    h = normalise_and_activate(group.conv1(x), group.norm1, group.act1)
    residual = None
    if group.shortcut is not None:
        shortcut, shortcut_norm = cast(tuple[Shortcut, Norm], group.shortcut)
        residual = normalise_and_activate(_shortcut(shortcut, x), shortcut_norm)
    h = normalise_and_activate(group.conv2(h), group.norm2, group.act2, residual)
    return normalise_and_activate(group.conv3(h), group.norm3, group.act3) if group.deep else h


def _shortcut(shortcut: Shortcut, x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or not winograd.suits(shortcut.weight):
        return shortcut(x)
    pooled = maps.MaxPool.apply(maps.channels_last(x))
    return maps.channels_first(linear(pooled, shortcut.weight.flatten(1)))


def libraries(network: Network, side: int, dtype: torch.dtype) -> Iterator[Library]:
    """What `logits` will call on images of that side, so that all can be compiled side by side."""
    yield from (maps.library(lanes()), matmul.library(lanes()))
    sites: list[tuple[Norm | Whitening, nn.Module | None]] = [(network.whiten, network.act)]
    side -= 1
    for group in (network.group1, network.group2, network.group3):
        sites += [(group.norm1, group.act1), (group.norm2, group.act2)]
        sites += [(group.norm3, group.act3)] if group.deep else []
        sites += [(cast(Norm, group.shortcut[1]), None)] if group.shortcut else []
        for conv in group.children():
            if isinstance(conv, Conv) and dtype == torch.float32:
                yield from winograd.libraries(conv.weight, side, conv.pool)
                side //= 1 + conv.pool
    for layer, act in sites:
        if (width := lanes(len(layer.bias))) >= 4:
            yield norm.library(norm.formula_of(act, len(layer.bias))[0], dtype, width)
