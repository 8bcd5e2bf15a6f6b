"""Replacing the activations of any model, in place."""

import warnings
from types import FunctionType
from typing import Any

from torch import nn

from actlab.activations import ORIGINAL, Activation, ActivationModule, resolve
from actlab.activations.registry import ActivationLike
from actlab.errors import UsageError
from actlab.models.inspect import usage
from actlab.models.inspect.adapter import CallAdapter
from actlab.models.inspect.bytecode import mentions, names_in
from actlab.models.inspect.curves import works_in_place
from actlab.models.inspect.graph import Graph, Node, layer_before
from actlab.models.inspect.layers import unit_dim, width_of
from actlab.models.inspect.record import record
from actlab.models.inspect.sites import (
    ActivationSite,
    Patterns,
    Survey,
    install,
    label,
    listed,
    modules_around,
    some,
    survey,
)
from actlab.models.inspect.state import check_model, keep_random_state, snapshot
from actlab.models.inspect.trace import trace
from actlab.models.swap.advice import advise
from actlab.models.swap.choose import choose
from actlab.models.swap.resize import plan, resize
from actlab.models.swap.result import Swapped, SwapResult, SwapWarning


def swap(
    model: nn.Module,
    activation: ActivationLike,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    alternate: bool = False,
    example_input: Any = None,
) -> SwapResult:
    """Give every hidden activation of `model` a new `activation` module. After an error, nothing has changed.

    `include` and `exclude` choose sites by name, such as `"layer1"` or `"*.mlp.act"`, and `alternate` takes
    the first, third, fifth... of those. `example_input` (a tensor, a tuple of arguments or a dict of
    keywords) shows how data flows where the model's code does not, and is used to check the result.
    """
    check_model(model, "swap")
    if (new := resolve(activation)) is ORIGINAL:
        return SwapResult(new.name, [], [])
    with keep_random_state(model):
        found = survey(model, calls=True)
        graph = _data_flow(model, found, example_input)
        chosen, skipped = choose(found, graph, listed(include), listed(exclude), alternate)
        result = SwapResult(new.name, [], skipped)
        gates = (graph.calls[site] and all(map(usage.is_gated_unit, graph.calls[site])) for site in chosen)
        if new.gated and not new.activates_up and all(gates):
            new = new.ungated  # The blocks have their gates already.
        new.require_ungated()
        modules = _replace(model, new, chosen, graph, example_input, result)
        advise(model, found, graph, modules, result)
    for text in result.warnings:
        warnings.warn(text, SwapWarning, stacklevel=2)
    return result


def _data_flow(model: nn.Module, found: Survey, example: Any) -> Graph:
    """An example is exact where it goes. The trace adds the sites that it misses, as those of training."""
    traced = trace(model, found.sites)
    if example is None:
        return traced
    try:
        graph = record(model, found.sites, example)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"The model fails on example_input, before any swap: {error}\n"
            "Pass one input, a tuple of arguments or a dict of keywords."
        ) from error
    for site in (site for site in found.sites if not graph.calls[site]):
        graph.calls[site], graph.counts[site] = traced.calls[site], traced.counts[site]
    graph.followed = traced.followed
    return graph


def _replace(
    model: nn.Module,
    new: Activation,
    chosen: list[ActivationSite],
    graph: Graph,
    example: Any,
    result: SwapResult,
) -> dict[ActivationSite, ActivationModule]:
    """Change every chosen site, or none."""
    feeds = plan(model, graph, chosen, new.name, new.expansion, has_example=example is not None)
    names = {module: name for name, module in model.named_modules()}
    for site in chosen:
        resized = tuple(names[m] for m in (*feeds[site].layers, *feeds[site].norms)) if site in feeds else ()
        calls = graph.counts[site] or int(_may_be_called(model, site, graph))
        result.swapped.append(Swapped(site.name, label(site.activation), calls, resized))
    if not any(entry.calls for entry in result.swapped):
        raise UsageError(
            f"A swap would have no effect: no call of {some([site.name for site in chosen])} was found. "
            "Make forward call the attribute. The model is unchanged."
        )
    parameters, undo = set(model.parameters()), snapshot(model)
    try:
        for site, feed in feeds.items():
            resize(feed, halving=new.expansion > site.expansion)
        modules = {site: _build(model, new, site, graph.calls[site], result) for site in chosen}
        install({site: _adapt(site, module, graph.calls[site]) for site, module in modules.items()})
        _leave_fused_paths(model, {site.owner for site in chosen})
        if example is not None:
            _check(model, chosen, example, graph)
    except BaseException:
        undo()
        raise
    if not parameters.issuperset(model.parameters()):
        result.warnings.append("The model has new parameters. Rebuild the optimiser, or they will not train.")
    return modules


def _may_be_called(model: nn.Module, site: ActivationSite, graph: Graph) -> bool:
    """For a site that no trace reached: whether any code around it names it, or loops over its siblings."""
    if site.is_call or (mentions(site.owner).indirect and site.owner not in graph.followed):
        return True
    around = modules_around(model, site.name)
    methods = (f for module in around for name, f in vars(type(module)).items() if not name.startswith("__"))
    return any(site.attribute in mentions(module).names for module in around) or any(
        isinstance(f, FunctionType) and site.attribute in names_in(f.__code__) for f in methods
    )


def _build(
    model: nn.Module, new: Activation, site: ActivationSite, calls: list[Node], result: SwapResult
) -> ActivationModule:
    """A module for the units of the layer before the site, on the device and dtype of the nearest weights."""
    layers = [layer_before(call) for call in calls]
    units = {(unit_dim(layer), width_of(layer)) if layer else None for layer in layers}
    dims = {each[0] for each in units if each}
    if len(units) == 1 and (found := units.pop()):
        module = new(found[0], channels=found[1])
    else:
        module = new(dims.pop() if len(dims) == 1 else site.dim)
        if new.per_channel:
            result.notes.append(f"The channels at {site.name} share parameters: it has no one known width.")
    weights = (p for around in modules_around(model, site.name) for p in around.parameters())
    if (
        module.state_dict()
        and (nearest := next((p for p in weights if p.is_floating_point()), None)) is not None
    ):
        module.to(nearest.device, nearest.dtype).reset_parameters()
    return module


def _adapt(site: ActivationSite, module: nn.Module, calls: list[Node]) -> nn.Module:
    """The module itself, unless the model passes options to the site or relies on its working in place."""
    has_options = any(call.has_options for call in calls) or (site.is_call and not calls)
    in_place: bool | None = False
    if not calls or any(map(usage.input_is_read_elsewhere, calls)):
        in_place = works_in_place(site.activation) or (None if has_options else False)
    return (CallAdapter(module, in_place) if in_place or has_options else module).train(site.owner.training)


def _leave_fused_paths(model: nn.Module, owners: set[nn.Module]) -> None:
    """PyTorch's fused encoder layer, used in inference, has ReLU or GELU built in."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and module in owners:
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and owners & set(module.layers):
            module.use_nested_tensor = False


def _check(model: nn.Module, chosen: list[ActivationSite], example: Any, before: Graph) -> None:
    def shapes(graph: Graph) -> list[Any]:
        return [node.shape for node in graph.nodes if node.site] + [
            node.shape for node in graph.nodes[-1].inputs
        ]

    try:
        if shapes(record(model, survey(model, calls=True).sites, example)) != shapes(before):
            raise ValueError("a shape has changed")
    except Exception as error:
        raise UsageError(
            f"With {some([s.name for s in chosen])} swapped, the model fails on example_input: {error}\n"
            "Leave the site at fault out with exclude=. The model is unchanged."
        ) from error
