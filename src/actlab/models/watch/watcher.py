"""Watching the activations of any model from around its own training loop."""

import warnings
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from actlab import activations
from actlab.errors import UsageError
from actlab.models.inspect.curves import MIXING, is_square
from actlab.models.inspect.sites import Survey, function_sites, nth_call, some, survey
from actlab.models.inspect.state import check_model, is_compiled
from actlab.models.inspect.trace import trace
from actlab.models.inspect.usage import stacked
from actlab.models.watch.dead import DeadUnits
from actlab.models.watch.diagnosis import Diagnoser, Diagnosis
from actlab.models.watch.history import DEAD, GRADIENT, INPUT, MISSING, MOST_ROWS, OUTPUT, SCALE, History
from actlab.models.watch.hooks import Hook, attach

_FLUSH_EVERY = 64
_COUNT_UNITS_EVERY = 10


def watch(model: nn.Module, *, every: int = 1) -> "Watch":
    """Use as `with actlab.watch(model) as w:` around a training loop, then `print(w.diagnosis())`.

    Each forward pass with gradients on is a step, and one step in `every` is read. `print(w)` shows the
    latest readings at each site.
    """
    return Watch(model, every)


class Watch:
    def __init__(self, model: nn.Module, every: int) -> None:
        check_model(model, "watch")
        if not isinstance(every, int) or every < 1:
            raise UsageError(f"every must be a whole number of steps, at least 1, not {every!r}.")
        self._model, self._found = model, survey(model)
        self._history, self._stack = History(every), ExitStack()
        sites = self._found.sites
        self._hidden, self._squares = set(self._found.expected), _stacked_squares(model, self._found)
        self._awaiting: dict[object, list[int]] = defaultdict(list)
        """For each site or layer run in a re-entrant checkpoint, the columns that await a gradient."""
        self._halves: set[str] = set()
        self._calls: dict[str, int] = {}
        self._units: dict[int, DeadUnits] = {}
        self._layer_hooks: dict[nn.Module, RemovableHandle] = {}
        self._depth, self._step_over, self._reading, self._counting = 0, True, False, False
        self.steps = 0
        """How many steps have been seen."""
        called = any(function_sites(path, module) for module, path in self._found.paths.items())
        if not called and all(site.role == MIXING for site in sites):
            raise UsageError(f"Nothing to watch: no activation was found in this {type(model).__name__}.")

    def __enter__(self) -> Self:
        model, stack = self._model, self._stack
        if is_compiled(model):
            warnings.warn(
                "Compiled code cannot be watched, so it runs uncompiled until the watch ends.", stacklevel=2
            )
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        attach(stack, self._found, self._on_site)
        stack.enter_context(model.register_forward_pre_hook(Hook(self._on_input), with_kwargs=True))
        stack.enter_context(model.register_forward_hook(Hook(self._on_output), always_call=True))
        for layer in model.modules():
            if layer._parameters and not layer._modules:
                self._layer_hooks[layer] = stack.enter_context(
                    layer.register_forward_hook(Hook(self._on_layer))
                )
        self._depth = 0
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _begin_step(self) -> None:
        readings, between = divmod(self.steps, self._history.every)
        self._reading = not between
        self._counting = readings < _COUNT_UNITS_EVERY or (readings + 1) % _COUNT_UNITS_EVERY == 0
        if self._reading and readings % _FLUSH_EVERY == 0:
            self._history.flush(self.steps)
            if len(self._history.steps) > MOST_ROWS:
                found = self._examine()
                self._history.thin(each.step for each in (found, found and found.then) if each)
        self.steps += 1
        self._calls.clear()
        self._awaiting.clear()
        self._step_over = False

    def _on_input(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._training_pass() and not self._depth:
            self._begin_step()
            self._depth = 1
            if self._reading and _measurable(first := next(iter(args or kwargs.values()), None)):
                self._read(SCALE, self.steps, 0, first)
        elif not torch.compiler.is_compiling() and self._depth:
            self._depth += 1

    def _on_output(self, module: nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or not self._depth:
            return
        self._depth -= 1
        self._step_over = not self._depth
        if self._step_over and self._reading:
            parts = tree_leaves(result) if not isinstance(result, Tensor) else [result]
            # A loss is passed over: its size and its gradient say nothing of the network's.
            if (output := next((t for t in parts if _measurable(t) and t.numel() > 1), None)) is not None:
                self._measure(OUTPUT, output)

    def _on_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        """Reads the gradient at the first layer that trains, and stops listening to the others."""
        if torch.compiler.is_compiling() or not _measurable(output):
            return
        if _in_backward():
            self._on_recomputed(layer, output)
        elif self._training_pass() and (self._reading or not self.steps):
            if output.grad_fn:
                output.grad_fn.register_prehook(
                    partial(self._on_gradient, max(self.steps, 1), 0, output.output_nr)
                )
            elif _in_reentrant_checkpoint() and any(p.requires_grad for p in layer.parameters()):
                self._awaiting[layer].append(0)
            else:
                return
            for other in [other for other in self._layer_hooks if other is not layer]:
                self._layer_hooks.pop(other).remove()

    def _training_pass(self) -> bool:
        """Gradients will follow, and this is neither a trace nor a checkpoint being recomputed."""
        if torch.compiler.is_compiling() or _in_backward():
            return False
        return torch.is_grad_enabled() or (self._model.training and _in_reentrant_checkpoint())

    def _on_recomputed(self, key: object, output: Any) -> None:
        """A re-entrant checkpoint builds its graph only now. The last call gets its gradient first."""
        self._step_over |= not self._depth
        if not (self._awaiting.get(key) and _measurable(output) and output.grad_fn):
            return
        columns, index = self._awaiting[key], output.output_nr

        def on_gradient(gradients: tuple[Tensor | None, ...]) -> None:
            if columns:
                self._on_gradient(self.steps, columns.pop(), index, gradients)

        output.grad_fn.register_prehook(on_gradient)

    def _on_site(self, names: list[str], output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if _in_backward():
            self._on_recomputed(names[0], output)
            return
        if not self._depth:  # The loop calls parts of the model, so only a backward pass ends a step.
            if not (self._training_pass() and _measurable(output)):
                return
            if self._step_over:
                self._begin_step()
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(self._on_backward)
        if not (self._reading and _measurable(output)):
            return
        count = self._calls[names[0]] = self._calls.get(names[0], 0) + 1
        site = names[(count - 1) % len(names)]
        name = nth_call(site, (count - 1) // len(names) + 1)
        if name not in self._history.columns:
            self._history.columns[name] = len(self._history.columns)
            for group in (self._hidden, self._squares):
                group.update([name] if site in group else [])
        if output.numel() == 1:  # A lone value would always look as if it rested at the lowest.
            self._hidden.discard(name)
        column = self._measure(name, output)
        if _in_reentrant_checkpoint():
            self._awaiting[names[0]].append(column)
        if self._counting and name in self._hidden:
            self._count_dead_units(site, column, output.detach())

    def _measure(self, name: str, tensor: Tensor) -> int:
        column = self._history.columns[name]
        if tensor.dtype == torch.float16:
            self._halves.add(name)
        self._read(SCALE, self.steps, column, tensor)
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(partial(self._on_gradient, self.steps, column, tensor.output_nr))
        return column

    def _on_backward(self, gradients: object) -> None:
        self._step_over = True

    def _on_gradient(self, step: int, column: int, index: int, gradients: tuple[Tensor | None, ...]) -> None:
        if _measurable(gradients[index]):
            self._read(GRADIENT, step, column, gradients[index])

    def _read(self, plane: int, step: int, column: int, tensor: Any) -> None:
        tensor = tensor.detach()
        if not tensor.is_contiguous():  # Read it in the order of memory, or it would be copied first.
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        self._history.pending.append((plane, step, column, *torch.aminmax(tensor)))

    def _count_dead_units(self, site: str, column: int, output: Tensor) -> None:
        if column not in self._units:
            self._units[column] = DeadUnits(self._model, site, output)
        if (share := self._units[column].add(output)) is not None:
            self._history.pending.append((DEAD, self.steps, column, share, share))

    def _examine(self) -> Diagnosis | None:
        return Diagnoser(self._history, self._hidden, self._squares, self._halves).diagnose()

    def diagnosis(self) -> Diagnosis | None:
        """Where the run first went wrong, or None if it is healthy now. May be asked at any time."""
        self._history.flush(self.steps)
        if len(self._history.columns) == 2:
            raise UsageError(
                "No training step was seen. Run the model inside `with actlab.watch(model) as w:`, with "
                "gradients on. If you use torch.compile, watch the compiled model."
            )
        return self._examine()

    def unseen(self) -> list[str]:
        """Activations that the model seems to have, of which there is no reading."""
        return [name for name in self._found.expected if name not in self._history.columns]

    def to_dict(self, columns: int = 200) -> dict[str, Any]:
        """JSON values. The tables are by site, then step, with neighbouring steps merged to fit `columns`."""
        if columns < 1:
            raise UsageError(f"columns must be at least 1, not {columns}.")
        found, history = self.diagnosis(), self._history
        starts = np.unique((history.steps - 1) * columns // self.steps, return_index=True)[1]
        table = np.maximum.reduceat(history.table[:, :, 2:], starts, axis=1)

        def plane(index: int, missing: float | None) -> list[list[float | None]]:
            def cell(value: float) -> float | None:
                return missing if value == MISSING else float(f"{value:.4g}") if np.isfinite(value) else None

            return [[cell(value) for value in site] for site in table[index].T.tolist()]

        return {
            "text": repr(found) if found else None,
            "diagnosis": found.to_dict() if found else None,
            "sites": list(history.columns)[2:],
            "steps": history.steps[starts].tolist(),
            "scale": plane(SCALE, 0.0),
            "gradient": plane(GRADIENT, 0.0),
            "dead": plane(DEAD, None),
            "unseen": self.unseen(),
        }

    def __repr__(self) -> str:
        history = self._history
        history.flush(self.steps)
        width = max(map(len, history.columns))
        lines = [
            f"At step {self.steps}",
            f"{'site':<{width}}  {'largest':>9}  {'gradient':>9}  {'dead':>9}",
        ]
        for name, column in history.columns.items():
            if name not in (INPUT, OUTPUT):
                readings = (values[values != MISSING] for values in history.table[:3, :, column])
                cells = (
                    format(r[-1], f) if len(r) else "-"
                    for r, f in zip(readings, (".3g", ".3g", ".0%"), strict=True)
                )
                lines.append(f"{name:<{width}}" + "".join(f"  {cell:>9}" for cell in cells))
        return "\n".join(lines + ([f"Not seen: {some(self.unseen())}"] if self.unseen() else []))


def _stacked_squares(model: nn.Module, found: Survey) -> set[str]:
    """The squares that feed another or are fed by one, and those of which the data flow says nothing."""
    ours = (each for each in found.loose if each.function in activations.names())
    names = {each.name for each in ours if is_square(activations.get(each.function))}
    if squares := {site for site in found.hidden if is_square(site.activation)}:
        graph = trace(model, found.sites)
        names |= {site.name for pair in stacked(graph, squares) for site in pair}
        names |= {site.name for site in squares if not graph.calls[site]}
    return names


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def _in_reentrant_checkpoint() -> bool:
    """The `forward` of an `autograd.Function` has both modes of autograd off, where `no_grad` has one."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def _measurable(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.is_floating_point()
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(value))
        and value.numel() > 0
    )
