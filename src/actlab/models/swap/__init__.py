"""Replacing the hidden activations of any model."""

from actlab.models.swap.replace import swap
from actlab.models.swap.result import SwapResult, SwapWarning

__all__ = ["SwapResult", "SwapWarning", "swap"]
