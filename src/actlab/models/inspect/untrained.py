"""Knowing that a trained model has been swapped, and not trained since."""

import numpy as np
from torch import nn

_MARK = "_weights_at_swap"


def mark_untrained(model: nn.Module) -> None:
    vars(model)[_MARK] = _sample(model)


def clear_untrained(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)


def is_untrained(model: nn.Module) -> bool:
    """Whether a marked part still has the weights that it had then, to within the rounding of a cast."""
    pairs = ((vars(each)[_MARK], _sample(each)) for each in model.modules() if _MARK in vars(each))
    return any(len(then) == len(now) and np.allclose(then, now, 2**-8, 1e-7) for then, now in pairs)


def _sample(model: nn.Module) -> tuple[float, ...]:
    plain = (p for p in model.parameters() if type(p) is nn.Parameter and not p.is_meta)
    return tuple(value for p in plain for value in p.detach().flatten()[:4].tolist())
