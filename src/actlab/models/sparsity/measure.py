"""How much of a model's hidden work is zero, or small enough to skip."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from actlab.errors import UsageError
from actlab.models.inspect import flow
from actlab.models.inspect.curves import HIDDEN
from actlab.models.inspect.sites import Survey, nth_call, some, survey
from actlab.models.inspect.state import check_model
from actlab.models.sparsity.cett import Sample, skippable
from actlab.models.swap.resize import is_dense
from actlab.models.watch.taps import function_sites

_KEEPS_UNITS = {
    "dropout",
    "identity",
    "mul",
    "square",
    "pow",
    "to",
    "float",
    "type_as",
    "contiguous",
    "view",
    "reshape",
}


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
        return "\n".join(lines + ([f"Not seen: {some(self.unseen)}"] if self.unseen else []))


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
    found = survey(model)
    meter, count = _Meter(found, tokens), 0
    for count, batch in enumerate(batches, 1):  # noqa: B007
        meter.begin(inputs := _arguments(model, batch))
        flow.record(model, found.sites, inputs, meter.observe)
    if not meter.counts:
        none = "No activation ran in this model. Sigmoids and tanhs are not measured."
        raise UsageError(none if count else "batches is empty.")
    layers = []
    for name, (zeros, total) in meter.counts.items():
        block = skippable(*meter.blocks[name], cett) if name in meter.blocks else ()
        layers.append(Layer(name, zeros / total, *block))
    known = [site.name for site in found.hidden] + [call.name for call in found.calls]
    return Sparsity(layers, cett, [name for name in known if name not in meter.counts])


def _arguments(model: nn.Module, batch: Any) -> Any:
    """A batch on the model's device. Of a pair such as (images, labels), only what `forward` requires."""
    if isinstance(batch, list | tuple):
        inner = model._modules.get("_orig_mod") or (model.module if hasattr(model, "device_ids") else model)
        parameters = inspect.signature(inner.forward).parameters.values()  # type: ignore[union-attr]
        required = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        batch = tuple(batch[: max(required, 1)])
    elif isinstance(batch, Mapping):
        batch = dict(batch)
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(batch)):
        raise UsageError(f"A batch must hold tensors, not {batch!r:.60}. Tokenise text first.")
    weight = next(model.parameters(), None)
    return batch if weight is None else tree_map_only(Tensor, lambda t: t.to(weight.device), batch)


class _Meter:
    def __init__(self, found: Survey, tokens: int) -> None:
        self.tokens = tokens
        self.has_encoder = any(path.split(".")[-1] == "encoder" for path in found.paths.values())
        self.hidden_calls = {call.name for call in found.calls}
        self.functions = {module: function_sites(path, module) for module, path in found.paths.items()}
        self.counts: dict[str, tuple[int, int]] = {}
        self.blocks: dict[str, tuple[nn.Module, Sample]] = {}

    def begin(self, inputs: Any) -> None:
        self.inputs = inputs if isinstance(inputs, dict) else {}
        self.calls: Counter[str] = Counter()
        self.origins: dict[flow.Step, str] = {}
        """For each tensor that still has the units of a site, that site."""

    def observe(self, step: flow.Step, inputs: list[Tensor], output: Tensor) -> None:
        origin = next((self.origins[source] for source in step.inputs if source in self.origins), None)
        if site := self._site(step):
            self.calls[site] += 1
            name = self.origins[step] = nth_call(site, self.calls[site])
            values = self._without_padding(name, output)
            if values.isnan().any():
                raise UsageError(f"The model gives NaN at {name!r}. actlab.watch can find out why.")
            zeros, total = self.counts.get(name, (0, 0))
            if values.numel():
                self.counts[name] = (
                    zeros + values.numel() - int(values.count_nonzero()),
                    total + values.numel(),
                )
        elif origin and step.scope is not None and step.is_layer and is_dense(step.scope):
            layer, sample = self.blocks.setdefault(origin, (step.scope, Sample(self.tokens)))
            if layer is step.scope:
                sample.add(self._without_padding(origin, inputs[0]).reshape(-1, inputs[0].shape[-1]))
        elif origin and step.name.lower() in _KEEPS_UNITS and inputs[0].shape[-1:] == output.shape[-1:]:
            self.origins[step] = origin

    def _site(self, step: flow.Step) -> str | None:
        if step.site:
            return step.site.name if step.site.role == HIDDEN else None
        if step.is_layer or step.scope is None:
            return None
        name = self.functions.get(step.scope, {}).get(step.name.lower())
        return name if name in self.hidden_calls else None

    def _without_padding(self, name: str, values: Tensor) -> Tensor:
        decoding = self.has_encoder and "decoder" in name.split(".")
        mask = self.inputs.get("decoder_attention_mask" if decoding else "attention_mask")
        if (
            not isinstance(mask, Tensor)
            or mask.dim() != 2
            or values.shape[:-1] not in (mask.shape, (mask.numel(),))
        ):
            return values
        return (
            values[mask.reshape(values.shape[:-1]).to(values.device) > 0]
            if mask.any() and mask.min() >= 0
            else values
        )
