"""The speedrun network in plain PyTorch. This is the definition that every fast path is tested against."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.activations import Activation, reset_activations, resolve
from actlab.tasks.seeds import stream
from actlab.tasks.vision.recipe import Recipe

Convolve = Callable[[Tensor, Tensor, bool], Tensor]


def convolve(x: Tensor, weight: Tensor, pool: bool) -> Tensor:
    """A convolution that keeps the map's size, then a 2x2 max-pool if asked.

    A 2x2 kernel comes only before a pool. It is padded below and to the right, where the pool reads that far.
    """
    if weight.shape[-1] == 3:
        x = F.conv2d(x, weight, padding=1)
    else:
        x = F.conv2d(x if x.shape[-1] % 2 else F.pad(x, (0, 1, 0, 1)), weight)
    return F.max_pool2d(x, 2) if pool else x


def _default_init(weight: Tensor, generator: torch.Generator, fan_in: int | None = None) -> None:
    """PyTorch's default for convolutions and linear layers, leaving the global random state alone.

    Rows are drawn in blocks, so that a layer that is halved for a concat activation gets the first of them.
    """
    bound = (fan_in or weight[0].numel()) ** -0.5
    for rows in weight.split(64):
        rows.copy_(
            weight.new_empty(64, *rows.shape[1:]).uniform_(-bound, bound, generator=generator)[: len(rows)]
        )


class Conv(nn.Module):
    """Without bias. Weights stay in fp32 and are cast to the input's type."""

    def __init__(self, inputs: int, outputs: int, size: int, pool: bool, convolve: Convolve) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs, size, size))
        self.pool, self.convolve = pool, convolve

    def reset(self, generator: torch.Generator) -> None:
        _default_init(self.weight, generator)
        identity = self.weight[: self.weight.shape[1]].zero_()
        centre = (self.weight.shape[-1] - 1) // 2
        identity[:, :, centre, centre].diagonal().fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.weight.to(x.dtype), self.pool)


class Shortcut(nn.Module):
    """A max-pool and a 1x1 convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs, 1, 1))

    def reset(self, generator: torch.Generator) -> None:
        _default_init(self.weight, generator)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(F.max_pool2d(x, 2), self.weight.to(x.dtype))


class Norm(nn.BatchNorm2d):
    """Batch norm with a learned bias and no learned scale."""

    momentum: float
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, recipe: Recipe, start: float = 0.0) -> None:
        self.start = start
        super().__init__(channels, eps=recipe.norm_eps, momentum=recipe.norm_momentum)
        self.weight.requires_grad_(False)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.constant_(self.bias, self.start)

    def forget_start(self, steps: int) -> None:
        """Takes the starting 0 and 1 out of the running statistics, where a short run leaves much of them."""
        left = (1 - self.momentum) ** steps
        self.running_mean.div_(1 - left)
        self.running_var.sub_(left).div_(1 - left).clamp_(min=0)


class Whitening(nn.Module):
    """A frozen 2x2 convolution that decorrelates patches, with a bias that trains."""

    weight: Tensor

    def __init__(self, negated_copies: bool, start: float) -> None:
        super().__init__()
        self.start = start
        channels = 24 if negated_copies else 12
        self.register_buffer("weight", torch.zeros(channels, 3, 2, 2))
        self.bias = nn.Parameter(torch.zeros(channels))

    def reset(self, generator: torch.Generator) -> None:
        _default_init(self.bias, generator, fan_in=12)
        self.bias.add_(self.start)

    def fit(self, images: Tensor) -> None:
        moments = torch.zeros(12, 12, device=images.device)
        for part in images.split(1000):
            patches = part.unfold(2, 2, 1).unfold(3, 2, 1).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
            moments += (patches.mT @ patches).sum(0) / (len(images) * patches.shape[1])
        values, vectors = torch.linalg.eigh(moments.cpu().double())  # 12 x 12; Apple GPUs have no eigh
        filters = (vectors / (values + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
        # Grey images vary in only four of the twelve directions. The other channels would be constant, and
        # each norm in turn would magnify their rounding errors, so they repeat the live ones instead.
        live = filters[values > 1e-6]
        if len(live):
            filters = live[torch.arange(12) % len(live)]
        self.weight.copy_(torch.cat([filters, -filters])[: len(self.weight)])

    def forward(self, x: Tensor) -> Tensor:
        y, bias = F.conv2d(x, self.weight.to(x.dtype)), self.bias.to(x.dtype)
        if not y.is_cpu:
            return y + bias[:, None, None]
        # A row of pixels at a time, since 24 channels do not fill a processor's vector.
        rows = y.permute(0, 2, 3, 1).flatten(2) + bias.repeat(y.shape[3])
        return rows.unflatten(2, (-1, len(bias))).permute(0, 3, 1, 2)


class Head(nn.Module):
    """The greatest value of each channel, then a linear layer, divided by the width."""

    def __init__(self, width: int, classes: int, scale: float) -> None:
        super().__init__()
        self.divisor = width / scale
        self.weight = nn.Parameter(torch.zeros(classes, width))

    def reset(self, generator: torch.Generator) -> None:
        _default_init(self.weight, generator)
        self.weight.div_(self.weight.std())

    def forward(self, x: Tensor) -> Tensor:
        features = x.flatten(2).max(dim=2).values  # `amax` is reported to give NaN under torch.compile
        return self.classify(features)

    def classify(self, features: Tensor) -> Tensor:
        """In the weight's type: in fp16 the product can overflow although the logits are small."""
        return F.linear(features.to(self.weight.dtype), self.weight) / self.divisor


