"""How much of a model's hidden work is zero, or small enough to skip."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from actlab.errors import UsageError
from actlab.models.inspect.curves import HIDDEN
from actlab.models.inspect.graph import PER_UNIT, Node
from actlab.models.inspect.layers import is_dense
from actlab.models.inspect.record import record
from actlab.models.inspect.sites import function_sites, nth_call, some, survey
from actlab.models.inspect.state import check_model
from actlab.models.inspect.untrained import is_untrained
from actlab.models.sparsity.batches import arguments, layer_mask, padding_mask, without_padding
from actlab.models.sparsity.cett import Sample, skippable

_KEEPS_UNITS = re.compile(rf"{PER_UNIT.pattern}|mul|square|pow|view|reshape")
_UNTRAINED = (
    "The model has not been trained since swap changed its activation, so it is likely broken, and these "
    "figures are no gain. Call actlab.convert on the original, which reports quality beside zeros."
)


@dataclass(frozen=True)
class Layer:
    name: str
    zeros: float
    """The share of the site's outputs that are exactly zero."""
    skippable: float | None = None
    """In a feed-forward block: the share of units that can be skipped within the CETT asked for."""
    cett: float | None = None
    """The error that skipping them does cause."""
    threshold: float | None = None
    """A unit is skipped when the norm of its contribution is at most this."""


@dataclass(frozen=True)
class Sparsity:
    layers: list[Layer]
    cett: float
    unseen: list[str] = field(default_factory=list)
    """Activations that the model seems to have, but that could not be measured."""
    warnings: list[str] = field(default_factory=list)

    @property
    def zeros(self) -> float:
        """The mean over the sites."""
        return sum(layer.zeros for layer in self.layers) / len(self.layers)

    @property
    def skippable(self) -> float | None:
        """The mean over the feed-forward blocks, if there are any."""
        shares = [layer.skippable for layer in self.layers if layer.skippable is not None]
        return sum(shares) / len(shares) if shares else None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"zeros": self.zeros, "skippable": self.skippable}

    def __repr__(self) -> str:
        rows = [(each.name, each.zeros, each.skippable) for each in self.layers] + [
            ("mean", self.zeros, self.skippable)
        ]
        width = max(len(name) for name, *_ in rows)
        lines = [f"{'site':<{width}}   zeros  skippable at CETT {self.cett:g}"]
        lines += [f"{n:<{width}}  {z:6.1%}  {'-' if s is None else format(s, '.1%'):>9}" for n, z, s in rows]
        lines += [f"Not seen: {some(self.unseen)}"] if self.unseen else []
        return "\n".join(lines + [f"Warning: {text}" for text in self.warnings])


