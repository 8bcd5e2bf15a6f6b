"""Flips, shifts, changes of light and smaller images.

A move is (down, right, mirrored); training draws them and testing has six fixed ones.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from actlab.data.images.limits import SIZES
from actlab.tasks.vision.recipe import Recipe


def move(pixels: Tensor, moves: Tensor) -> Tensor:
    """Each of the images (count, side, side, 3) after its row of `moves`, with the edges reflected."""
    images, side = pixels.shape[:2]
    place = torch.arange(side, device=pixels.device)
    rows = place + moves[:, 0, None]
    columns = torch.where(moves[:, 2, None] == 1, side - 1 - place, place) + moves[:, 1, None]
    rows, columns = (side - 1 - (side - 1 - line.abs()).abs() for line in (rows, columns))
    first_rows = torch.arange(images, device=pixels.device)[:, None] * side
    source = ((first_rows + rows) * side)[:, :, None] + columns[:, None, :]
    return pixels.reshape(-1, 3).index_select(0, source.flatten()).view(pixels.shape)


def sides(whole: int, recipe: Recipe) -> tuple[int, int, int]:
    """The images' side in each stage of training: shrunk, half as much, and whole."""
    small, middle = (max(SIZES[0], round(whole * (1 - part * recipe.shrink))) for part in (1, 0.5))
    return small, middle, whole


def resize(pixels: Tensor, side: int) -> Tensor:
    if side == pixels.shape[1]:
        return pixels
    images = F.interpolate(pixels.permute(0, 3, 1, 2).float(), side, mode="bilinear")
    return images.round_().byte().permute(0, 2, 3, 1).contiguous()


def jitter(pixels: Tensor, changes: Tensor) -> Tensor:
    """`changes` (2, count) has each image's change of contrast, and of brightness in 64 grey levels."""
    contrast, brightness = changes[..., None, None, None]
    return (
        torch.addcmul(64 * brightness - 128 * contrast, pixels, 1 + contrast).round_().clamp_(0, 255).byte()
    )


def views(recipe: Recipe) -> list[tuple[tuple[int, int, int], float]]:
    """The moves to test with and their weights: the image counts as much as its two shifts together."""
    shifts = {0: 0.5, -1: 0.25, 1: 0.25} if recipe.views in (3, 6) else {0: 1.0}
    mirrors = (0, 1) if recipe.flip and recipe.views in (2, 6) else (0,)
    return [((by, by, mirror), weight / len(mirrors)) for by, weight in shifts.items() for mirror in mirrors]
