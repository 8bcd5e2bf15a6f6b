"""The activations: formulas, their registry and their modules."""

from actlab.activations.registry import Activation, get, names, resolve

__all__ = ["Activation", "get", "names", "resolve"]
