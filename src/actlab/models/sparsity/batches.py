"""Turning a user's batch into a model's arguments, with or without its padding."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from actlab.errors import UsageError
from actlab.models.inspect.state import unwrapped


def arguments(model: nn.Module, batch: Any) -> Any:
    """A batch on the model's device. Of a pair such as (images, labels), only what `forward` requires."""
    if isinstance(batch, list | tuple):
        parameters = inspect.signature(unwrapped(model).forward).parameters
        required = sum(
            p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values()
        )
        if "attention_mask" in parameters and required <= 2 and len(batch) > 1 and _is_mask(*batch[:2]):
            batch = {next(iter(parameters)): batch[0], "attention_mask": batch[1]}
        else:
            batch = tuple(batch[: max(required, 1)])
    elif isinstance(batch, Mapping):
        batch = dict(batch)
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(batch)):
        raise UsageError(f"A batch must hold tensors, not {batch!r:.60}. Tokenise text first.")
    weight = next(model.parameters(), None)
    return batch if weight is None else tree_map_only(Tensor, lambda t: t.to(weight.device), batch)


def _is_mask(tokens: Any, mask: Any) -> bool:
    """Whether `mask` is (batch, tokens), with ones and then zeros in each row, or the reverse."""
    if not (isinstance(tokens, Tensor) and isinstance(mask, Tensor) and mask.shape == tokens.shape[:2]):
        return False
    binary = mask.dim() == 2 and bool(((mask == 0) | (mask == 1)).all())
    return binary and bool((mask.diff().count_nonzero(1) <= 1).all())


def layer_mask(layer: nn.Module, args: Any, kwargs: Any) -> Tensor | None:
    """True at the real tokens of a call to one of PyTorch's transformer layers, shaped as its tokens are."""
    given = inspect.signature(layer.forward).bind(*args, **kwargs).arguments
    mask = given.get("src_key_padding_mask", given.get("tgt_key_padding_mask"))
    if mask is None:
        return None
    return (mask if layer.get_submodule("self_attn").batch_first else mask.t()) == 0


def padding_mask(inputs: dict[str, Any], decoder: bool) -> Tensor | None:
    """True at the real tokens, shaped (batch, tokens). None if there is no padding."""
    mask = inputs.get("decoder_attention_mask" if decoder else "attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.any() and mask.min() == 0:
        return mask > 0
    return None


def without_padding(inputs: Any, has_encoder: bool) -> list[Any]:
    """The same sequences with their padding cut out, as one batch for each length."""
    masks = [padding_mask(inputs, decoder) for decoder in (False, True)] if isinstance(inputs, dict) else []
    if not (lengths := [mask.sum(1).tolist() for mask in masks if mask is not None]):
        return [inputs]
    groups = defaultdict(list)
    for row, length in enumerate(zip(*lengths, strict=True)):
        groups[length].append(row)

    def cut(key: str, value: Any, rows: list[int]) -> Any:
        if not isinstance(value, Tensor) or value.shape[:1] != (len(lengths[0]),):
            return value
        mask = masks[
            has_encoder and (key.startswith("decoder_") or (key == "labels" and masks[1] is not None))
        ]
        if mask is None or value.shape[:2] != mask.shape:
            return value[rows]
        return torch.stack([value[row, mask[row]] for row in rows])

    return [
        {key: cut(key, v, rows) for key, v in inputs.items()} for size, rows in groups.items() if all(size)
    ]
