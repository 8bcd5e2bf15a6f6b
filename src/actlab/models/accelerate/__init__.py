"""Inference that skips the zero units of ReLU and ReLU² feed-forward blocks."""

from actlab.models.accelerate.install import Acceleration, accelerate

__all__ = ["Acceleration", "accelerate"]
