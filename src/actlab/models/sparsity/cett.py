"""CETT, the cumulative error of tail truncation ("ReLU² Wins", arXiv 2402.03804).

For one token it is the norm of what the skipped units would have added to a feed-forward block's output,
divided by the norm of that output.
"""

from bisect import bisect_right
from typing import Any

import torch
from torch import Tensor, nn

_THRESHOLDS = 1024


class Sample:
    """Up to `size` of the rows added, each as likely as any other, and the same ones every time."""

    def __init__(self, size: int) -> None:
        self.size, self.generator = size, torch.Generator().manual_seed(0)
        self.rows, self.keys = torch.zeros(0, device="cpu"), torch.zeros(0, device="cpu")

    def add(self, rows: Tensor) -> None:
        keys = torch.cat([self.keys, torch.rand(len(rows), generator=self.generator, device="cpu")])
        best, old = keys.topk(min(self.size, len(keys))).indices, len(self.keys)
        kept, fresh = best[best < old], best[best >= old]
        self.rows = torch.cat([self.rows[kept].to(rows.dtype), rows[(fresh - old).to(rows.device)].cpu()])
        self.keys = keys[torch.cat([kept, fresh])]


@torch.no_grad()
def skippable(layer: nn.Module, sample: Sample, cett: float) -> tuple[float, ...]:
    """The share of units skipped, the mean CETT and the threshold, for the highest threshold within `cett`.

    `sample` holds inputs of `layer`, the block's second one, shaped (tokens, units).
    """
    if not len(sample.rows):
        return ()
    weight, bias = _matrix(layer, sample.rows)
    hidden = sample.rows.to(weight.device).float()
    sizes = hidden.abs() * weight.norm(dim=1)
    outputs = (hidden @ weight + bias).norm(dim=1).clamp(min=1e-30)
    errors = {0.0: 0.0}

    def error(threshold: float) -> float:
        if threshold not in errors:
            errors[threshold] = float(
                ((hidden * (sizes <= threshold)) @ weight).norm(dim=1).div(outputs).mean()
            )
        return errors[threshold]

    # Candidates are quantiles of the sizes, so that ten halvings fix the share to a tenth of a percent.
    draws = torch.randint(sizes.numel(), (64 * _THRESHOLDS,), generator=sample.generator, device="cpu")
    drawn = sizes.flatten()[draws.to(sizes.device)].sort().values
    thresholds = sorted({0.0, *drawn[63::64].tolist()})
    threshold = thresholds[bisect_right(thresholds, cett, key=error) - 1]
    return float((sizes <= threshold).float().mean()), error(threshold), threshold


def _matrix(layer: Any, rows: Tensor) -> tuple[Tensor, Tensor | float]:
    """A layer's weight, shaped (inputs, outputs), and its bias. A quantised layer is run to find them."""
    weight = layer.weight
    if type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point() and weight.element_size() > 1:
        bias = 0.0 if layer.bias is None else layer.bias.float()
        return (weight.T if isinstance(layer, nn.Linear) else weight).float(), bias
    basis = torch.eye(rows.shape[1], dtype=rows.dtype, device=weight.device)
    bias = layer.forward(torch.zeros_like(basis[:1])).float()
    return layer.forward(basis).float() - bias, bias
