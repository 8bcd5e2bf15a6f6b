"""Telling the kinds of layer apart, and reading their widths."""

from typing import cast

from torch import Tensor, nn

CONVOLUTIONS = nn.modules.conv._ConvNd
STOCK_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def is_dense(layer: nn.Module | None) -> bool:
    """`nn.Linear`, or the same with its weight transposed, as Hugging Face's `Conv1D` has it."""
    return isinstance(layer, nn.Linear) or (hasattr(layer, "nf") and hasattr(layer, "nx"))


def is_weighted(layer: nn.Module | None) -> bool:
    return is_dense(layer) or isinstance(layer, CONVOLUTIONS)


def is_norm(layer: nn.Module | None) -> bool:
    return isinstance(layer, STOCK_NORMS) or "Norm" in type(layer).__name__


def unit_dim(layer: nn.Module) -> int:
    """The axis of a layer's output that holds its units, from the end, since a batch axis is optional."""
    return -1 - len(layer.kernel_size) if isinstance(layer, CONVOLUTIONS) else -1


def weight_axis(layer: nn.Module) -> int:
    """The axis of a layer's weight that runs over its output units."""
    return int(layer.transposed if isinstance(layer, CONVOLUTIONS) else not isinstance(layer, nn.Linear))


def width_of(layer: nn.Module) -> int:
    """The number of output units. A quantised weight may be packed, so the declared width comes first."""
    declared = (getattr(layer, name, None) for name in ("out_features", "out_channels", "nf"))
    return next(filter(None, declared), 0) or cast(Tensor, layer.weight).shape[weight_axis(layer)]
