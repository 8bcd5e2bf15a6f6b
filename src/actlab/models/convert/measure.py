"""Quality, zeros and speed of the original and the converted model, taken in turns."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from actlab.errors import UsageError
from actlab.models.accelerate import accelerate
from actlab.models.convert.blocks import Block
from actlab.models.convert.outputs import Output, call, distance, outputs
from actlab.models.convert.passes import block_rows, temporarily
from actlab.models.convert.result import Quality, Speed
from actlab.models.convert.writing import cache_of, context_length, is_language_model

_TIMED_TOKENS, _TIMED_ROUNDS = 24, 5

Switch = Callable[[], None]
"""Puts the model into one of its two versions."""


@torch.no_grad()
def quality(
    model: nn.Module,
    blocks: list[Block],
    versions: tuple[Switch, Switch],
    held_out: dict[str, list[Any]],
    go_on: Callable[[], bool],
) -> list[Quality]:
    """Goes through the sets side by side, a batch at a time, until they end or `go_on` is false."""
    sums: dict[str, Any] = {name: Counter() for name in held_out}
    metric = ""
    for index in range(max(map(len, held_out.values()))):
        for name, batch in ((name, each[index]) for name, each in held_out.items() if index < len(each)):
            (old, old_zeros), (new, new_zeros) = (_run(model, blocks, batch, each) for each in versions)
            metric, scores = _scores(model, batch, old, new)
            count = len(scores[0])
            means = {"divergence": float(distance(new, old)), "old zeros": old_zeros, "new zeros": new_zeros}
            sums[name].update({key: value * count for key, value in means.items()})
            sums[name].update(count=count, before=float(scores[0].sum()), after=float(scores[1].sum()))
        if not go_on():
            break
    results = []
    for name, total in sums.items():
        means = {key: value / max(total["count"], 1) for key, value in total.items()}
        pair = torch.tensor([means["before"], means["after"]], dtype=torch.float64)
        pair = {"perplexity": pair.exp(), "relative error": pair.sqrt()}.get(metric, pair)
        if not pair.isfinite().all():
            raise UsageError(f"The model gives inf or NaN on {name}. Load it in fp32. It is unchanged.")
        before, after = pair.tolist()
        zeros = means["old zeros"], means["new zeros"]
        results.append(Quality(name, metric, before, after, means["divergence"], *zeros, total["count"]))
    return results


def _run(model: nn.Module, blocks: list[Block], batch: Any, switch: Switch) -> tuple[Output, float]:
    """The first output, and the share of zeros as a mean over the blocks."""
    shares = []

    def count(block: Block, module: nn.Module, args: Any) -> None:
        if len(rows := block_rows(block, args[0], batch)):
            shares.append(1 - int(rows.count_nonzero()) / rows.numel())

    switch()
    with temporarily(model):
        for block in blocks:
            block.down.register_forward_pre_hook(partial(count, block))
        return outputs(call(model, batch), batch)[0], sum(shares) / len(shares)


def _scores(model: nn.Module, batch: Any, old: Output, new: Output) -> tuple[str, list[Tensor]]:
    """The metric's name, and each version's terms of its mean."""
    if is_language_model(model) and isinstance(batch, dict) and "input_ids" in batch:
        ids = batch["input_ids"]
        real = batch.get("attention_mask", torch.ones_like(ids)) > 0
        texts = torch.arange(len(ids), device=ids.device)[:, None].expand_as(ids)[real]
        follows = texts[1:] == texts[:-1]
        losses = (
            nn.functional.cross_entropy(o.values[:-1], ids[real][1:], reduction="none") for o in (old, new)
        )
        return "perplexity", [each[follows] for each in losses]
    if old.is_logits:
        return "agreement", [each.values.argmax(1) == old.values.argmax(1) for each in (old, new)]
    power = old.values.square().mean().clamp_min(1e-20)
    return "relative error", [(each.values - old.values).square().mean(1) / power for each in (old, new)]


@torch.no_grad()
def speed(model: nn.Module, versions: tuple[Switch, Switch], example: Any) -> Speed:
    """One example at a time, which is where zeros can be skipped. An accelerated copy stands for `after`."""
    versions[1]()
    faster = copy.deepcopy(model)
    accelerate(faster)
    versions[0]()
    generates = is_language_model(model) and isinstance(example, dict) and "input_ids" in example
    if generates:
        ids = example["input_ids"]
        ids = ids[example.get("attention_mask", torch.ones_like(ids)) > 0]
        work = partial(_decode, ids=ids[None, : min(_TIMED_TOKENS, context_length(model))])
    else:
        single = tree_map_only(Tensor, lambda each: each[:1] if each.dim() else each, example)
        work = partial(_forward, example=single)
    device = next(model.parameters()).device
    rates: tuple[list[float], list[float]] = [], []
    for _ in range(1 + _TIMED_ROUNDS):
        for each, found in zip((model, faster), rates, strict=True):
            start, count = perf_counter(), work(each)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            found.append(count / (perf_counter() - start))
    unit = "tokens a second" if generates else "examples a second"
    return Speed(unit, median(rates[0][1:]), median(rates[1][1:]), str(device))


def _decode(model: nn.Module, ids: Tensor) -> int:
    """Feed real text one token at a time, as generation does, so that both models do the same work."""
    cache: dict[str, Any] = {}
    for end in range(1, ids.shape[1] + 1):
        output = model(
            input_ids=ids[:, end - 1 if cache else 0 : end], use_cache=True, return_dict=True, **cache
        )
        cache = cache_of(output)
    return ids.shape[1]


def _forward(model: nn.Module, example: Any) -> int:
    call(model, example)
    return 1
