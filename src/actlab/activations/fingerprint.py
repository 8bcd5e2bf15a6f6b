"""A short name for what an activation computes, so that stored runs are reused only for the same one."""

from contextlib import suppress
from dataclasses import replace
from hashlib import sha256

import torch

from actlab.activations.code_hash import code_hash
from actlab.activations.definition import Definition
from actlab.activations.instances import instantiate
from actlab.activations.probe import WIDTHS, seeded_on_cpu
from actlab.kernels.expr import Untraceable, describe, trace

LENGTH = 16


def fingerprint(definition: Definition) -> str:
    """A hash of the formula's operations, helpers and constants included, and not of its text or its name.

    A formula that cannot be traced gets a hash of its values on a fixed input, and then one of its code: no
    input shows every constant, such as the k of a top-k. A module gets one of its code and starting state.
    """
    if definition.make_module:
        with seeded_on_cpu():
            return code_hash((instantiate(definition, WIDTHS[0]), sorted(definition.overrides.items())))[
                :LENGTH
            ]
    try:
        body, code = describe(trace(definition.formula, list(definition.learn))), ""
    except Untraceable:
        body = _behaviour(replace(definition, layout=None))
        code = code_hash(definition.formula)[:LENGTH]
    traits = (definition.expansion, list(definition.learn.values()), definition.per_channel)
    gating = f" gated {definition.activates_up}" if definition.gated else ""
    return sha256(f"{traits}{gating}\n{body}".encode()).hexdigest()[:LENGTH] + code


def _behaviour(definition: Definition) -> str:
    """Values and gradients from 1e-6 to 1e6, rounded far above the last bits in which machines differ."""
    sizes = [step / 32 for step in range(256)] + [10 ** (step / 8) for step in range(-48, 48)]
    points = [[sign * size for size in sizes] for sign in (1, -1)]
    with seeded_on_cpu():
        for dtype in (torch.float64, torch.float32):  # The formula may hold fp32 tensors of its own.
            with suppress(Exception):
                results = _evaluate(definition, points, dtype)
                return str([(each.double().asinh() * 1e6).round().add(0.0).tolist() for each in results])
    return "needs an input of another shape"


def _evaluate(definition: Definition, points: list[list[float]], dtype: torch.dtype) -> list[torch.Tensor]:
    x = torch.tensor(points, dtype=dtype, device="cpu").reshape(-1, 8).requires_grad_()
    y = definition.plain(x.clone(), -1, *(x.new_full((1,), start) for start in definition.learn.values()))
    slopes = torch.autograd.grad(y.sum(), x, materialize_grads=True) if y.requires_grad else ()
    return [y.detach(), *slopes]
