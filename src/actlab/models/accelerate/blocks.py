"""Finding the feed-forward blocks that have zeros to skip, by data flow."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from actlab.activations import Activation
from actlab.activations.eligible import has_kernels
from actlab.models.accelerate.deferred import reaches_relu
from actlab.models.accelerate.layer import Skipping
from actlab.models.inspect.curves import curve, definition
from actlab.models.inspect.graph import PER_UNIT, Node, walk
from actlab.models.inspect.layers import is_dense, width_of
from actlab.models.inspect.sites import ActivationSite, label, survey
from actlab.models.inspect.trace import trace

FEWEST_WEIGHTS = 1 << 19
"""A smaller layer is read in about the time that it takes to decide what to skip."""

_KEEPS_ZEROS = re.compile(rf"{PER_UNIT.pattern}|mul|square|pow|view|reshape")


@dataclass(frozen=True)
class FoundBlock:
    site: str
    layers: dict[str, nn.Module]
    """By role. Empty if there is a `reason` to leave the block alone."""
    reason: str = ""


def find_blocks(model: nn.Module) -> Iterator[FoundBlock]:
    """One entry for each activation. A wrong guess here costs time alone: see deferred.py."""
    found = survey(model, calls=True)
    graph = trace(model, found.sites)
    holders = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    taken: set[nn.Module] = set()
    for site in found.hidden:
        calls = [call for call in graph.calls[site] if call.inputs]
        layers = max(map(_layers_around, calls), key=len, default={})
        if "down" in layers and layers["down"] in taken:
            continue  # The other activation of a block that has two.
        reason = _why_not_site(site) or _why_not_layer(layers.get("down"), holders)
        if not reason and not reaches_relu(site.activation):
            layers.pop("up", None)
        layers = {
            role: layer
            for role, layer in layers.items()
            if not reason and layer not in taken and not _why_not_layer(layer, holders)
        }
        if len(set(layers.values())) < len(layers):
            layers = {"down": layers["down"]}
        taken.update(layers.values())
        yield FoundBlock(site.name, layers, reason)
    yield from (FoundBlock(each.name, {}, each.reason) for each in found.loose)


def _is_dense(node: Node) -> bool:
    return node.is_layer and is_dense(node.module)


def _layers_around(call: Node) -> dict[str, Any]:
    """The layers of `down(activation(up(x)) * value(x))` that this call of an activation has."""
    after = list(walk(call, lambda n: n.users if n is call or _KEEPS_ZEROS.fullmatch(n.op) else []))
    factors = [each for node in after if node.op == "mul" for each in node.inputs]
    nodes = {"down": after, "up": call.inputs[:1], "value": factors}
    layers: dict[str, Any] = {
        role: [n.module for n in filter(_is_dense, each)] for role, each in nodes.items()
    }
    return {role: max(each, key=width_of) for role, each in layers.items() if each}  # Not an adapter's.


def _why_not_site(site: ActivationSite) -> str:
    values = curve(site.activation)
    if site.expansion == 2:  # Half of a concat ReLU's outputs are zero.
        ours = cast(Activation, definition(site.activation))
        has_zeros = not ours.learn and int(ours.plain(torch.linspace(-8, 8, 16), -1).count_nonzero()) <= 16
    else:
        has_zeros = values is not None and all(y == 0 for x, y in values.items() if x < 0)
    if not has_zeros:
        return f"{label(site.activation)} is not zero for all negative inputs. See actlab.convert"
    owner = site.owner
    if (
        isinstance(owner, nn.TransformerEncoderLayer)
        and owner.self_attn.batch_first
        and owner.activation_relu_or_gelu
    ):
        return "PyTorch runs this layer as one fused operation"
    return ""


def _why_not_layer(layer: nn.Module | None, holders: Counter[int]) -> str:
    if layer is None:
        return "it feeds no linear layer"
    kind = layer._dense_class if isinstance(layer, Skipping) else type(layer)
    weight = layer._parameters.get("weight")
    is_stock = kind is nn.Linear or (kind.__name__, kind.__module__) == (
        "Conv1D",
        "transformers.pytorch_utils",
    )
    if not is_stock or "forward" in vars(layer) or type(weight) is not nn.Parameter:
        return "its layer is quantised, offloaded or of a class with its own forward"
    if holders[id(weight)] > 1:
        return "its weight is tied to another"
    if weight.numel() < FEWEST_WEIGHTS:
        return f"it is too small to gain, with under {FEWEST_WEIGHTS:,} weights a layer"
    if not has_kernels(weight):
        return f"there are no kernels for {weight.device.type} here, or ACTLAB_KERNELS=0 turned them off"
    return ""
