"""What a swap has to warn of: squares that stack, and weights trained for another activation."""

from itertools import pairwise

from torch import nn

from actlab.models.inspect.curves import is_square
from actlab.models.inspect.sites import Site, some, survey
from actlab.models.swap.resize import is_weighted


def stacked_squares(model: nn.Module, calls: dict[str, int]) -> str | None:
    """`calls` gives the swapped sites, by name, and how often each is called."""
    sites = survey(model).hidden
    squares = {site for site in sites if is_square(site.activation)}
    twice = [site.name for site in sites if site in squares and calls.get(site.name, 0) > 1]
    parents = {child: module for module in model.modules() for child in module.children()}
    blocks = {site: _block(site, parents) for site in sites}

    def together(a: Site, b: Site) -> bool:
        return (
            blocks[a] is blocks[b]
            or blocks[a] is parents.get(blocks[b])
            or blocks[b] is parents.get(blocks[a])
        )

    pairs = [
        f"{a.name} then {b.name}"
        for a, b in pairwise(sites)
        if {a, b} <= squares and together(a, b) and (a.name in calls or b.name in calls)
    ]
    if not twice and not pairs:
        return None
    split = " (first give each call of a site its own attribute)" if twice else ""
    where = some([f"{name} is called more than once" for name in twice] + pairs, 2)
    return (
        f"Squares stack inside one block ({where}), "
        "which usually diverges. Instead, swap one site in each block, with include= or alternate=True"
        f"{split}, or use 'smelu', which grows like a straight line."
    )


def _block(site: Site, parents: dict[nn.Module, nn.Module]) -> nn.Module:
    """The smallest module around a site that holds two weighted layers."""
    block = site.owner
    while block in parents:
        weighted = (module for module in block.modules() if is_weighted(module))
        if next(weighted, None) is not None and next(weighted, None) is not None:
            break
        block = parents[block]
    return block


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
