"""Finding the feed-forward blocks of a model: `down(act(first(x)))`, or `down(act(first(x)) * second(x))`."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from actlab.common.precision import has_bf16
from actlab.errors import UsageError
from actlab.models.inspect.graph import PER_UNIT, Node
from actlab.models.inspect.layers import is_dense, weight_axis
from actlab.models.inspect.record import record
from actlab.models.inspect.sites import ActivationSite, survey

_LEAST_BF16_WEIGHTS = 1 << 16


@dataclass(eq=False)
class Block:
    site: ActivationSite
    inputs: list[Any]
    """The layer before the activation and, in a gated block, the layer that multiplies it."""
    down: Any

    @property
    def layers(self) -> list[Any]:
        return [*self.inputs, self.down]


def matrix(layer: Any) -> Tensor:
    """A dense layer's weight in fp32, shaped (inputs, outputs)."""
    weight = layer.weight.detach().float()
    return weight if weight_axis(layer) else weight.T


def training_dtype(layer: Any) -> torch.dtype:
    """That of the layer's products during training: bf16 wherever it is quicker than fp32."""
    quicker = layer.weight.numel() >= _LEAST_BF16_WEIGHTS and has_bf16(str(layer.weight.device))
    return torch.bfloat16 if quicker else torch.float32


def assign(layer: Any, weight: Tensor, bias: Tensor) -> None:
    """Give a layer new parameters, with `weight` shaped (inputs, outputs). The old ones stay intact."""
    for name, value in (("weight", weight if weight_axis(layer) else weight.T), ("bias", bias)):
        if (old := getattr(layer, name)) is not None:
            setattr(layer, name, nn.Parameter(value.to(old).contiguous(), old.requires_grad))


def find_blocks(model: nn.Module, example: Any) -> tuple[list[Block], list[str]]:
    """The blocks that run on `example`, and the names of the other hidden activations."""
    found = survey(model, calls=True)
    try:
        graph = record(model, found.sites, example)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The model fails on a batch, before any change: {error}") from error
    uses = Counter(node.module for node in graph.nodes if node.is_layer)
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    blocks = []
    for site in found.hidden:
        calls = graph.calls[site]
        if len(shapes := {_layers(call) for call in calls}) != 1 or not (layers := shapes.pop()):
            continue
        if all(uses[each] == len(calls) and _is_plain(each) and owners[each.weight] == 1 for each in layers):
            blocks.append(Block(site, list(layers[:-1]), layers[-1]))
    if not blocks:
        raise UsageError(
            "Nothing to convert: the model has no activation between two linear layers with plain weights. "
            "Merge adapters, and load it unquantised. For convolutions, experts and fused gates, "
            "use actlab.swap and train again."
        )
    taken = {block.site.name for block in blocks}
    return blocks, [name for name in found.expected if name not in taken]


def check_memory(blocks: list[Block]) -> None:
    """Training keeps an fp32 copy of the blocks' weights, its gradient and Adam's two moments."""
    needs: Counter[torch.device] = Counter()
    for layer in (layer for block in blocks for layer in block.layers):
        needs[layer.weight.device] += layer.weight.nbytes + 16 * layer.weight.numel()
    for device, needed in needs.items():
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
        else:
            total = (
                os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else needed
            )
        if needed > total:
            raise UsageError(
                f"Converting needs over {needed / 1e9:.0f} GB on {device}, which has {total / 1e9:.0f}."
            )


def _is_plain(layer: Any) -> bool:
    weight = layer._parameters.get("weight")
    return type(weight) is nn.Parameter and weight.is_floating_point() and not weight.is_meta


def _layers(call: Node) -> tuple[Any, ...]:
    """The block's layers, if nothing else reads its units, since their scale is going to change."""
    first = _source(call.inputs[0]) if call.inputs else None
    user, sources = _user(call), [first]
    if first and user and user.op == "mul" and len(user.inputs) == 2:
        second = next((node for node in map(_source, user.inputs) if node and node is not call), None)
        user, sources = _user(user), [first, second if second and second.inputs == first.inputs else None]
    layers = [node.module for node in (*sources, user) if node and node.is_layer and is_dense(node.module)]
    return tuple(layers) if len(layers) == len(sources) + 1 else ()


def _source(node: Node) -> Node | None:
    """What made a tensor, past dropout and casts. None if it has a second reader."""
    while len(set(node.users)) == 1:
        if not (PER_UNIT.fullmatch(node.op) and node.inputs):
            return node
        node = node.inputs[0]
    return None


def _user(node: Node) -> Node | None:
    """The only reader of a tensor, past dropout and casts."""
    while len(set(node.users)) == 1:
        node = node.users[0]
        if not PER_UNIT.fullmatch(node.op):
            return node
    return None
