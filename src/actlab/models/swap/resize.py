"""Changing the width of what feeds a site, for a concat activation doubles the width that it is given."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import nn

from actlab.models.inspect.flow import Step, calls_by_site
from actlab.models.inspect.sites import Site

_CONVOLUTIONS = nn.modules.conv._ConvNd
_STOCK_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_PER_UNIT = re.compile(r"identity|(alpha_?)?dropout(\dd)?|contiguous|clone|to|float|half|bfloat16")
_SPATIAL = re.compile(r"(adaptive_?)?(max|avg)_?pool(?P<rank>\d)d|upsample\w*|interpolate")
_SUMS = ("add", "iadd")
_WIDTHS = ("out_features", "out_channels", "nf", "num_features", "num_channels")


class UnsafeError(Exception):
    """Why a site's input cannot be resized."""


class UnclearError(UnsafeError):
    """An example input might settle it."""


@dataclass
class Feed:
    """The layers that set the width of one site's input."""

    layers: list[nn.Module] = field(default_factory=list)
    norms: list[nn.Module] = field(default_factory=list)
    pool_ranks: list[int] = field(default_factory=list)

    @property
    def dim(self) -> int:
        return unit_dim(self.layers[0])

    @property
    def width(self) -> int:
        return width_of(self.layers[0])


def is_dense(layer: nn.Module | None) -> bool:
    """`nn.Linear`, or the same with its weight transposed, as Hugging Face's `Conv1D` has it."""
    return isinstance(layer, nn.Linear) or (hasattr(layer, "nf") and hasattr(layer, "nx"))


def unit_dim(layer: nn.Module) -> int:
    """The axis of a layer's output that holds its units, from the end, since a batch axis is optional."""
    return -1 - len(layer.kernel_size) if isinstance(layer, _CONVOLUTIONS) else -1


def is_weighted(layer: nn.Module | None) -> bool:
    return is_dense(layer) or isinstance(layer, _CONVOLUTIONS)


def _is_norm(layer: nn.Module | None) -> bool:
    return isinstance(layer, _STOCK_NORMS) or "Norm" in type(layer).__name__


def _weight_axis(layer: nn.Module) -> int:
    return int(layer.transposed if isinstance(layer, _CONVOLUTIONS) else not isinstance(layer, nn.Linear))


def width_of(layer: nn.Module) -> int:
    return cast(torch.Tensor, layer.weight).shape[_weight_axis(layer)]


def layer_before(call: Step) -> nn.Module | None:
    """The weighted layer whose units a call receives, if only norms, pools, sums and the like lie between."""
    while call.inputs:
        call = call.inputs[0]
        if call.is_layer and is_weighted(call.scope):
            return call.scope
        kind = call.name.lower()
        if not (_normalises(call) or _PER_UNIT.fullmatch(kind) or _SPATIAL.fullmatch(kind) or kind in _SUMS):
            break
    return None


def _normalises(step: Step) -> bool:
    return _is_norm(step.scope) and (step.is_layer or step.name.endswith("_norm"))


