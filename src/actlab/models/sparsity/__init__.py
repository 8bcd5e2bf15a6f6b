"""How much of a model's hidden work is zero, or small enough to skip."""

from actlab.models.sparsity.measure import Sparsity, sparsity

__all__ = ["Sparsity", "sparsity"]
