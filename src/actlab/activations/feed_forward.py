"""The feed-forward block of a transformer."""

from typing import Any

import torch
from torch import Tensor, nn

from actlab.activations import dispatch
from actlab.activations.eligible import is_plain_tensor
from actlab.activations.modules import ActivationModule
from actlab.activations.registry import ActivationLike, resolve
from actlab.errors import UsageError


class FeedForward(nn.Module):
    """`down(activation(up(x)))`, or with `gated=True`, `down(activation(gate(x)) * up(x))`.

    `hidden` is the width that `down` reads, by default four times `width`. The layer that feeds a concat
    activation is half as wide. Of the hidden tensors, the backward pass keeps the pre-activations alone.
    A gated unit's name, such as "swiglu", implies `gated=True`. Input and output are shaped (..., width).
    """

    def __init__(
        self,
        width: int,
        hidden: int | None = None,
        activation: ActivationLike = "relu2",
        *,
        gated: bool | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        make = resolve(activation)
        if make.gated and gated is False:
            raise UsageError(f"{make.name!r} is a gated unit, so gated cannot be false. Leave gated out.")
        gated = gated or make.gated
        if isinstance(hidden, str):
            raise UsageError(f"hidden must be a number. Did you mean activation={hidden!r}?")
        hidden = 4 * width if hidden is None else hidden
        if width < 1 or hidden < 1:
            raise UsageError(f"width and hidden must be at least 1, not {width} and {hidden}.")
        if isinstance(width, float) or isinstance(hidden, float):
            raise UsageError(f"width and hidden must be integers, not {width} and {hidden}. Use round().")
        if hidden % make.expansion:
            raise UsageError(f"{make.name} doubles its input, so hidden must be even, not {hidden}.")
        narrow = hidden // make.expansion
        self.gate = nn.Linear(width, narrow, bias) if gated else None
        self.up = nn.Linear(width, hidden if gated else narrow, bias)
        self.activation: nn.Module = make.ungated(channels=narrow)
        self.up_activation: nn.Module | None = make.ungated(channels=hidden) if make.activates_up else None
        self.down = nn.Linear(hidden, width, bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        absent = {} if "up_activation" in state["_modules"] else {"up_activation": None}  # As in older files.
        super().__setstate__(absent | state)

    def forward(self, x: Tensor) -> Tensor:
        inputs = [self.up(x)] if self.gate is None else [self.gate(x), self.up(x)]
        # Each is read once: `swap` counts the reads to tell how often a site is called.
        activation, up_activation = self.activation, self.up_activation
        if up_activation is not None:
            inputs[1] = up_activation(inputs[1])
        fused = self._fused(activation, inputs) if all(is_plain_tensor(each) for each in inputs) else None
        if fused is not None:
            return fused
        if self.gate is None:
            return self.down(activation(inputs[0]))
        gate, up = inputs
        # A square can overflow fp16 although its product with `up` does not.
        gate = gate.float() if gate.dtype is torch.float16 else gate
        return self.down((activation(gate) * up).to(up.dtype))

    def _fused(self, module: nn.Module, inputs: list[Tensor]) -> Tensor | None:
        """The rest of the block in one step; None if that would skip anything that the modules do."""
        down, first = self.down, inputs[0]
        if not (
            isinstance(module, ActivationModule)
            and (torch.is_grad_enabled() or dispatch.worth_fusing(module.activation, first))
            and _unmodified(module, ActivationModule)
            and _unmodified(down, nn.Linear)
            and is_plain_tensor(down.weight)
            and module.dim in (-1, first.dim() - 1)
            and first.numel() > 0
            and first.shape[-1] * module.activation.expansion == down.weight.shape[1]
        ):
            return None
        from actlab.activations import fused

        hidden = (*first.shape[:-1], down.weight.shape[1])
        if any(up.shape != hidden or up.dtype != first.dtype for up in inputs[1:]):
            return None
        weight: Tensor = down.weight
        bias: Tensor | None = down.bias
        device = first.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            if first.dtype != torch.get_autocast_dtype(device):
                return None
            weight, bias = weight.to(first.dtype), None if bias is None else bias.to(first.dtype)
        matrices = [each.reshape(-1, each.shape[-1]) for each in inputs]
        values = [getattr(module, name) for name in module.activation.learn]
        call = fused.call_for(module.activation, matrices[0], 1, values, gated=len(inputs) == 2)
        if call is None:
            return None
        y = fused.ActivateAndProject.apply(call, weight, bias, *matrices, *values)
        return y.view(*hidden[:-1], weight.shape[0])


def _unmodified(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run the `forward` of `kind` and nothing else."""
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return (
        type(module).forward is kind.forward
        and type(module).__call__ is nn.Module.__call__
        and "forward" not in vars(module)
        and not any(getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in hooks)
    )
