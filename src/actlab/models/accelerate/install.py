"""`accelerate`, and what it reports."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, cast

from torch import Tensor, nn

from actlab.common.wording import plural
from actlab.kernels.launch import warn_once
from actlab.models.accelerate.blocks import FoundBlock, find_blocks
from actlab.models.accelerate.layer import Plan, Skipping, Usage, make_skipping
from actlab.models.accelerate.prepared import Unsuited
from actlab.models.inspect.sites import some
from actlab.models.inspect.state import check_model


@dataclass(frozen=True)
class Accelerated:
    name: str
    """The block's activation site."""
    layers: tuple[str, ...]
    """The layers that skip units."""


@dataclass(frozen=True)
class LeftDense:
    name: str
    reason: str


@dataclass(frozen=True)
class Acceleration:
    blocks: list[Accelerated]
    skipped: list[LeftDense]
    extra_bytes: int
    """The memory that the int8 screens take."""
    _model: nn.Module = field(repr=False, compare=False)

    def undo(self) -> None:
        """Make every layer of the model a dense one again."""
        for module in self._model.modules():
            if isinstance(module, Skipping):
                module.undo()

    def to_dict(self) -> dict[str, Any]:
        blocks, skipped = list(map(asdict, self.blocks)), list(map(asdict, self.skipped))
        return {"blocks": blocks, "skipped": skipped, "extra_bytes": self.extra_bytes}

    def __repr__(self) -> str:
        memory = f", with {self.extra_bytes / 1e6:,.1f} MB more memory" if self.extra_bytes else ""
        lines = [f"Accelerated {plural(len(self.blocks), 'block')}{memory}."]
        lines += [f"  {block.name}: {', '.join(block.layers)}" for block in self.blocks]
        names = defaultdict(list)
        for each in self.skipped:
            names[each.reason].append(each.name)
        return "\n".join(lines + [f"Left dense: {some(names[why], 3)}: {why}." for why in names])


def accelerate(model: nn.Module) -> Acceleration:
    """Make each ReLU or ReLU² feed-forward block skip its zero units in inference, in place.

    Outputs stay the same, to within rounding. Calls with gradients, with many tokens or with too few zeros
    take the dense path. Weights may be changed, moved and saved as before.
    """
    check_model(model, "accelerate")
    names = {module: name.replace("_orig_mod.", "") for name, module in model.named_modules()}
    parents = {child: module for module in model.modules() for child in module.children()}
    blocks, skipped, extra = [], [], 0
    for block in list(find_blocks(model)):
        try:
            layers = _install(block, parents)
        except Unsuited as reason:
            skipped.append(LeftDense(block.site, str(reason)))
            continue
        blocks.append(Accelerated(block.site, tuple(names[layer] for layer in layers)))
        for prepared in (layer._skipping.prepared for layer in layers):
            screen = (prepared.weights.codes, prepared.weights.bounds) if prepared else ()
            extra += sum(each.nbytes for each in screen if each is not None)
    return Acceleration(blocks, skipped, extra, model)


def _install(block: FoundBlock, parents: dict[nn.Module, nn.Module]) -> list[Skipping]:
    if block.reason:
        raise Unsuited(block.reason)
    size = sum(cast(Tensor, layer.weight).numel() for layer in block.layers.values())
    layers, usage = [], Usage()
    try:
        for role in ("up", "value", "down"):
            if (layer := block.layers.get(role)) is not None:
                callers = frozenset(kind.__qualname__ for kind in type(parents[layer]).__mro__[:-2])
                layers.append(make_skipping(layer, Plan(role, size, callers, usage)))
                layers[-1].prepare()
    except Unsuited as reason:
        warn_once(f"a block is left dense, because {reason}.")
        for each in layers:
            each.undo()
        raise
    return layers
