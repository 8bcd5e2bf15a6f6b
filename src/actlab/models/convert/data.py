"""The batches to learn from, and those that are held out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from actlab.errors import UsageError
from actlab.models.sparsity.batches import arguments

_HOLD_EVERY, _MOST_HELD, _MOST_GIVEN = 5, 8, 256
_KEPT_BYTES = 1 << 30


def digest(values: Any) -> str:
    """A hash of the tensors in a batch or a list."""
    total = xxhash.xxh3_128()
    for leaf in (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)):
        total.update(repr((leaf.shape, leaf.dtype)).encode())
        total.update(leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return total.hexdigest()


class Data:
    """Reads an iterable only once, so that a loader that shuffles cannot bring held-out examples back."""

    def __init__(self, model: nn.Module, batches: Any, held_out: Any) -> None:
        self.model, batches = model, _batches(batches, "batches")
        self.kept: Any = batches if isinstance(batches, Sequence) else []
        self.unread = iter(() if isinstance(batches, Sequence) else batches)
        if self.kept is not batches:
            self.kept = list(islice(self.unread, _HOLD_EVERY * _MOST_HELD if held_out is None else 1))
        if not len(self.kept):
            raise UsageError("batches is empty.")
        self.held: set[int] = set()
        self.kept_bytes = 0
        if held_out is None:
            if (count := len(self.kept)) < 2:
                raise UsageError("convert needs two batches or more, since it holds one out. Split this one.")
            self.held = set(range(count - 1, 0, -max(_HOLD_EVERY, count // _MOST_HELD)))
            held_out = [self.kept[index] for index in sorted(self.held)]
        is_named = isinstance(held_out, Mapping) and not any(isinstance(v, Tensor) for v in held_out.values())
        self.held_out = {
            name: [self.prepare(batch) for batch in islice(_batches(each, "held_out"), _MOST_GIVEN)]
            for name, each in (held_out if is_named else {"held-out data": held_out}).items()
        }
        if not self.held_out or not all(self.held_out.values()):
            raise UsageError("held_out is empty.")
        self.digests = {digest(batch) for each in self.held_out.values() for batch in each}
        self.example = next(iter(self.held_out.values()))[0]

    def prepare(self, batch: Any) -> Any:
        """The model's arguments, with no labels. An encoder-decoder's labels become the decoder's input."""
        batch = arguments(self.model, batch)
        ids = batch[0] if isinstance(batch, tuple) and len(batch) == 1 else batch
        if isinstance(ids, Tensor) and getattr(self.model, "main_input_name", None) == "input_ids":
            batch = {"input_ids": ids}
        if isinstance(batch, dict) and (labels := batch.pop("labels", None)) is not None:
            shift = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
            if shift and "decoder_input_ids" not in batch:
                batch["decoder_input_ids"] = shift(labels)
        return batch

    def __iter__(self) -> Iterator[Any]:
        """Training batches without end. Of a stream, the first gibibyte is kept for later epochs."""
        while True:
            order = (self.kept[i] for i in torch.randperm(len(self.kept)).tolist() if i not in self.held)
            fresh = False
            for batch in map(self.prepare, chain(order, self._read_on())):
                if digest(batch) not in self.digests:
                    fresh = True
                    yield batch
            if not fresh:
                raise UsageError("Every batch is also a held-out one. Give batches that differ.")

    def _read_on(self) -> Iterator[Any]:
        for batch in self.unread:
            self.kept_bytes += sum(
                leaf.nbytes for leaf in tree_leaves(self.prepare(batch)) if isinstance(leaf, Tensor)
            )
            if self.kept_bytes < _KEPT_BYTES:
                self.kept.append(batch)
            yield batch


def _batches(given: Any, name: str) -> Iterable[Any]:
    if isinstance(given, Tensor | Mapping):
        return [given]
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise UsageError(f"{name} must be an iterable of batches, such as a DataLoader, not {given!r:.60}.")
    return given