class Planner:
    def __init__(self, model: nn.Module, steps: list[Step]) -> None:
        self.calls = calls_by_site(steps)
        self.names = {module: name for name, module in model.named_modules()}
        self.holders = Counter(id(p) for module in model.modules() for p in module._parameters.values())
        self.parents = Counter(child for module in model.modules() for child in module.children())
        self.runs = Counter(step.scope for step in steps if step.is_layer)
        self.borrowed = {
            s.scope for s in steps if s.name == "input" and any(u.name != "getattr" for u in s.users)
        }

    def feed(self, site: Site, halving: bool) -> Feed:
        calls = self.calls[site]
        if not calls:
            raise UnclearError("no call of it was found")
        feed, passed = Feed(), list(calls)
        for call in calls:
            self._walk(call, feed, passed)
        if len({(unit_dim(layer), width_of(layer)) for layer in feed.layers}) > 1:
            raise UnsafeError("layers of different widths or kinds feed it")
        if any(rank > -1 - feed.dim for rank in feed.pool_ranks):
            raise UnsafeError("its input is pooled across units")
        if halving and feed.width % 2:
            raise UnsafeError(f"the layer before it has an odd width, {feed.width}")
        uses = Counter(step.scope for step in passed if step.is_layer)
        for layer in [*feed.layers, *feed.norms]:
            if self.runs[layer] > uses[layer] or self.parents[layer] > 1:
                raise UnsafeError(f"{self.names[layer]} is also used elsewhere")
            borrowed = layer in feed.layers and layer in self.borrowed
            if borrowed or any(self.holders[id(p)] > 1 for p in layer.parameters()):
                raise UnsafeError(f"{self.names[layer]} shares its weights with another layer")
        for norm in feed.norms:
            self._check_norm(norm, feed.width, halving, has_example=calls[0].shape is not None)
        return feed

    def _walk(self, user: Step, feed: Feed, passed: list[Step]) -> None:
        for step in user.inputs if user.name in _SUMS else user.inputs[:1]:
            layer, kind = step.scope, step.name.lower()
            where = self.names.get(layer, step.name) if step.is_layer else f"{step.name}()"  # type: ignore[arg-type]
            if step.name == "input":
                raise UnclearError("its input does not come from a layer that could be found")
            if other := next((other for other in step.users if other is not user), None):
                error = UnclearError if other.name in ("getattr", "size") else UnsafeError
                raise error(f"the output of {where!r} is also used elsewhere")
            passed.append(step)
            if layer is not None and step.is_layer and is_weighted(layer):
                self._check_layer(layer)
                feed.layers += [layer] * (layer not in feed.layers)
                continue
            if layer is not None and _normalises(step):
                feed.norms += [layer] * (layer not in feed.norms)
            elif spatial := _SPATIAL.fullmatch(kind):
                feed.pool_ranks.append(int(spatial["rank"] or 1))
            elif not _PER_UNIT.fullmatch(kind) and kind not in _SUMS:
                raise UnsafeError(f"its input comes from {where}, which has no width to change")
            self._walk(step, feed, passed)

    def _check_layer(self, layer: nn.Module) -> None:
        name = self.names[layer]
        if any(nn.parameter.is_lazy(p) for p in layer.parameters()):
            raise UnsafeError(f"{name} is lazy and has no shape yet; call the model once first")
        plain = all(type(p) is nn.Parameter and p.is_floating_point() for p in layer.parameters())
        if not plain or not {"weight"} <= set(layer.state_dict()) <= {"weight", "bias"}:
            raise UnsafeError(f"{name} holds more than a plain weight and bias")
        if getattr(layer, "groups", 1) != 1:
            raise UnsafeError(f"{name} is a grouped convolution, whose outputs are tied to its inputs")

    def _check_norm(self, norm: nn.Module, width: int, halving: bool, has_example: bool) -> None:
        name = self.names[norm]
        shapes = {tuple(t.shape) for t in _own_tensors(norm).values() if t.dim()}
        shapes |= {tuple(getattr(norm, "normalized_shape", (width,)))}
        shapes |= {(getattr(norm, size, width),) for size in ("num_features", "num_channels")}
        if shapes != {(width,)}:
            raise UnsafeError(f"{name} does not work along the units of the layer before it")
        if halving and (groups := getattr(norm, "num_groups", 1)) > 1 and groups % 2:
            raise UnsafeError(f"{name} has an odd number of groups, {groups}")
        if not isinstance(norm, _STOCK_NORMS) and not has_example:
            raise UnclearError(f"{name} is a kind of norm that has to be tried")


def _own_tensors(layer: nn.Module) -> dict[str, torch.Tensor]:
    return {name: t for name, t in (layer._parameters | layer._buffers).items() if t is not None}


def resize(feed: Feed, halving: bool) -> None:
    """Keep the first half of the units, or else follow them with their negations, as the concat did."""
    width = feed.width
    new_width = width // 2 if halving else width * 2
    for layer in [*feed.layers, *feed.norms]:
        is_norm = layer in feed.norms
        for name, old in _own_tensors(layer).items():
            if old.dim() == 0:
                continue
            axis = _weight_axis(layer) if old.dim() > 1 else 0
            sign = 1 if is_norm and name not in ("bias", "running_mean") else -1
            data = old.detach()
            new = data.narrow(axis, 0, new_width).clone() if halving else torch.cat([data, sign * data], axis)
            setattr(
                layer, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            )
        sizes: dict[str, object] = {name: new_width for name in _WIDTHS if name in vars(layer)}
        if "normalized_shape" in vars(layer):
            sizes["normalized_shape"] = (new_width,)
        if (groups := getattr(layer, "num_groups", 1)) > 1:
            sizes["num_groups"] = groups * new_width // width
        vars(layer).update(sizes)