def sparsity(model: nn.Module, batches: Any, *, cett: float = 0.2, tokens: int = 1024) -> Sparsity:
    """The share of zeros at each site and, in feed-forward blocks, the share that can be skipped at `cett`.

    `batches` is one batch or an iterable of them, such as a DataLoader. Zeros are counted over all of it, and
    the CETT over `tokens` positions drawn from it. The model runs in evaluation mode and is left as it was.
    """
    check_model(model, "sparsity")
    if isinstance(cett, bool) or not isinstance(cett, int | float) or not 0 <= cett < 1:
        raise UsageError(f"cett is a relative error from 0 up to 1, such as 0.2, not {cett!r}.")
    if not isinstance(tokens, int) or tokens < 1:
        raise UsageError(f"tokens must be a whole number of at least 1, not {tokens!r}.")
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable) or isinstance(batches, str):
        raise UsageError(
            f"batches must be a tensor, a dict of tensors or an iterable of batches, not {batches!r}."
        )
    if isinstance(batches, list | tuple):
        kinds = {(each.dim(), each.is_floating_point()) for each in batches if isinstance(each, Tensor)}
        if len(kinds) > 1:
            raise UsageError("batches looks like one batch, such as (inputs, labels). Pass it as [batch].")
    meter, count = _Meter(model, tokens), 0
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                hooks.enter_context(module.register_forward_pre_hook(meter.enter_layer, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(meter.leave_layer))
        for count, batch in enumerate(batches, 1):  # noqa: B007
            meter.add(arguments(model, batch))
    if not meter.counts:
        none = "No activation ran in this model. Sigmoids and tanhs are not measured."
        raise UsageError(none if count else "batches is empty.")
    layers = []
    for name, (zeros, total) in meter.counts.items():
        block = skippable(*meter.blocks[name], cett) if name in meter.blocks else ()
        layers.append(Layer(name, zeros / total, *block))
    unseen = [name for name in meter.found.expected if name not in meter.counts]
    return Sparsity(layers, cett, unseen, [_UNTRAINED] if is_untrained(model) else [])


class _Meter:
    """Counts the zeros at each site, and samples the inputs of the layer that each site feeds."""

    def __init__(self, model: nn.Module, tokens: int) -> None:
        self.model, self.tokens, self.found = model, tokens, survey(model)
        paths, loose = self.found.paths, {each.name for each in self.found.loose}
        self.has_encoder = any(path.split(".")[-1] == "encoder" for path in paths.values())
        self.functions = {
            module: {
                function: name for function, name in function_sites(path, module).items() if name in loose
            }
            for module, path in paths.items()
        }
        self.counts: dict[str, tuple[int, int]] = {}
        """The zeros and the values seen."""
        self.blocks: dict[str, tuple[nn.Module, Sample]] = {}
        self.mask_fits = True
        """False once a site's output has not had the shape (batch, tokens, units), as in routed experts."""
        self.layer_mask: Tensor | None = None

    def enter_layer(self, *call: Any) -> None:
        self.layer_mask = layer_mask(*call)

    def leave_layer(self, *_: Any) -> None:
        self.layer_mask = None

    def add(self, inputs: Any) -> None:
        """Padding is masked out or, where a mask cannot say which values are padding, never run."""
        counts, blocks = self.counts, self.blocks

        def run(batches: list[Any]) -> None:
            self.counts = dict(counts)
            self.blocks = {name: (layer, copy.copy(sample)) for name, (layer, sample) in blocks.items()}
            for batch in batches:
                self.inputs = batch if isinstance(batch, dict) else {}
                self.calls: Counter[str] = Counter()
                self.origins: dict[
                    Node, str
                ] = {}  # For each tensor that still has a site's units, that site.
                record(self.model, self.found.sites, batch, self.observe)

        if self.mask_fits:
            run([inputs])
        if not self.mask_fits:
            with suppress(Exception):  # Such as images that are not listed by row, or a fixed length.
                return run(without_padding(inputs, self.has_encoder))
            run([inputs])

    def observe(self, node: Node, inputs: list[Tensor], output: Tensor) -> None:
        origin = next((self.origins[source] for source in node.inputs if source in self.origins), None)
        site, owner = self._site(node)
        if site:
            # A layer of experts has a stack of weights, and may call its site once for each.
            experts = any(p.dim() == 3 for p in owner.parameters(recurse=False))
            self.calls[site] += 1
            name = self.origins[node] = site if experts else nth_call(site, self.calls[site])
            values = self._real(name, output.dequantize() if output.is_quantized else output)
            if values.isnan().any():
                raise UsageError(f"The model gives NaN at {name!r}. actlab.watch can find out why.")
            zeros, total = self.counts.get(name, (0, 0))
            if size := values.numel():
                self.counts[name] = zeros + size - int(values.count_nonzero()), total + size
        elif origin and node.is_layer and is_dense(owner):
            layer, sample = self.blocks.setdefault(origin, (owner, Sample(self.tokens)))
            if layer is owner:
                sample.add(self._real(origin, inputs[0]).reshape(-1, inputs[0].shape[-1]))
        elif origin and _KEEPS_UNITS.fullmatch(node.op) and inputs[0].shape[-1:] == output.shape[-1:]:
            self.origins[node] = origin

    def _site(self, node: Node) -> tuple[str | None, Any]:
        """The name of the site, if the node is one, and the module that it belongs to."""
        if node.site:
            return node.site.name if node.site.role == HIDDEN else None, node.site.owner
        calls = {} if node.is_layer or node.module is None else self.functions.get(node.module, {})
        return calls.get(node.op), node.module

    def _real(self, name: str, values: Tensor) -> Tensor:
        """The values at real tokens. Nothing, if they are those of experts and may include padding."""
        decoding = self.has_encoder and "decoder" in name.split(".")
        mask = padding_mask(self.inputs, decoding) if self.layer_mask is None else self.layer_mask
        if mask is None:
            return values
        if values.shape[:-1] == mask.shape:
            return values[mask.to(values.device)]
        self.mask_fits = False
        return values[:0] if "expert" in name else values
