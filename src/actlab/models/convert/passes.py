"""Running the user's model as the teacher, or with the students in place of its blocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actlab.models.convert.blocks import Block, matrix, training_dtype
from actlab.models.convert.outputs import Output, call, fisher_probe, outputs, real_rows
from actlab.models.convert.student import Student
from actlab.models.inspect.layers import is_dense
from actlab.models.inspect.sites import install
from actlab.models.inspect.state import snapshot

_SAMPLED_CLASSES = 4096


@contextmanager
def temporarily(model: nn.Module) -> Iterator[None]:
    """Undo, at the end, every change to the model's attributes and hooks."""
    restore = snapshot(model)
    try:
        yield
    finally:
        restore()


def block_rows(block: Block, values: Tensor, batch: Any) -> Tensor:
    decoder = isinstance(batch, dict) and "decoder_input_ids" in batch and "decoder" in block.site.name
    return real_rows(values, batch, decoder)


class Passes:
    """Forward passes of a frozen model. A large vocabulary is sampled, as its head can be half the work."""

    def __init__(self, model: Any, blocks: list[Block], example: Any) -> None:
        self.model, self.blocks = model, blocks
        self.head: Any = None
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if type(head) is nn.Linear and head.out_features > 2 * _SAMPLED_CLASSES:
            seen = []
            with temporarily(model), torch.no_grad():
                head.register_forward_hook(lambda module, args, output: seen.append(output))
                logits = getattr(call(model, example), "logits", None)
            self.head = head if len(seen) == 1 and seen[0] is logits else None
        self.head_weight: Any = self.head.weight if self.head else None
        self.class_mass = torch.full([self.head.out_features if self.head else 0], 0.02)
        """Each class's summed probability in the passes that `probe` made, and a little more."""

    @contextmanager
    def in_bf16(self) -> Iterator[None]:
        """Let large fp32 layers multiply in bf16. Autocast would convert their weights at every call."""
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        with temporarily(self.model):
            for layer in filter(_is_stock_layer, self.model.modules()):
                if training_dtype(layer) != torch.bfloat16 or (layer is head and not self.head):
                    continue
                weight = matrix(layer).T
                if layer is head:  # Logits can share an offset of 100, where bf16 has steps of a half.
                    weight = weight - weight.mean(0)
                    self.head_weight = weight = weight.bfloat16()
                bias = None if layer.bias is None else layer.bias.bfloat16()
                layer.forward = partial(_linear, weight=weight.bfloat16(), bias=bias)
            yield

    def observe(self, batch: Any) -> list[tuple[Tensor, Tensor]]:
        """The inputs and outputs of each original block, shaped (tokens, width)."""
        with temporarily(self.model), torch.no_grad():
            self._keep_classes(torch.arange(1), torch.ones(1))
            seen = self._listen()
            call(self.model, batch)
        return [(self._rows(b, xs, batch), self._rows(b, ys, batch)) for b, (xs, ys) in seen.items()]

    def probe(self, batch: Any) -> list[tuple[Tensor, Tensor, Tensor]]:
        """As `observe`, with a sample of the Fisher gradient at each block's output."""
        with temporarily(self.model):
            seen = self._listen()
            found = outputs(call(self.model, batch), batch)
        ends = [y for _, ys in seen.values() for y in ys]
        total = torch.stack([fisher_probe(each) for each in found]).sum()
        gradients = iter(torch.autograd.grad(total, ends, materialize_grads=True))
        if self.head:
            self.class_mass += found[0].values.detach().softmax(-1).sum(0).cpu()
        return [
            (
                self._rows(b, xs, batch),
                self._rows(b, ys, batch),
                self._rows(b, [next(gradients) for _ in ys], batch),
            )
            for b, (xs, ys) in seen.items()
        ]

    def both(self, batch: Any, students: list[Student]) -> tuple[list[Output], list[Output], list[Tensor]]:
        """The students' outputs, the teacher's, and the inputs of the students' activations."""
        kept: list[Tensor] = []
        with temporarily(self.model):
            self._sample_classes(batch)
            with torch.no_grad():
                old = outputs(call(self.model, batch), batch)
            for student in students:
                _stand_in(student, lambda block, z: kept.append(block_rows(block, z, batch)))
            return outputs(call(self.model, batch), batch), old, kept

    def _listen(self) -> dict[Block, tuple[list[Tensor], list[Tensor]]]:
        seen: dict[Block, tuple[list[Tensor], list[Tensor]]] = {block: ([], []) for block in self.blocks}

        def keep_output(ys: list[Tensor], module: nn.Module, args: Any, y: Tensor) -> Tensor:
            ys.append(y)
            return y.requires_grad_(torch.is_grad_enabled()).clone() if y.is_leaf else y.clone()

        for block, (xs, ys) in seen.items():
            block.inputs[0].register_forward_pre_hook(lambda module, args, xs=xs: xs.append(args[0].clone()))
            block.down.register_forward_hook(partial(keep_output, ys))
        return seen

    def _rows(self, block: Block, calls: list[Tensor], batch: Any) -> Tensor:
        if not calls:
            return torch.empty(0, device=block.down.weight.device)
        return torch.cat([block_rows(block, each.detach(), batch) for each in calls])

    def _sample_classes(self, batch: Any) -> None:
        """The batch's own tokens, and others by their frequency (sampled softmax, arXiv 1412.2007)."""
        if self.head:
            chance = (self.class_mass / self.class_mass.sum() * _SAMPLED_CLASSES).clamp_max(1)
            if isinstance(batch, dict) and "input_ids" in batch:
                chance[batch["input_ids"].flatten().cpu().clamp_max(len(chance) - 1)] = 1
            classes = (torch.rand_like(chance) < chance).nonzero()[:, 0]
            self._keep_classes(classes, chance[classes])

    def _keep_classes(self, classes: Tensor, chance: Tensor) -> None:
        if head := self.head:
            bias = -chance.log().to(head.weight) + (0 if head.bias is None else head.bias[classes])
            weight = self.head_weight[classes]
            head.forward = partial(_linear, weight=weight, bias=bias.to(weight))


def _is_stock_layer(layer: Any) -> bool:
    """Whether it is a dense layer with fp32 weights that does nothing but multiply and add."""
    stock = is_dense(layer) and type(layer).__name__ in ("Linear", "Conv1D") and "forward" not in vars(layer)
    return stock and type(layer.weight) is nn.Parameter and layer.weight.dtype == torch.float32


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(input.to(weight.dtype), weight, bias).to(input.dtype)


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(x)


def _stand_in(student: Student, keep: Callable[[Block, Tensor], None]) -> None:
    """Make the block's layers run the student's weights."""
    block, dtype = student.block, student.block.down.weight.dtype

    def activate(z: Tensor) -> Tensor:
        keep(block, z)
        return student.activate(z)

    for index, layer in enumerate(block.inputs):
        layer.forward = lambda x, index=index: student.up(index, student.encode_input(x))
    block.down.forward = lambda hidden: student.decode_output(student.project(hidden)).to(dtype)
    install({block.site: _Function(activate)})
