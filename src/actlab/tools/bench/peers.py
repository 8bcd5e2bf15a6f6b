"""What people use without actlab."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.activations import ActivationModule, FeedForward

# As they are usually written, where that is not how actlab writes them.
_USUAL: dict[str, Callable[..., Tensor]] = {
    "relu2": lambda x: torch.relu(x) ** 2,
    "concat_relu": lambda x: torch.relu(torch.cat([x, -x], -1)),
    "concat_relu2": lambda x: torch.relu(torch.cat([x, -x], -1)) ** 2,
    "sign_square": lambda x: torch.sign(x) * x**2,
    "leaky_relu2": lambda x: F.leaky_relu(x, 0.5) ** 2,
}


class Plain(nn.Module):
    """The plain expression of a module, on that module's parameters."""

    def __init__(self, module: ActivationModule) -> None:
        super().__init__()
        activation, values = module.activation, list(module.parameters())
        self.expression = _USUAL.get(activation.name, activation.formula)
        if values or (activation.expansion == 2 and activation.name not in _USUAL):
            self.expression = lambda x: activation.plain(x, -1, *values)

    def forward(self, x: Tensor) -> Tensor:
        return self.expression(x)


def plain_form(module: nn.Module) -> nn.Module:
    """A user's own module is its own plain form."""
    return (
        Plain(module)
        if isinstance(module, ActivationModule) and not module.activation.make_module
        else module
    )


class _Gated(nn.Module):
    def __init__(self, block: FeedForward, activation: nn.Module) -> None:
        super().__init__()
        self.gate, self.up, self.activation, self.down = block.gate, block.up, activation, block.down

    def forward(self, x: Tensor) -> Tensor:
        assert self.gate is not None
        if isinstance(self.activation, _LigerSwiGLU):
            return self.down(self.activation(self.gate(x), self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


def plain_block(block: FeedForward, activation: nn.Module) -> nn.Module:
    """The layers of `block` around another activation, called one after another."""
    return (
        nn.Sequential(block.up, activation, block.down) if block.gate is None else _Gated(block, activation)
    )


class _LigerSwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        return LigerSiLUMulFunction.apply(gate, up)


class _LigerReLU2(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction

        return LigerReLUSquaredFunction.apply(x)


def liger(name: str, gated: bool) -> nn.Module | None:
    """Liger's kernel for this, where it has one."""
    return {("relu2", False): _LigerReLU2(), ("silu", True): _LigerSwiGLU()}.get((name, gated))