class SiteSpec(NamedTuple):
    """An activation, and where the bias before it starts."""

    activation: Activation
    start: float


class Group(nn.Module):
    """Two convolutions that halve the map, a ResNet basic block with `skip`; given a third site, one more."""

    def __init__(
        self,
        inputs: int,
        width: int,
        size: int,
        sites: Sequence[SiteSpec],
        recipe: Recipe,
        convolve: Convolve,
    ) -> None:
        super().__init__()
        first, second, *third = sites
        inner, outer = width // first.activation.expansion, width // second.activation.expansion
        self.conv1 = Conv(inputs, inner, size, True, convolve)
        self.norm1 = Norm(inner, recipe, first.start)
        self.act1 = first.activation(dim=1, channels=width)
        self.conv2 = Conv(width, outer, 3, False, convolve)
        self.norm2 = Norm(outer, recipe, second.start)
        self.shortcut = nn.Sequential(Shortcut(inputs, outer), Norm(outer, recipe)) if recipe.skip else None
        self.act2 = second.activation(dim=1, channels=width)
        self.deep = bool(third)
        for activation, start in third:
            self.conv3 = Conv(width, width // activation.expansion, 3, False, convolve)
            self.norm3 = Norm(width // activation.expansion, recipe, start)
            self.act3 = activation(dim=1, channels=width)

    def forward(self, x: Tensor) -> Tensor:
        out = self.norm2(self.conv2(self.act1(self.norm1(self.conv1(x)))))
        out = self.act2(out if self.shortcut is None else out + self.shortcut(x))
        return self.act3(self.norm3(self.conv3(out))) if self.deep else out


class Network(nn.Module):
    """Takes images from `normalise` and gives logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, activation: Activation, recipe: Recipe, classes: int, convolve: Convolve = convolve
    ) -> None:
        super().__init__()
        stem, *sites = (
            SiteSpec(activation, recipe.bias_start)
            if recipe.has_site(number)
            else SiteSpec(resolve("gelu"), 0.0)
            for number in range(1, 8 + recipe.deep)
        )
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("std", torch.ones(3))
        self.whiten = Whitening(stem.activation.expansion == 1, stem.start)
        self.act = stem.activation(dim=1, channels=24)
        self.group1 = Group(24, recipe.width1, recipe.kernel1, sites[:2], recipe, convolve)
        self.group2 = Group(recipe.width1, recipe.width2, recipe.kernel2, sites[2:4], recipe, convolve)
        self.group3 = Group(recipe.width2, recipe.width3, recipe.kernel3, sites[4:], recipe, convolve)
        self.head = Head(recipe.width3, classes, recipe.head_scale)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def reset(self, seed: int, sample: Tensor, mean: Tensor, std: Tensor) -> None:
        """Starts afresh, in place, with the whitening layer fitted to the pixels in `sample`."""
        for name, module in self.named_modules():
            if isinstance(module, Conv | Shortcut | Whitening | Head):
                module.reset(stream(seed, name, self.mean.device))
            elif callable(reset := getattr(module, "reset_parameters", None)):
                reset()
        reset_activations(self, seed)
        self.mean.copy_(mean)
        self.std.copy_(std)
        self.whiten.fit(self.normalise(sample))

    @property
    def parts(self) -> list[list[nn.Module]]:
        """The modules that stop training together when one, two or none of the groups are frozen."""
        return [[self.whiten, self.act, self.group1], [self.group2], [self.group3, self.head]]

    def normalise(self, pixels: Tensor) -> Tensor:
        """Bytes shaped (count, height, width, 3), as channels-last fp32 images."""
        return ((pixels / 255 - self.mean) / self.std).permute(0, 3, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.group3(self.group2(self.group1(self.act(self.whiten(x))))))
