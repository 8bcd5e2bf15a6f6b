"""A dense layer that skips units. It keeps its parameters, and its class becomes a subclass.

A layer has one of three roles in `down(relu(up(x)) * value(x))`. Kernels read one unit's weights in one
stretch, so the weight of a `down` `nn.Linear` or of an `up` `Conv1D` is transposed in memory, with its shape
unchanged. It is put back for training, saving and moving, and while most calls have too little to skip.
"""

import sys
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from actlab.activations.eligible import has_dispatch_mode, has_kernels, is_plain_tensor
from actlab.kernels.launch import warn_once
from actlab.models.accelerate import cpu, gpu
from actlab.models.accelerate.deferred import defer
from actlab.models.accelerate.prepared import (
    Prepared,
    Stamp,
    Unsuited,
    backend,
    can_stamp,
    is_worth_skipping,
    prepare,
    products_for,
)
from actlab.models.accelerate.weights import screen_bytes

MOST_GROWTH = 0.3
STEADY_CALLS = 3
"""Calls for which a changed weight must stay the same before it is prepared again, which is slow."""
SWITCH_CALLS = 16
"""The lead that dense or sparse calls need before a block takes their layout, which is slow too."""

_lock = threading.Lock()


@dataclass
class Usage:
    """What a block's recent calls on a CPU were like. Its layers share one."""

    dense_lead: int = 0
    """Calls that were not worth skipping less those that were, kept between 0 and `SWITCH_CALLS`."""
    is_resting: bool = False
    """From when that lead is full until it is gone, the block is a dense one."""


@dataclass(frozen=True)
class Plan:
    """What is copied and saved with a layer."""

    role: str
    block_weights: int
    """The number of weights in the whole block, which limits the size of a screen."""
    callers: frozenset[str]
    """The classes of the module that holds the layer. Any other caller gets a plain, finished tensor."""
    usage: Usage


class State:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.stamp: Stamp | None = None
        self.prepared: Prepared | None = None
        self.steady_calls = 0
        self.is_new = True
        """Until it is first prepared. A layer that was just copied or loaded has its own weight."""
        self.is_training = False
        """From a call with gradients in training mode until `eval()`. An optimiser may rely on strides."""
        self.captured: list[Prepared | None] = []
        """Not empty once a CUDA graph holds the weight's address. From then on the weight stays put."""

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.plan,)


@dataclass(slots=True)
class _Projection:
    """One call of an `up` or `value` layer, unaffected by later writes to its input and parameters."""

    x: Tensor
    prepared: Prepared
    bias: Tensor | None
    keeps_weight: Tensor
    """A copy-on-write clone: a write now moves the parameter, and leaves this memory as it is."""

    def before_relu(self) -> Tensor:
        weights = self.prepared.weights
        if weights.codes is None:
            return self.in_full()
        return self.prepared.products.project(self.x, weights, self.bias, None)

    def before_product(self, factor: Tensor) -> Tensor:
        x, weights = self.x, self.prepared.weights
        shape = (*x.shape[:-1], len(weights.rows))
        if (factor.shape, factor.dtype, factor.device) != (shape, x.dtype, x.device) or not _is_plain(factor):
            return self.in_full()
        return self.prepared.products.project(x, weights, self.bias, factor.contiguous())

    def in_full(self) -> Tensor:
        with torch.autocast(self.x.device.type, enabled=False):
            return F.linear(self.x, self.prepared.weights.rows, self.bias)


def _is_plain(x: Tensor) -> bool:
    return is_plain_tensor(x) and not has_dispatch_mode() and not torch._C._is_any_autocast_enabled()


