"""Recognising an activation by what it does to numbers, not from a list of other libraries' classes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from actlab.activations import Activation, ActivationModule
from actlab.activations.probe import is_superlinear
from actlab.models.inspect.adapter import CallAdapter
from actlab.models.inspect.state import dry_run

HIDDEN = "hidden"
GATE = "it saturates, like a gate or a pooler's tanh"
POSITIVE = "it keeps a value positive, as for a scale or a variance"
MIXING = "it mixes units, so it is no elementwise activation"
OTHER = "it is not shaped like a hidden activation"

_POINTS = [0, 2.5] + [sign * x for sign in (-1, 1) for x in (0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 8, 100, 200)]
_MIXING = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d, nn.GLU)

Curve = dict[float, float]


def definition(candidate: Callable[..., Any]) -> Activation | None:
    """The formula behind one of actlab's own modules or functions."""
    if isinstance(candidate, nn.Module) and not isinstance(candidate, ActivationModule):
        return None
    found = getattr(candidate, "activation", None)
    return found if isinstance(found, Activation) else None


def role(candidate: Callable[..., Any]) -> str | None:
    """`HIDDEN`, or why this nonlinearity is left alone, or None if it is something else altogether."""
    if definition(candidate) or isinstance(candidate, nn.PReLU | nn.RReLU):
        return HIDDEN
    if isinstance(candidate, _MIXING):
        return MIXING
    if isinstance(candidate, nn.Module) and not _could_be_elementwise(candidate):
        return None
    f = curve(candidate)
    if f is None or all(abs(f[x] - f[0] - x * (f[1] - f[0])) <= 1e-4 * (1 + abs(f[x])) for x in f):
        return None
    if 0 < f[-8] < f[-5] < f[-3] and f[8] > 2:
        return POSITIVE
    if abs(f[5] - f[3]) < 0.25 * abs(f[1] - f[-1]):
        return GATE
    rise, fall = f[5] - f[0], f[0] - f[-5]
    one_sided = rise > 1.01 * abs(fall)
    steepens = fall > 0 and rise > 6 * (f[1] - f[0]) > 0
    return HIDDEN if f[5] > f[3] and (one_sided or steepens) else OTHER


def _could_be_elementwise(module: nn.Module) -> bool:
    tensors = [*module._parameters.values(), *module._buffers.values()]
    if any(t is not None and (nn.parameter.is_lazy(t) or t.numel() > 1) for t in tensors):
        return False
    if isinstance(module, CallAdapter):
        return False
    if isinstance(module, nn.Sequential):
        return len(module) > 1 and all(role(child) for child in module)
    home = type(module).__module__
    if home.startswith("torch.nn.") and home != nn.ReLU.__module__:
        return False
    return not isinstance(module, torch.jit.ScriptModule) and all(role(child) for child in module.children())


def curve(candidate: Callable[..., Any]) -> Curve | None:
    """Its values at fixed points, if it is elementwise and the same in training as in evaluation."""
    holder = candidate if isinstance(candidate, nn.Module) else nn.Module()
    x = torch.tensor(_POINTS, dtype=torch.float32, device="cpu")
    order = torch.arange(len(x), device="cpu") * 7 % len(x)
    try:
        with dry_run(holder):
            for module in holder.modules():
                for tensors in (module._parameters, module._buffers):
                    tensors.update({name: _on_cpu(t) for name, t in tensors.items() if t is not None})  # type: ignore[misc]
            y = candidate(x.clone().view(1, -1))
            holder.train()
            shuffled = candidate(x[order].view(2, 3, 2, 2))
        same = torch.allclose(shuffled.flatten(), y[0, order], rtol=1e-4, atol=1e-6)
        if same and y.shape == (1, len(x)) and shuffled.shape == (2, 3, 2, 2) and y.is_floating_point():
            return dict(zip(_POINTS, y[0].tolist(), strict=True))
    except Exception:  # Whatever refuses a lone tensor is no activation.
        pass
    return None


def _on_cpu(tensor: Tensor) -> Tensor:
    return torch.ones(tensor.shape, device="cpu") if tensor.is_meta else tensor.detach().float().cpu()


def works_in_place(candidate: Callable[..., Any]) -> bool:
    """Whether it overwrites its input."""
    x = torch.linspace(-2, 2, 8, device="cpu").view(1, -1)
    with suppress(Exception), dry_run(candidate if isinstance(candidate, nn.Module) else nn.Module()):
        candidate(given := x.clone())
        return not torch.equal(given, x)
    return False


def same_curve(a: Curve | None, b: Curve | None) -> bool:
    return a is not None and b is not None and all(abs(a[x] - b[x]) <= 1e-5 * (1 + abs(a[x])) for x in a)


def is_square(candidate: Callable[..., Any]) -> bool:
    """Whether doubling a large input much more than doubles the output, so that errors of scale compound."""
    if ours := definition(candidate):
        return is_superlinear(ours)
    f = curve(candidate)
    return f is not None and f[200] > 3 * f[100] > 0
