"""Which sites a swap changes, and why it leaves the others."""

import inspect
from types import FunctionType

from actlab.errors import UsageError
from actlab.models.inspect import usage
from actlab.models.inspect.bytecode import mentions, names_in
from actlab.models.inspect.curves import HIDDEN
from actlab.models.inspect.graph import Graph, layer_before
from actlab.models.inspect.sites import ActivationSite, Survey, label, matching, some
from actlab.models.swap.result import Skipped, rows
from actlab.models.swap.saving import experts_back_end


def choose(
    found: Survey, graph: Graph, include: list[str], exclude: list[str], alternate: bool
) -> tuple[list[ActivationSite], list[Skipped]]:
    names = [site.name for site in found.sites] + [each.name for each in found.loose]
    included = matching(include, names) if include else set(names)
    excluded = matching(exclude, names)
    objections = {site: _objection(site, graph) for site in found.sites}
    if all(objections.values()):  # A lone layer and its activation are a block, and not a whole model.
        blocks = [
            s for s, why in objections.items() if why == usage.OUTPUT and layer_before(graph.calls[s][0])
        ]
        objections |= dict.fromkeys(blocks)
    chosen, skipped, turn = [], [], 0
    for site, objection in objections.items():
        if objection and site.name not in include:
            reason = objection
        elif site.name in excluded or site.name not in included:
            reason = "excluded" if site.name in excluded else "not included"
        elif alternate and (turn := turn + 1) % 2 == 0:
            reason = "alternate skips it"
        else:
            chosen.append(site)
            continue
        skipped.append(Skipped(site.name, label(site.activation), reason))
    skipped += [Skipped(each.name, each.function, each.reason) for each in found.loose]
    if not chosen:
        reasons = "".join(f"\n{row}" for row in rows(skipped)[:8])
        fix = "\nTo swap a site that is left alone, give its full name in include=." * bool(found.sites)
        raise UsageError(f"Nothing to swap: the model has no hidden activation to change.{reasons}{fix}")
    _refuse_bypassed(chosen, graph)
    return chosen, skipped


def _objection(site: ActivationSite, graph: Graph) -> str | None:
    if site.role != HIDDEN:
        return site.role
    if site.is_call and not graph.calls[site]:
        cut_short = site.owner not in graph.followed and "forward" not in vars(site.owner)
        return None if cut_short and site.method in mentions(site.owner).code else "forward does not reach it"
    return usage.why_not_hidden(site, graph.calls[site])


def _refuse_bypassed(chosen: list[ActivationSite], graph: Graph) -> None:
    """Fused kernels take the place of a module's `forward`, and have the activation built in."""
    causes = {}
    for site in chosen:
        patched = vars(site.owner).get("forward")
        patched = getattr(patched, "__func__", patched)
        if (back_end := experts_back_end(site.owner)) and not _reads(back_end, site):
            causes[site.name] = (
                f"the experts run in {back_end.__name__}, which has its own activation. "
                "Call model.set_experts_implementation('grouped_mm') first"
            )
        elif patched and not graph.calls[site] and not _reads(patched, site):
            causes[site.name] = (
                "forward was replaced on the instance, as Liger does, by code that does not call the site. "
                "Build the model without that patch"
            )
    if causes:
        raise UsageError(
            f"A swap would have no effect at {some(list(causes))}: {next(iter(causes.values()))}, "
            "or leave such sites out with exclude=. The model is unchanged."
        )


def _reads(function: object, site: ActivationSite) -> bool:
    """Whether code that runs in place of `forward` names the site, or a method that does."""
    function = getattr(function, "func", function)
    if not isinstance(function, FunctionType):
        return False
    names = mentions(site.owner, inspect.unwrap(function)).names
    methods = (getattr(type(site.owner), name, None) for name in names)
    return (
        "_old_forward" in names
        or any(
            isinstance(each, FunctionType)
            and (each is site.method or site.attribute in names_in(each.__code__))
            for each in (function, *methods)
        )
        or site.attribute in names
    )
