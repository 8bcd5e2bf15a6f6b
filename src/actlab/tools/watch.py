"""Watching the activations of any model from around its own training loop."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from actlab.errors import UsageError
from actlab.tools import taps
from actlab.tools.behaviour import HIDDEN, MIXING, is_square
from actlab.tools.diagnosis import Diagnosis, Examination
from actlab.tools.history import DEAD, GRADIENT, INPUT, MISSING, MOST_ROWS, OUTPUT, SCALE, History, silent
from actlab.tools.resize import is_weighted, unit_dim, width_of
from actlab.tools.sites import nth_call, some, survey
from actlab.tools.state import check_model, is_compiled

_FLUSH_EVERY = 64
_COUNT_UNITS_EVERY = 10
_SAMPLES_A_UNIT = 64
"""A unit is called dead only after this many chances to fire."""


def watch(model: nn.Module) -> "Watch":
    """Use as `with actlab.watch(model) as w:` around a training loop, then `print(w.diagnosis())`.

    Each forward pass with gradients on is a step. `print(w)` shows the latest readings at each site.
    """
    return Watch(model)


class Watch:
    def __init__(self, model: nn.Module) -> None:
        check_model(model, "watch")
        self._model, self._found = model, survey(model)
        self._history, self._stack = History(), ExitStack()
        sites = self._found.sites
        self._hidden = {s.name for s in sites if s.role == HIDDEN} | {call.name for call in self._found.calls}
        self._squares = {site.name for site in self._found.hidden if is_square(site.activation)}
        self._halves: set[str] = set()
        self._calls: dict[str, int] = {}
        self._ranges: dict[int, tuple[Tensor, Tensor, int]] = {}
        self._unit_dims: dict[int, int] = {}
        self._depth, self._step_over = 0, True
        self.steps = 0
        """How many steps have been seen."""
        called = any(taps.function_sites(path, module) for module, path in self._found.paths.items())
        if not called and all(site.role == MIXING for site in sites):
            raise UsageError(f"Nothing to watch: no activation was found in this {type(model).__name__}.")

    def __enter__(self) -> Self:
        model, stack = self._model, self._stack
        if is_compiled(model):
            warnings.warn(
                "Compiled code cannot be watched, so it runs uncompiled until the watch ends.", stacklevel=2
            )
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        taps.attach(stack, self._found, self._on_site)
        stack.enter_context(model.register_forward_pre_hook(taps.Hook(self._on_input), with_kwargs=True))
        stack.enter_context(model.register_forward_hook(taps.Hook(self._on_output), always_call=True))
        self._depth = 0
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _begin_step(self) -> None:
        if self.steps % _FLUSH_EVERY == 0:
            self._history.flush(self.steps)
            if len(self._history.steps) > MOST_ROWS:
                found = self._examine()
                self._history.thin(each.step for each in (found, found and found.then) if each)
        self.steps += 1
        self._calls.clear()
        self._step_over = False

    def _on_input(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _training_pass() and not self._depth:
            self._begin_step()
            self._depth = 1
            if _measurable(first := next(iter(args or kwargs.values()), None)):
                self._read(SCALE, self.steps, 0, first)
        elif not torch.compiler.is_compiling() and self._depth:
            self._depth += 1

    def _on_output(self, module: nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or not self._depth:
            return
        self._depth -= 1
        if not self._depth:
            self._step_over = True
            parts = (
                [result]
                if isinstance(result, Tensor)
                else tree_leaves(dict(result) if isinstance(result, Mapping) else result)
            )
            # A loss is passed over: its size and its gradient say nothing of the network's.
            if (output := next((t for t in parts if _measurable(t) and t.numel() > 1), None)) is not None:
                self._measure(OUTPUT, output)

    def _on_site(self, names: list[str], output: Any) -> None:
        if torch.compiler.is_compiling() or not _measurable(output):
            return
        if not self._depth:
            if not _training_pass():
                return
            if self._step_over:  # The loop calls parts of the model, so only a backward pass ends a step.
                self._begin_step()
        count = self._calls[names[0]] = self._calls.get(names[0], 0) + 1
        site = names[(count - 1) % len(names)]
        name = nth_call(site, (count - 1) // len(names) + 1)
        if name not in self._history.columns:
            self._history.columns[name] = len(self._history.columns)
            for group in (self._hidden, self._squares):
                group.update([name] if site in group else [])
        column = self._measure(name, output)
        if (
            self.steps <= _COUNT_UNITS_EVERY or self.steps % _COUNT_UNITS_EVERY == 0
        ) and name in self._hidden:
            self._count_dead_units(site, column, output.detach())

    def _measure(self, name: str, tensor: Tensor) -> int:
        column = self._history.columns[name]
        if tensor.dtype == torch.float16:
            self._halves.add(name)
        self._read(SCALE, self.steps, column, tensor)
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(partial(self._on_gradient, self.steps, column, tensor.output_nr))
        return column

    def _on_gradient(self, step: int, column: int, index: int, gradients: tuple[Tensor | None, ...]) -> None:
        self._step_over = True
        if _measurable(gradients[index]):
            self._read(GRADIENT, step, column, gradients[index])

    def _read(self, plane: int, step: int, column: int, tensor: Any) -> None:
        tensor = tensor.detach()
        if not tensor.is_contiguous():  # Read it in the order of memory, or it would be copied first.
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        self._history.pending.append((plane, step, column, *torch.aminmax(tensor)))

    def _count_dead_units(self, site: str, column: int, output: Tensor) -> None:
        if output.dim() < 2:
            output = output.reshape(1, -1)
        if column not in self._unit_dims:
            self._unit_dims[column] = _unit_dim(self._model, site, output)
        others = [dim for dim in range(output.dim()) if dim != self._unit_dims[column] % output.dim()]
        low, high = output.amin(others), output.amax(others)
        samples = output.numel() // len(low)
        if (before := self._ranges.pop(column, None)) and before[0].shape == low.shape:
            low, high, samples = low.minimum(before[0]), high.maximum(before[1]), samples + before[2]
        if samples < _SAMPLES_A_UNIT:
            self._ranges[column] = low, high, samples
        else:
            share = silent(low, high, low.min()).mean(dtype=torch.float32)
            self._history.pending.append((DEAD, self.steps, column, share, share))

    def _examine(self) -> Diagnosis | None:
        return Examination(self._history, self._hidden, self._squares, self._halves).diagnose()

    def diagnosis(self) -> Diagnosis | None:
        """Where the run first went wrong, or None if it is healthy now. May be asked at any time."""
        self._history.flush(self.steps)
        if len(self._history.columns) == 2:
            raise UsageError(
                "No training step was seen. Run the model inside `with actlab.watch(model) as w:`, with "
                "gradients on. If you use torch.compile, watch the compiled model. A call such as "
                "actlab.relu2(x) is not seen: use the module."
            )
        return self._examine()

    def unseen(self) -> list[str]:
        """Activations that the model seems to have, of which there is no reading."""
        names = [site.name for site in self._found.hidden] + [call.name for call in self._found.calls]
        return [name for name in names if name not in self._history.columns]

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
            f"After {self.steps} steps",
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


def _training_pass() -> bool:
    """Gradients are on, and this is neither a trace nor a checkpoint being recomputed."""
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and torch._C._current_graph_task_id() < 0
    )


def _measurable(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.is_floating_point()
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(value))
        and value.numel() > 0
    )


def _unit_dim(model: nn.Module, site: str, output: Tensor) -> int:
    """The axis along which a nearby layer has as many units as the output has entries."""
    path = site.split(".")
    for depth in reversed(range(len(path))):
        for layer in filter(is_weighted, model.get_submodule(".".join(path[:depth])).modules()):
            dim = unit_dim(layer)
            if -dim <= output.dim() and output.shape[dim] == width_of(layer):
                return dim
    return 1 if output.dim() > 3 else -1
