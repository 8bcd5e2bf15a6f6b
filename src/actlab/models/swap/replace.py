"""Replacing the activations of any model, in place."""

import warnings
from typing import Any

from torch import nn

import actlab.models.swap.advice as advice
import actlab.models.swap.huggingface as huggingface
from actlab.activations import Activation, ActivationModule, resolve
from actlab.errors import UsageError
from actlab.models.inspect import flow
from actlab.models.inspect.bytecode import mentions
from actlab.models.inspect.curves import HIDDEN, curve, same_curve
from actlab.models.inspect.sites import Patterns, Site, Survey, label, listed, matching, some, survey
from actlab.models.inspect.state import check_model, checkpoint
from actlab.models.swap.resize import (
    Feed,
    Planner,
    UnclearError,
    UnsafeError,
    layer_before,
    resize,
    unit_dim,
    width_of,
)
from actlab.models.swap.result import ResizeError, Skipped, Swapped, SwapResult, SwapWarning, rows


def swap(
    model: nn.Module,
    activation: str | Activation,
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
    new = resolve(activation)
    found = survey(model)
    chosen, skipped = _choose(found, listed(include), listed(exclude), alternate)
    if not chosen:
        reasons = "".join(f"\n{row}" for row in rows(skipped)[:8])
        raise UsageError(f"Nothing to swap: no chosen attribute of the model holds an activation.{reasons}")

    steps = None if example_input is None else _run_example(model, found, example_input)
    needs_flow = new.per_channel or any(site.expansion != new.expansion for site in chosen)
    followed = flow.trace(model, found.sites) if steps is None and needs_flow else steps or []
    planner = Planner(model, followed)
    feeds = _plan(planner, chosen, new, has_example=steps is not None)
    names = {module: name for name, module in model.named_modules()}
    result = SwapResult(new.name, [], skipped)
    for site in chosen:
        resized = [*feeds[site].layers, *feeds[site].norms] if site in feeds else []
        calls = _count_calls(model, site) if steps is None else len(planner.calls[site])
        entry = Swapped(site.name, label(site.activation), calls, tuple(names[m] for m in resized))
        result.swapped.append(entry)

    before = {id(p) for p in model.parameters()}
    undo = checkpoint(model)
    try:
        for site in chosen:
            if site in feeds:
                resize(feeds[site], halving=new.expansion > site.expansion)
            _install(model, site, _build(new, site, planner.calls[site], result))
        _leave_fused_paths(model, {site.owner for site in chosen})
        if steps is not None:
            _check(model, chosen, example_input, steps)
    except BaseException:
        undo()
        raise

    _advise(model, chosen, new, result, new_parameters=any(id(p) not in before for p in model.parameters()))
    for text in result.warnings:
        warnings.warn(text, SwapWarning, stacklevel=2)
    return result


def _choose(
    found: Survey, include: list[str], exclude: list[str], alternate: bool
) -> tuple[list[Site], list[Skipped]]:
    names = [site.name for site in found.sites] + [call.name for call in found.calls]
    included = matching(include, names) if include else set(names)
    excluded = matching(exclude, names)
    chosen, skipped, turn = [], [], 0
    for site in found.sites:
        if site.role != HIDDEN and site.name not in include:
            reason = site.role
        elif site.name in excluded or site.name not in included:
            reason = "excluded" if site.name in excluded else "not included"
        elif site.attribute in mentions(site.owner).discarded:
            reason = "forward relies on it working in place; assign its result"
        elif alternate and (turn := turn + 1) % 2 == 0:
            reason = "alternate skips it"
        else:
            chosen.append(site)
            continue
        skipped.append(Skipped(site.name, label(site.activation), reason))
    return chosen, skipped + [Skipped(call.name, call.function, call.reason) for call in found.calls]


def _run_example(model: nn.Module, found: Survey, example: Any) -> list[flow.Step]:
    try:
        return flow.record(model, found.sites, example)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"The model fails on example_input, before any swap: {error}\n"
            "Pass one input, a tuple of arguments or a dict of keywords."
        ) from error


