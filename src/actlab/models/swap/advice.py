"""What a swap has to warn of: stacked squares, idle sites, trained weights and saving."""

from collections.abc import Mapping

from torch import nn

from actlab.models.inspect import usage
from actlab.models.inspect.curves import curve, is_square, same_curve
from actlab.models.inspect.graph import Graph
from actlab.models.inspect.sites import ActivationSite, Survey, some
from actlab.models.inspect.untrained import mark_untrained
from actlab.models.swap.result import SwapResult
from actlab.models.swap.saving import report

_CONVERT = "To move trained feed-forward blocks to relu2 or relu, call actlab.convert in place of swap."


def advise(
    model: nn.Module,
    found: Survey,
    graph: Graph,
    modules: Mapping[ActivationSite, nn.Module],
    result: SwapResult,
) -> None:
    """Add warnings and notes to `result`, given the new module at each swapped site."""
    chosen, module = list(modules), next(iter(modules.values()))
    squares = {site for site in found.hidden if site not in modules and is_square(site.activation)}
    if stacked := _stacked_squares(graph, squares.union(chosen if is_square(module) else ()), chosen):
        result.warnings.append(stacked)
    if idle := [entry.name for entry in result.swapped if not entry.calls]:
        result.warnings.append(f"No call of {some(idle)} was found, so swapping there may have no effect.")
    ends = [
        site.name for site in chosen if graph.calls[site] and all(map(usage.is_output, graph.calls[site]))
    ]
    if ends and len(ends) < len(chosen):
        result.notes.append(f"No layer follows {some(ends)}. To keep an output activation, use exclude=.")
    wanted = curve(module)
    if not module.state_dict() and all(same_curve(wanted, curve(site.activation)) for site in chosen):
        return
    if looks_trained(model):
        text = (
            "The weights are pretrained for another activation, so the model needs training again. "
            f"{_CONVERT}"
        )
        if any(vars(each).get("name_or_path") for each in model.modules()):
            text += " If you save only a PEFT adapter, repeat the swap on its base model when you load it."
        result.warnings.append(text)
        mark_untrained(model)
    else:
        result.notes.append(
            f"If the weights were already trained, the model needs training again. {_CONVERT}"
        )
    report(model, {site.owner for site in chosen}, module, result)


def _stacked_squares(graph: Graph, squares: set[ActivationSite], swapped: list[ActivationSite]) -> str | None:
    pairs = [
        f"{first.name} feeds {'itself' if first is second else second.name}"
        for first, second in usage.stacked(graph, squares)
        if first in swapped or second in swapped
    ]
    if not pairs:
        return None
    return (
        f"Squares stack ({some(pairs, 2)}), which often fails to train, and alternate=True alone may not "
        "cure that. Use 'smelu', a shifted square that turns into a straight line."
    )


def looks_trained(model: nn.Module) -> bool:
    """Loaded from a Hugging Face checkpoint, or with a norm whose gains no longer all agree."""
    for module in model.modules():
        if vars(module).get("name_or_path"):
            return True
        gain = module._parameters.get("weight")
        if "Norm" not in type(module).__name__ or type(gain) is not nn.Parameter or gain.is_meta:
            continue
        if gain.dim() == 1 and bool((gain != gain[:1]).any()):
            return True
    return False
