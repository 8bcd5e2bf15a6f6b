"""Trying a user's activation on small tensors: does it work, and where does it expect its channels?"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from actlab.activations.definition import Definition, Formula, Layout
from actlab.activations.instances import instantiate
from actlab.errors import UsageError
from actlab.kernels.expr import Untraceable, trace

WIDTHS = (64, 4096)
"""Numbers of channels to try. The second is for code that needs many, such as a top-k."""

# In a matrix the channels are both dimension 1 and dimension -1, so that suits most code, and comes first.
ROWS = Layout(2, 1)
_LAYOUTS = (ROWS, Layout(3, 2), Layout(4, 1), Layout(3, 1))


@contextmanager
def seeded_on_cpu() -> Iterator[None]:
    """The same conditions whatever the caller's, whose random numbers stay as they were."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def find_layout(definition: Definition) -> Layout | None:
    """The first layout in which the activation keeps its input's shape; None if it needs no particular one.

    Raises a UsageError, caused by the activation's own error, if there is no such layout.
    """
    failures: list[Exception] = []
    with seeded_on_cpu():
        for width in _widths(definition):
            function = _as_callable(definition, width)
            for layout in _LAYOUTS:
                x = _sample(layout, width)
                try:
                    y = function(given := x.clone())
                    _require_shape(definition.name, y, x)
                except Exception as error:
                    failures.append(error)
                    continue
                if not torch.equal(given, x):
                    raise UsageError(
                        f"Activation {definition.name!r} overwrites its input. "
                        "Write it without in-place operations."
                    )
                anywhere = layout == ROWS and (definition.takes_dim or _is_elementwise(definition, function))
                return None if anywhere else layout
    first = failures[0]
    if isinstance(first, UsageError):
        raise first
    raise UsageError(
        f"Activation {definition.name!r} failed on a tensor: {type(first).__name__}: {first}. "
        "It must take a tensor and return one of the same shape."
    ) from first


def is_superlinear(definition: Definition) -> bool:
    """Whether doubling a large input more than triples the output, as with a square."""
    with seeded_on_cpu():
        for width in _widths(definition):
            function, x = _as_callable(definition, width), _sample(definition.layout or ROWS, width).abs()
            with suppress(Exception):  # It needs another number of channels.
                return bool(function(200 * x).abs().max() > 3 * function(100 * x).abs().max())
    return False


def _widths(definition: Definition) -> list[int]:
    """A module that is not told its number of channels may have a fixed one, which its tensors show."""
    if not definition.make_module or definition.per_channel:
        return list(WIDTHS)
    tensors = _instance(definition, None).state_dict().values()
    sizes = [size for each in tensors for size in getattr(each, "shape", ()) if size > 1]
    return list(dict.fromkeys([WIDTHS[0], *sizes, *WIDTHS]))


def _instance(definition: Definition, channels: int | None) -> nn.Module:
    try:
        module = instantiate(definition, channels)
    except Exception as error:
        raise UsageError(
            f"Cannot make a {definition.name}: {type(error).__name__}: {error}. Set an argument as in "
            f"{definition.name}:slope=0.1. One named channels gets the number of channels."
        ) from error
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UsageError(f"{definition.name} is a lazy module. Give its class an argument named channels.")
    return module


def _as_callable(definition: Definition, width: int) -> Formula:
    """The activation on one tensor. Parameters are moved, since a starting value of 0 would hide a term."""
    if definition.make_module:
        module = _instance(definition, width).float()
        for parameter in module.parameters():
            parameter.data += 0.125 if parameter.is_floating_point() else 0
        return module
    values = {name: torch.full((1,), start + 0.125) for name, start in definition.learn.items()}
    return partial(definition.formula, **values, **({"dim": -1} if definition.takes_dim else {}))


def _sample(layout: Layout, width: int) -> Tensor:
    shape = [width if axis == layout.channel_dim else 3 + axis for axis in range(layout.rank)]
    return torch.randn(shape).sort(0).values  # Sorted, so that each row has statistics of its own.


def _require_shape(name: str, y: object, x: Tensor) -> None:
    if not isinstance(y, Tensor) or y.shape != x.shape:
        got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
        raise UsageError(
            f"Activation {name!r} must return a tensor of its input's shape, but gave {got} for "
            f"{tuple(x.shape)}. For one that doubles the width, use @actlab.activation(concat=True)."
        )


def _is_elementwise(definition: Definition, function: Formula) -> bool:
    """Whether each value's result stays the same when the values are rearranged. In doubt, False."""
    if definition.per_channel:
        return False
    try:
        trace(definition.formula, list(definition.learn))
    except Untraceable:
        x = _sample(ROWS, WIDTHS[-1])
        try:
            moved, y = function(x.T.reshape(2, 3, 4, -1)), function(x)
            return torch.allclose(moved, y.T.reshape(2, 3, 4, -1), rtol=1e-5, atol=1e-6, equal_nan=True)
        except Exception:
            return False
    return True
