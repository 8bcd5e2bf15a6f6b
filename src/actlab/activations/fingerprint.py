"""A short name for what a formula computes, so that stored runs are reused only for the same one."""

from hashlib import sha256

import torch

from actlab.activations.definition import Activation
from actlab.kernels.expr import Untraceable, describe, trace


def fingerprint(activation: Activation) -> str:
    """From the formula's operations, helpers and constants included, and not from its text or its name."""
    try:
        body = describe(trace(activation.formula, list(activation.learn)))
    except Untraceable:
        body = _behaviour(activation)
    traits = (activation.expansion, list(activation.learn.values()), activation.per_channel)
    return sha256(f"{traits}\n{body}".encode()).hexdigest()[:16]


def _behaviour(activation: Activation) -> str:
    """Values and gradients from 1e-6 to 1e6, rounded far above the last bits in which machines differ."""
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        sizes = [step / 32 for step in range(256)] + [10 ** (step / 8) for step in range(-48, 48)]
        points = [[sign * size for size in sizes] for sign in (1, -1)]
        try:
            results = _evaluate(activation, points, torch.float64)
        except RuntimeError:  # The formula holds fp32 tensors of its own.
            results = _evaluate(activation, points, torch.float32)
    return str([(result.double().asinh() * 1e6).round().add(0.0).tolist() for result in results])


def _evaluate(activation: Activation, points: list[list[float]], dtype: torch.dtype) -> list[torch.Tensor]:
    x = torch.tensor(points, dtype=dtype, device="cpu").reshape(-1, 8).requires_grad_()
    y = activation.plain(x.clone(), -1, *(x.new_full((1,), start) for start in activation.learn.values()))
    slopes = torch.autograd.grad(y.sum(), x, materialize_grads=True) if y.requires_grad else ()
    return [y.detach(), *slopes]
