"""A layer's output that is computed only once its use is known.

A layer cannot see what is done with its output, and hooks, adapters or a later swap can change that. So it
returns a tensor whose values follow at the first operation on it: with units skipped if that is a ReLU or a
product with zeros, and in full if it is anything else.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from actlab.activations.eligible import uncompiled
from actlab.models.inspect.state import dry_run

_RELUS = {F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_IN_PLACE = {torch.relu_, Tensor.relu_}
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_METADATA: set[Any] = {Tensor.size, Tensor.dim, Tensor.numel}
_METADATA |= {getattr(Tensor, name).__get__ for name in ("dtype", "shape", "device", "ndim")}


class Projection(Protocol):
    def before_relu(self) -> Tensor:
        """The output, except that a negative value may be 0."""

    def before_product(self, factor: Tensor) -> Tensor:
        """The output, except that it may be 0 where `factor` is."""

    def in_full(self) -> Tensor: ...


class Deferred(Tensor):
    """It turns into a plain tensor when its values are filled in."""

    _projection: Projection

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run(func, args, kwargs or {})


@uncompiled
def _run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _METADATA:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if func in _RELUS and args and type(args[0]) is Deferred:
        result = args[0]._projection.before_relu().relu_()
        in_place = func in _IN_PLACE or kwargs.get("inplace")
        return _fill(args[0], result) if in_place else result
    if func in _PRODUCTS and len(args) == 2 and not kwargs:
        deferred, factor = args if type(args[0]) is Deferred else args[::-1]
        if type(deferred) is Deferred and type(factor) is Tensor and not factor.requires_grad:
            return deferred._projection.before_product(factor) * factor
    for each in tree_leaves((args, kwargs)):
        if type(each) is Deferred:
            _fill(each, each._projection.in_full())
    return func(*args, **kwargs)


def defer(like: Tensor, units: int, projection: Projection) -> Tensor:
    """The output of a layer whose input is `like`, shaped (..., units)."""
    deferred: Any = like.new_full((*like.shape[:-1], units), torch.nan)
    deferred.__class__, deferred._projection = Deferred, projection
    return deferred


def reaches_relu(activation: Callable[[Tensor], Tensor]) -> bool:
    """Whether an activation's one use of a deferred input is a ReLU. A compiled extension's is not."""
    x = torch.linspace(-2, 2, 16, device="cpu").view(1, -1)
    relu_only: Any = SimpleNamespace(before_relu=x.relu)
    try:
        with dry_run(activation if isinstance(activation, nn.Module) else nn.Module()):
            return torch.equal(activation(defer(x, 16, relu_only)), activation(x.clone()))
    except Exception:
        return False


def _fill(deferred: Any, values: Tensor) -> Tensor:
    del deferred._projection
    deferred.__class__ = Tensor
    with torch.inference_mode(deferred.is_inference()):
        return deferred.copy_(values)
