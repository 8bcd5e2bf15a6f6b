"""Resizing the layers that feed a site, since a concat activation doubles the width that it is given."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import nn

from actlab.models.inspect.graph import PER_UNIT, SPATIAL, Graph, Node
from actlab.models.inspect.layers import STOCK_NORMS, is_weighted, unit_dim, weight_axis, width_of
from actlab.models.inspect.sites import ActivationSite, some
from actlab.models.swap.result import ResizeError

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


def plan(
    model: nn.Module, graph: Graph, sites: list[ActivationSite], name: str, expansion: int, has_example: bool
) -> dict[ActivationSite, Feed]:
    """The layers to resize, for each site that becomes a concat activation or stops being one."""
    planner, feeds, failures = _Planner(model, graph), {}, {}
    for site in (site for site in sites if site.expansion != expansion):
        try:
            feeds[site] = planner.feed(site, halving=expansion > site.expansion)
        except UnsafeError as error:
            failures[site.name] = error
    if not failures:
        return feeds
    (first, reason), *others = failures.items()
    also = f" Nor can it at {some([other for other, _ in others])}." if others else ""
    unclear = not has_example and any(isinstance(error, UnclearError) for error in failures.values())
    fix = "Pass example_input= so that swap can follow the data, or leave" if unclear else "Leave"
    raise ResizeError(
        f"{name} has to {'halve' if expansion > 1 else 'double'} the layer before each site, and cannot at "
        f"{first!r}: {reason}.{also} {fix} such sites out with exclude=. The model is unchanged.",
        list(failures),
    )


class _Planner:
    def __init__(self, model: nn.Module, graph: Graph) -> None:
        self.calls = graph.calls
        self.names = {module: name for name, module in model.named_modules()}
        self.holders = Counter(id(p) for module in model.modules() for p in module._parameters.values())
        self.parents = Counter(child for module in model.modules() for child in module.children())
        self.runs = Counter(node.module for node in graph.nodes if node.is_layer)
        readers = (node for node in graph.nodes if node.op != "size")
        self.borrowed = {source.module for node in readers for source in node.inputs if source.op == "weight"}

    def feed(self, site: ActivationSite, halving: bool) -> Feed:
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
        uses = Counter(node.module for node in passed if node.is_layer)
        for layer in [*feed.layers, *feed.norms]:
            if self.runs[layer] > uses[layer] or self.parents[layer] > 1:
                raise UnsafeError(f"{self.names[layer]} is also used elsewhere")
            borrowed = layer in feed.layers and layer in self.borrowed
            if borrowed or any(self.holders[id(p)] > 1 for p in layer.parameters()):
                raise UnsafeError(f"{self.names[layer]} shares its weights with another layer")
        for norm in feed.norms:
            self._check_norm(norm, feed.width, halving, has_example=calls[0].shape is not None)
        return feed

    def _walk(self, user: Node, feed: Feed, passed: list[Node]) -> None:
        for node in user.inputs if user.op == "add" else user.inputs[:1]:
            layer = node.module
            where = self.names.get(layer, node.op) if node.is_layer else f"{node.op}()"  # type: ignore[arg-type]
            if node.op in ("input", "weight", "unknown"):
                raise UnclearError("its input does not come from a layer that could be found")
            if other := next((other for other in node.users if other is not user), None):
                error = UnclearError if other.op in ("size", "unknown") else UnsafeError
                raise error(f"the output of {where!r} is also used elsewhere")
            passed.append(node)
            if layer is not None and node.is_layer and is_weighted(layer):
                self._check_layer(layer)
                feed.layers += [layer] * (layer not in feed.layers)
                continue
            if layer is not None and node.normalises:
                feed.norms += [layer] * (layer not in feed.norms)
            elif spatial := SPATIAL.fullmatch(node.op):
                feed.pool_ranks.append(int(spatial["rank"] or 1))
            elif not PER_UNIT.fullmatch(node.op) and node.op != "add":
                raise UnsafeError(f"its input comes from {where}, which has no width to change")
            self._walk(node, feed, passed)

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
        if not isinstance(norm, STOCK_NORMS) and not has_example:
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
            axis = weight_axis(layer) if old.dim() > 1 else 0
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
