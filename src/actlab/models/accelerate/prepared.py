"""What a layer needs in order to skip units, and how it learns that its weight has changed."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from actlab.activations.eligible import has_kernels
from actlab.common.wording import first_line
from actlab.kernels.program import DTYPES
from actlab.models.accelerate import cpu, gpu
from actlab.models.accelerate.weights import UnitWeights, unit_weights

Products = cpu.Products | gpu.Products

_latest_stamps = WeakIdKeyDictionary()


class Stamp:
    """Tells whether a tensor is as it was.

    A version counter misses writes through `.data`, as in merging a LoRA adapter, and inference tensors have
    none. So the storage is marked copy-on-write, and PyTorch takes that mark off before any write. Nothing
    else shares the storage, so nothing is copied.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._view, self._current = tensor.detach(), [True]
        storage = tensor.untyped_storage()
        _latest_stamps.get(storage, []).clear()  # A new mark would hide a write from an earlier stamp.
        _latest_stamps[storage] = self._current
        self._view._lazy_clone()

    def matches(self, tensor: Tensor) -> bool:
        view = self._view
        return (
            bool(self._current)
            and torch._C._is_cow_tensor(view)
            and tensor.device == view.device
            and view.is_set_to(tensor)
        )


def can_stamp(tensor: Tensor) -> bool:
    """Not if NumPy, another process or other tensors may share its memory."""
    storage = tensor.untyped_storage()
    is_shared = not storage.resizable() or (tensor.is_cpu and storage.is_shared())
    return not is_shared and storage.nbytes() == tensor.nbytes


@dataclass(frozen=True)
class Prepared:
    weights: UnitWeights
    products: Products


class Unsuited(Exception):
    """The layer takes the dense path. The message says why."""


def backend(tensor: Tensor) -> type[Products]:
    return cpu.Products if tensor.is_cpu else gpu.Products


@cache
def _products(kind: type[Products], dtype: torch.dtype) -> Products | str:
    try:
        return kind(dtype)
    except Exception as error:
        return first_line(error)


def products_for(weight: Tensor) -> Products:
    if weight.dtype not in DTYPES:
        raise Unsuited(f"there is no kernel for {weight.dtype}")
    products = _products(backend(weight), weight.dtype)  # type: ignore[arg-type]
    if isinstance(products, str):
        raise Unsuited(products)
    return products


def is_worth_skipping(hidden: Tensor) -> bool:
    """For a contiguous tensor on a CPU. Without kernels it is True, so that preparing gives the reason."""
    products = hidden.dtype in DTYPES and has_kernels(hidden) and _products(cpu.Products, hidden.dtype)
    return not isinstance(products, cpu.Products) or products.is_worth_skipping(hidden)


def prepare(rows: Tensor, bias: Tensor | None, role: str, screened: bool) -> Prepared:
    """For a contiguous weight shaped (units, width). The kernel is checked against the dense product."""
    products = products_for(rows)
    # Asking for a tensor's address counts as a write. Kernels ask this twin, which has a storage of its own.
    weights = unit_weights(torch.from_dlpack(rows), screened)
    if weights is None:
        raise Unsuited("a weight is NaN or inf")
    try:
        _check(products, weights, bias, role)
    except Exception as error:
        raise Unsuited(f"its kernel failed ({first_line(error)})") from None
    return Prepared(weights, products)


def _check(products: Products, weights: UnitWeights, bias: Tensor | None, role: str) -> None:
    """Run a kernel as it will be run, and compare a sample of its outputs with sums in fp32."""
    rows, generator = weights.rows, torch.Generator().manual_seed(0)
    x, hidden = (torch.randn(size, generator=generator, device="cpu").to(rows) for size in rows.shape[::-1])
    hidden = (hidden - 1).clamp_min(0)
    y: Any
    if role == "down":
        y, matrix, x = products.combine(hidden, weights, bias), rows.T, hidden
    elif role == "value" or weights.codes is not None:
        y, matrix = products.project(x, weights, bias, hidden if role == "value" else None), rows
    else:
        return
    sample = slice(None, None, len(matrix) // 128 | 1)
    terms = matrix[sample].float() * x.float()
    offset = terms.new_zeros(()) if bias is None else bias[sample].float()
    expected, y = terms.sum(1) + offset, y[sample].float()
    slack = 1e-5 * terms.abs().sum(1) + 2 * torch.finfo(rows.dtype).eps * (expected.abs() + offset.abs())
    may_skip = hidden[sample] == 0 if role == "value" else (expected <= slack) & (role == "up")
    agrees = ((y - expected).abs() <= slack + torch.finfo(rows.dtype).tiny) | (may_skip & (y == 0))
    if not (agrees | ~expected.to(rows.dtype).isfinite()).all():
        raise ArithmeticError("it disagrees with the dense product")