def _plan(planner: Planner, chosen: list[Site], new: Activation, has_example: bool) -> dict[Site, Feed]:
    """The layers to resize, for each site that becomes a concat activation or stops being one."""
    changing = [site for site in chosen if site.expansion != new.expansion]
    feeds, failures = {}, {}
    for site in changing:
        try:
            feeds[site] = planner.feed(site, halving=new.expansion > site.expansion)
        except UnsafeError as error:
            failures[site.name] = error
    if not failures:
        return feeds
    verb = "halve" if new.expansion > 1 else "double"
    (name, reason), *others = failures.items()
    also = f" Nor can it at {some([other for other, _ in others])}." if others else ""
    unclear = not has_example and any(isinstance(error, UnclearError) for error in failures.values())
    fix = "Pass example_input= so that swap can follow the data, or leave" if unclear else "Leave"
    raise ResizeError(
        f"{new.name} has to {verb} the layer before each site, and cannot at {name!r}: {reason}.{also} "
        f"{fix} such sites out with exclude=. The model is unchanged.",
        list(failures),
    )


def _count_calls(model: nn.Module, site: Site) -> int:
    own = mentions(site.owner)
    named = any(site.attribute in mentions(module).names for module in _outwards(model, site))
    return max(own.attributes[site.attribute], int(named or own.indirect))


def _outwards(model: nn.Module, site: Site) -> list[nn.Module]:
    """The site's owner, then each module around that."""
    path = site.name.split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path)))]


def _build(new: Activation, site: Site, calls: list[flow.Step], result: SwapResult) -> ActivationModule:
    layers = [layer_before(call) for call in calls]
    units = {(unit_dim(layer), width_of(layer)) if layer else None for layer in layers}
    if len(units) == 1 and (found := units.pop()):
        return new(found[0], channels=found[1])
    if new.per_channel:
        result.notes.append(f"The channels at {site.name} share parameters: it has no one known width.")
    return new(site.dim)


def _install(model: nn.Module, site: Site, module: ActivationModule) -> None:
    weights = (p for around in _outwards(model, site) for p in around.parameters() if p.is_floating_point())
    if module.state_dict() and (nearest := next(weights, None)) is not None:
        module.to(nearest.device, nearest.dtype).reset_parameters()
    vars(site.owner).pop(site.attribute, None)
    setattr(site.owner, site.attribute, module.train(site.owner.training))
    if isinstance(site.owner, nn.TransformerDecoderLayer):
        # When copied or loaded, it looks for its activation in `vars` alone, and failing that uses F.relu.
        vars(site.owner)[site.attribute] = module


def _leave_fused_paths(model: nn.Module, owners: set[nn.Module]) -> None:
    """PyTorch's fused encoder layer, used in inference, has ReLU or GELU built in."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and module in owners:
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and owners & set(module.layers):
            module.use_nested_tensor = False


def _check(model: nn.Module, chosen: list[Site], example: Any, before: list[flow.Step]) -> None:
    def shapes(steps: list[flow.Step]) -> list[Any]:
        return [(s.name, s.shape) for s in steps if s.site] + [s.shape for s in steps[-1].inputs]

    try:
        if shapes(flow.record(model, survey(model).sites, example)) != shapes(before):
            raise ValueError("a shape has changed")
    except Exception as error:
        raise UsageError(
            f"With {some([s.name for s in chosen])} swapped, the model fails on example_input: {error}\n"
            "Leave the site at fault out with exclude=. The model is unchanged."
        ) from error


def _advise(
    model: nn.Module, chosen: list[Site], new: Activation, result: SwapResult, new_parameters: bool
) -> None:
    module = getattr(chosen[0].owner, chosen[0].attribute)
    if stacked := advice.stacked_squares(model, {entry.name: entry.calls for entry in result.swapped}):
        result.warnings.append(stacked)
    if idle := [entry.name for entry in result.swapped if not entry.calls]:
        result.warnings.append(f"No call of {some(idle)} was found, so swapping there may have no effect.")
    if new_parameters:
        result.warnings.append("The model has new parameters. Rebuild the optimiser, or they will not train.")

    around = huggingface.models_around(model, {site.owner for site in chosen})
    wanted = curve(module)
    if not all(same_curve(wanted, curve(site.activation)) for site in chosen):
        if any(advice.looks_trained(each) for each in (model, *around)):
            result.warnings.append(
                "The weights are pretrained for another activation, so the model needs training again."
            )
        else:
            result.notes.append("If the weights were already trained, the model needs training again.")
    for each in around:
        fields = huggingface.follow(each, module)
        if fields is None:
            result.warnings.append(
                f"The config of {type(each).__name__} cannot describe this swap, so from_pretrained will not "
                "restore it. To reload, build the model, repeat the swap, then call load_state_dict."
            )
        elif fields:
            result.notes.append(f"The config follows the swap: {', '.join(fields)}.")