class Skipping(nn.Module):
    """The methods that a layer gains."""

    bias: Tensor | None
    _dense_class: type[nn.Module]
    _skipping: State

    def forward(self, input: Tensor) -> Tensor:
        weight = self._parameters.get("weight")
        if type(weight) is not nn.Parameter or isinstance(input, torch.fx.Proxy):
            return super().forward(input)
        y = None if torch.compiler.is_compiling() else self._skip(input, weight, self.bias)
        if y is None and self._has_slow_layout(input, weight):
            return cpu.combine_in_fp32(input, weight.T, self.bias)
        return super().forward(input) if y is None else y

    def _has_slow_layout(self, x: Tensor, weight: Tensor) -> bool:
        return (
            weight.dtype in cpu.EMULATED
            and weight.is_cpu
            and isinstance(self, nn.Linear)
            and not weight.is_contiguous()
            and (x.dtype, x.shape[-1:]) == (weight.dtype, weight.shape[1:])
        )

    def _skip(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """The output, or None for the dense path."""
        state = self._skipping
        if state.plan.role != "down" and self._is_resting(weight) and not torch.is_grad_enabled():
            return None
        if gpu.is_capturing(weight):
            state.captured = state.captured or [state.prepared]
        elif state.prepared and not state.prepared.products.pays(weight) and not torch.is_grad_enabled():
            return None
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)):
            state.is_training |= self.training
            self._release()
            return None
        if x.is_cpu and torch.is_autocast_enabled("cpu"):  # Its casts would keep a layout that is slow.
            self._release()
        if not (_is_plain(x) and _fits(x, weight, bias, weight.shape[isinstance(self, nn.Linear)])):
            return None
        if state.plan.role == "down":
            return self._combine(x, weight, bias)
        prepared = self._prepared(weight, x)
        if prepared is None or not self._may_defer(prepared):
            return None
        x, bias = x.clone(memory_format=torch.contiguous_format), None if bias is None else bias.clone()
        return defer(x, prepared.weights.rows.shape[0], _Projection(x, prepared, bias, weight._lazy_clone()))

    def _combine(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        hidden = x.contiguous()
        if x.is_cpu:
            self._count_call(hidden)
        prepared = self._prepared(weight, x)
        y = prepared.products.combine(hidden, prepared.weights, bias) if prepared else None
        if y is not None or not (x.is_cpu and self._is_transposed()):
            return y
        with _lock:  # Another thread may change the layout during the product.
            weight = weight.detach()
        if self._has_slow_layout(x, weight):
            return cpu.combine_in_fp32(x, weight.T, bias)
        return F.linear(x, weight, bias)

    def _count_call(self, hidden: Tensor) -> None:
        usage = self._skipping.plan.usage
        lead = usage.dense_lead + (-1 if is_worth_skipping(hidden) else 1)
        usage.dense_lead = min(max(lead, 0), SWITCH_CALLS)
        if lead <= 0:
            usage.is_resting = False
        elif lead >= SWITCH_CALLS and not usage.is_resting:
            with _lock:
                usage.is_resting = True
                self._release()

    def _is_resting(self, weight: Tensor) -> bool:
        return self._skipping.plan.usage.is_resting and weight.is_cpu

    def _may_defer(self, prepared: Prepared) -> bool:
        plan = self._skipping.plan
        # A graph's replays run no Python, which could notice that the screen is out of date.
        if plan.role == "up" and (prepared.weights.codes is None or self._skipping.captured):
            return False
        # Past `_skip`, `forward` and the two frames of `nn.Module.__call__`. Hooks add a third.
        caller = sys._getframe(2)
        for _ in range(3):
            caller = caller.f_back or caller
        return caller.f_code.co_qualname.rpartition(".")[0] in plan.callers

    def _rows(self, weight: Tensor) -> Tensor:
        """The weight, shaped (units, width)."""
        return weight.detach().T if self._is_transposed() else weight.detach()

    def _is_transposed(self) -> bool:
        return isinstance(self, nn.Linear) == (self._skipping.plan.role == "down")

    def _prepared(self, weight: Tensor, x: Tensor) -> Prepared | None:
        """What the kernels need, if they suit this call and it is up to date."""
        state = self._skipping
        stamp, prepared = state.stamp, state.prepared
        kind = prepared.products if prepared else backend(weight)
        most = kind.most_combined if state.plan.role == "down" else kind.most_projected
        if state.is_training or self._is_resting(weight) or x.numel() > most * x.shape[-1]:
            return None
        if stamp is not None and stamp.matches(weight) and state.steady_calls > STEADY_CALLS:
            return prepared if prepared and prepared.products.pays(weight) else None
        if has_kernels(weight) and not gpu.is_capturing(weight):
            with _lock:
                try:
                    self._refresh(weight)
                except Unsuited as reason:
                    warn_once(f"an accelerated layer takes the dense path, because {reason}.")
        return None

    def _refresh(self, weight: Tensor) -> None:
        state = self._skipping
        if self._is_resting(weight):  # Since this thread last looked.
            return None
        if state.is_new:
            return self.prepare()
        if state.stamp is None or not state.stamp.matches(weight):
            state.stamp, state.prepared, state.steady_calls = None, None, 0
            if not can_stamp(weight):
                raise Unsuited("its weight shares memory. Call actlab.accelerate again to give it a copy")
            state.stamp = Stamp(weight)
        state.steady_calls += 1
        if state.steady_calls == STEADY_CALLS:
            self.prepare()

    def prepare(self) -> None:
        """Get ready to skip units, or raise `Unsuited`."""
        state, weight, bias = self._skipping, self._parameters["weight"], self._parameters.get("bias")
        assert weight is not None
        state.prepared, state.is_new, state.steady_calls = None, False, STEADY_CALLS + 1
        products = products_for(weight)
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            rows = self._rows(weight)
            if not (rows.is_contiguous() and can_stamp(weight)):
                if state.captured:
                    raise Unsuited("a CUDA graph holds its weight as it is")
                rows = rows.clone(memory_format=torch.contiguous_format)
                weight.data = rows.T if self._is_transposed() else rows
            room = MOST_GROWTH * state.plan.block_weights * rows.element_size()
            screened = state.plan.role == "up" and screen_bytes(*rows.shape) <= room and products.pays(rows)
            try:
                state.prepared = prepare(rows, bias, state.plan.role, screened)
            except Unsuited:
                self._release()
                raise
            finally:
                state.stamp, state.steady_calls = Stamp(weight), STEADY_CALLS + 1

    def _release(self) -> None:
        """Free the screen, and give the weight its usual layout."""
        state, weight = self._skipping, self._parameters.get("weight")
        state.stamp, state.prepared, state.steady_calls = None, None, 0
        if type(weight) is nn.Parameter and not weight.is_contiguous() and not state.captured:
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.detach().contiguous()

    def undo(self) -> None:
        self._release()
        _layers().discard(self)
        del self._skipping
        object.__setattr__(self, "__class__", self._dense_class)

    def train(self, mode: bool = True) -> Any:
        if mode:
            self._release()
        else:
            self._skipping.is_training = False
        return super().train(mode)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """`to`, `half`, `share_memory` and the like."""
        self._release()
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Safetensors takes contiguous tensors only."""
        if self._is_transposed():
            self._release()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._skipping.captured and not keep_vars and prefix + "weight" in destination:
            destination[prefix + "weight"] = destination[prefix + "weight"].contiguous()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank_layer, (self._dense_class,), self.__getstate__()


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None, inputs: int) -> bool:
    """Whether kernels may read these tensors. If not, the dense path broadcasts, or raises its error."""
    is_alike = x.device == weight.device and x.dtype == weight.dtype
    return (
        is_alike
        and x.shape[-1:] == (inputs,)
        and x.numel() > 0
        and (
            bias is None
            or (
                type(bias) is nn.Parameter
                and (bias.dtype, bias.device, bias.stride()) == (x.dtype, x.device, (1,))
                and bias.numel() * x.shape[-1] == weight.numel()
            )
        )
    )


@cache
def _layers() -> WeakSet[Skipping]:
    """Every layer that skips. Optimisers get their hook when the first is made."""
    register_optimizer_step_pre_hook(_before_step)
    return WeakSet()


def _before_step(optimiser: Optimizer, args: Any, kwargs: Any) -> None:
    """A fused optimiser pairs values by their place in memory, so what it trains gets its usual layout."""
    if torch.compiler.is_compiling() or not _layers():
        return
    trained = {id(each) for group in optimiser.param_groups for each in group["params"]}
    for layer in list(_layers()):
        weight = layer._parameters.get("weight")
        if weight is not None and id(weight) in trained:
            layer._release()
            if weight.grad is not None and weight.is_contiguous():
                weight.grad = weight.grad.contiguous()


@cache
def _subclass(dense: type) -> type[Skipping]:
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        """`type(layer)(...)` makes a dense layer."""
        object.__setattr__(self, "__class__", dense)
        self.__init__(*args, **kwargs)

    members = {"__module__": dense.__module__, "__init__": construct, "_dense_class": dense}
    return type(dense.__name__, (Skipping, dense), members)


def make_skipping(layer: nn.Module, plan: Plan) -> Skipping:
    if not isinstance(layer, Skipping):
        object.__setattr__(layer, "__class__", _subclass(cast(type, type(layer))))
    assert isinstance(layer, Skipping)
    captured = layer._skipping.captured if "_skipping" in vars(layer) else []
    layer._skipping = State(plan)
    layer._skipping.captured = captured
    _layers().add(layer)
    return layer


def blank_layer(dense: type) -> nn.Module:
    """An empty layer to unpickle into. Saved models name this and the classes above, which cannot move."""
    layer = object.__new__(_subclass(dense))
    _layers().add(layer)
    return layer
