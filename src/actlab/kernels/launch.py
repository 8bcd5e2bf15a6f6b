"""Finds or compiles a kernel, checks it once against the plain expression, and launches it."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from actlab.common.wording import first_line
from actlab.kernels import cpu, gpu, layout, waiting
from actlab.kernels.program import Kernel, KernelSpec

Reference = Callable[[KernelSpec, Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
"""What a kernel must give for a spec's inputs and parameter values, with channels last."""

BACKGROUND_SECONDS = 8.0
"""Seconds for which calls run the plain expression while a kernel compiles. After that they wait."""


def backend(x: Tensor) -> ModuleType:
    return cpu if x.is_cpu else gpu


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"actlab: {message}", RuntimeWarning, stacklevel=2)


class _Slot:
    """One kernel's state: compiling, then checked and `ready`, or `failed`."""

    def __init__(self, prepare: Callable[[], tuple[Kernel | None, Callable[[], Kernel]]]) -> None:
        self.ready: Kernel | None = None
        self.failed = False
        self._built: Kernel | None = None
        self._error = ""
        self._thread: threading.Thread | None = None
        self._deadline = monotonic() + BACKGROUND_SECONDS
        with self._noting_failure():
            self._built, build = prepare()
            if self._built is None:
                self._thread = threading.Thread(target=self._build, args=(build,), name="actlab-compile")
                self._thread.start()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Keeps only the message. A traceback holds tensors, whose autograd nodes abort a graph capture."""
        try:
            yield
        except Exception as error:
            self._error = first_line(error)

    def _build(self, build: Callable[[], Kernel]) -> None:
        with self._noting_failure():
            self._built = build()

    def settle(self, check: Callable[[Kernel], None]) -> None:
        """If compiling has ended, or must be waited for, check the kernel and mark it ready or failed."""
        if self._thread and (waiting.must_wait() or monotonic() > self._deadline):
            self._thread.join()
        if self._built is not None:
            with self._noting_failure():
                check(self._built)
                self.ready = self._built
        if self._error:
            self.failed = True
            warn_once(f"running the plain expression, because its kernel failed ({self._error}).")


_slots: dict[tuple[Any, ...], _Slot] = {}
if hasattr(os, "register_at_fork"):  # A child has none of the threads that were compiling.
    os.register_at_fork(after_in_child=_slots.clear)


def launch(
    spec: KernelSpec,
    inputs: Sequence[Tensor],
    values: Sequence[Tensor],
    dim: int | None,
    reference: Reference,
    reuse_gradient: bool = False,
) -> list[Tensor] | None:
    """The spec's outputs, then its parameters' gradients; or None if no kernel can give them now.

    `dim` is the channel dimension, where that matters. `reuse_gradient` says that the last input, a
    gradient without gaps, may be overwritten.
    """
    x = inputs[0]
    plan = layout.plan(x.shape, tuple(map(Tensor.stride, inputs)), dim, spec.halves)
    # Hooks on saved tensors can hand a backward pass another dtype or layout than the forward pass had.
    if inputs[-1].dtype != spec.dtype or (spec.per_column and plan.cols != values[0].numel()):
        return None
    tensors, steps = _arrange(spec, plan, inputs, reuse_gradient)
    device = backend(x)
    variant = device.variant(plan.rows, plan.cols, tensors, steps)
    slot = _slots.get((spec, device, variant))
    if slot is None or slot.ready is None:
        # A check reads results back, which a graph that is being captured cannot do.
        if (slot and slot.failed) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        with waiting.blocked():
            slot = _slots[spec, device, variant] = slot or _Slot(lambda: device.prepare(spec, variant))
            slot.settle(lambda kernel: _check(kernel, spec, x, reference))
        if slot.ready is None:
            return None
    return _run(slot.ready, plan, tensors, steps, values, len(inputs))


def _arrange(
    spec: KernelSpec, plan: layout.Plan, inputs: Sequence[Tensor], reuse_gradient: bool
) -> tuple[list[Tensor], list[int]]:
    """The inputs in a form that a kernel can read, then room for the outputs; and the steps of all."""
    x, narrow, wide = inputs[0], plan.narrow, plan.wide
    tensors: list[Tensor] = list(inputs)
    steps: list[Any] = list(plan.steps)
    if None in steps:
        for index, form in enumerate([narrow] + [wide] * (len(inputs) - 1)):
            if steps[index] is None:
                tensors[index] = layout.empty(x, form.shape, form.strides).copy_(inputs[index])
                steps[index] = form.step
    if spec.forward:
        tensors.append(layout.empty(x, wide.shape, wide.strides))
        steps.append(wide.step)
    if spec.backward:
        reuse = spec.halves == 1 and (reuse_gradient or plan.steps[-1] is None)
        tensors.append(tensors[len(inputs) - 1] if reuse else layout.empty(x, narrow.shape, narrow.strides))
        steps.append(narrow.step)
        if spec.gated:
            tensors.append(layout.empty(x, wide.shape, wide.strides))
            steps.append(wide.step)
    return tensors, steps


def _run(
    kernel: Kernel,
    plan: layout.Plan,
    tensors: list[Tensor],
    steps: list[int],
    values: Sequence[Tensor],
    inputs: int,
) -> list[Tensor]:
    sums = kernel(plan.rows, plan.cols, tensors, steps, [value.float().contiguous() for value in values])
    if sums is None:
        return tensors[inputs:]
    totals = sums.sum(1).unbind()
    return tensors[inputs:] + [total.to(value.dtype) for total, value in zip(totals, values, strict=True)]


def _check(kernel: Kernel, spec: KernelSpec, like: Tensor, reference: Reference) -> None:
    """Raise unless the kernel agrees with the plain expression on a few thousand values."""
    rows, cols = 19, 144

    def probe(size: int, stride: int) -> Tensor:
        """Multiples of 1/32 from -4 to 4, shuffled. They are exact in every dtype."""
        return (torch.arange(size, device=like.device) * stride % 257 - 128).float() / 32

    inputs = [probe(rows * cols, 37).view(rows, -1).to(spec.dtype)]
    inputs += [
        probe(rows * cols * spec.halves, stride).view(rows, -1).to(spec.dtype)
        for stride in (53, 71)[: len(spec.inputs) - 1]
    ]
    values = [probe(cols if spec.per_column else 1, 11) / 16 + 0.75 + n / 8 for n in range(spec.parameters)]
    plan = layout.plan(inputs[0].shape, tuple(map(Tensor.stride, inputs)), 1, spec.halves)
    results = _run(kernel, plan, *_arrange(spec, plan, inputs, False), values, len(inputs))
    tolerance = max(2 * torch.finfo(spec.dtype).eps, 1e-4)
    for index, (result, expected) in enumerate(zip(results, reference(spec, inputs, values), strict=True)):
        slack = tolerance if index < len(spec.outputs) else 0.01  # Sums cancel.
        if not torch.allclose(result, expected, rtol=tolerance, atol=slack, equal_nan=True):
            raise ArithmeticError("it disagrees with the plain expression")
