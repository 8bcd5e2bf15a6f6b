"""What a model returns, and how far two such returns are apart."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from actlab.errors import UsageError
from actlab.models.convert.writing import CACHE_NAMES, sample
from actlab.models.sparsity.batches import padding_mask

_NOT_OUTPUTS = ("loss", "hidden_states", "attentions", "encoder_last_hidden_state", *CACHE_NAMES)


@dataclass(frozen=True)
class Output:
    values: Tensor
    """Shaped (rows, width), in fp32, with no padding."""
    is_logits: bool


def call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def real_rows(values: Tensor, batch: Any, decoder: bool = False) -> Tensor:
    """(..., width) as (rows, width), less the padding that the batch's attention mask marks."""
    mask = padding_mask(batch, decoder) if isinstance(batch, dict) else None
    if mask is not None and values.shape[:-1] == mask.shape:
        return values[mask.to(values.device)]
    return values.reshape(-1, values.shape[-1] if values.dim() > 1 else 1)


def outputs(returned: Any, batch: Any) -> list[Output]:
    """The floating-point tensors that a model returned. Logits are known by their name."""
    if is_dataclass(returned) and not isinstance(returned, Mapping):
        returned = vars(returned)
    named = returned.items() if isinstance(returned, Mapping) else [("", returned)]
    decoder = isinstance(batch, dict) and "decoder_input_ids" in batch
    found = [
        Output(
            rows := real_rows(leaf, batch, decoder).float(),
            str(name).endswith("logits") and rows.shape[1] > 1,
        )
        for name, value in named
        if not str(name).endswith(_NOT_OUTPUTS)
        for leaf in tree_leaves(value)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim()
    ]
    if not found:
        raise UsageError("The model returns no floating-point tensor to learn from, other than a loss.")
    return found


def distance(new: Output, old: Output) -> Tensor:
    """The mean KL divergence for logits. Otherwise the squared error, relative to the old values' squares."""
    if old.is_logits:
        p, q = (each.values.clamp_min(-1e30).log_softmax(-1) for each in (old, new))
        return (p.exp() * (p - q)).sum(-1).mean()
    return (new.values - old.values).square().mean() / _power(old.values)


def fisher_probe(output: Output) -> Tensor:
    """A random scalar whose gradient has the curvature of `distance`, summed over rows, as its covariance."""
    values = output.values
    if output.is_logits:
        return nn.functional.cross_entropy(values, sample(values.detach())[:, 0], reduction="sum")
    return (values * torch.randn_like(values)).sum() * (2 / values.shape[1] / _power(values)).sqrt()


def _power(values: Tensor) -> Tensor:
    return values.detach().square().mean().clamp_min(1e-20)
