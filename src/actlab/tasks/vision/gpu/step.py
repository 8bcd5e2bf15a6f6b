"""The network's forward and backward passes, put together from the kernels.

Each layer gives its output and a function for its backward pass. The input gradients form one chain. Weight
gradients and updates branch off it onto other streams, where they overlap the chain's memory-bound passes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.activations import ActivationModule
from actlab.activations.fused import graph_of
from actlab.kernels.expr import symbol
from actlab.kernels.gpu import device_function
from actlab.tasks.engine import Engine, FastPath
from actlab.tasks.vision.gpu import convolution, images, muon, norm
from actlab.tasks.vision.gpu.launch import compile_ahead
from actlab.tasks.vision.network import Conv, Group, Network, Shortcut, Whitening
from actlab.tasks.vision.optimiser import MuonAndSGD

Backward = Callable[[Tensor], Any]
"""From the gradient of a layer's output, that of its input; None where nothing before it trains."""


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device, priority=-1) for _ in range(6)]


def fast_path(
    engine: Engine, network: Network, optimiser: MuonAndSGD, side: Callable[[Tensor], int]
) -> FastPath:
    """`side` gives the side that a batch of pixels is to be resized to."""

    def step(pixels: Tensor, moves: Tensor, *rest: Tensor) -> Tensor:
        *light, labels, rates = rest
        run = Pass(network, optimiser, engine.dtype, rates)
        return run.train(pixels, moves, light[0] if light else None, side(pixels), labels, engine)

    def predict(pixels: Tensor, moves: Tensor) -> Tensor:
        return Pass(network, optimiser, engine.dtype, None).predict(pixels, moves)

    return FastPath("Triton, CUDA graph", torch.no_grad()(step), torch.no_grad()(predict), compile_ahead)


class Pass:
    """One training step with those rates, or one test batch without."""

    def __init__(self, network: Network, optimiser: MuonAndSGD, dtype: torch.dtype, rates: Any) -> None:
        self.network, self.optimiser, self.dtype, self.rates = network, optimiser, dtype, rates
        self.device = network.mean.device
        self.streams = cycle(_streams(self.device) if self.device.type == "cuda" else [])
        self.forked: set[torch.cuda.Stream] = set()
        self.weights: dict[nn.Module, Tensor] = {}
        self.sums: dict[nn.Module, Tensor] = {}
        self.held: list[Any] = []
        """Tensors that another stream reads. They may not be freed, and so reused, before it is joined."""

    @contextmanager
    def branch(self, *held: Any) -> Iterator[None]:
        """Runs its body on another stream, after all that the current one has been given."""
        self.held += held
        if stream := next(self.streams, None):
            stream.wait_stream(torch.cuda.current_stream())
            self.forked.add(stream)
        with torch.cuda.stream(stream):
            yield

    def join(self) -> None:
        while self.forked:
            torch.cuda.current_stream().wait_stream(self.forked.pop())
        self.held.clear()

    def predict(self, pixels: Tensor, moves: Tensor) -> Tensor:
        x, _ = self.forward(pixels, moves, None, pixels.shape[1])
        return self.network.head.classify(x.flatten(0, 1).max(0).values)

    def train(
        self, pixels: Tensor, moves: Tensor, light: Tensor | None, side: int, labels: Tensor, engine: Engine
    ) -> Tensor:
        head = self.network.head
        with self.branch():
            targets = head.weight.new_full(
                (len(labels), len(head.weight)), engine.smoothing / len(head.weight)
            )
            targets.scatter_(1, labels[:, None], 1 - engine.smoothing + engine.smoothing / len(head.weight))
            scaled = head.weight / head.divisor
        x, backwards = self.forward(pixels, moves, light, side)
        features, winners = x.flatten(0, 1).max(0, keepdim=True)
        features = features[0].float()
        logits = features @ scaled.T
        with self.branch(logits):
            _, metrics = engine.loss(logits, labels)
        errors = logits.softmax(1).sub_(targets)
        g = torch.zeros_like(x)
        g.flatten(0, 1).scatter_(0, winners, (errors @ scaled).to(x.dtype)[None])
        with self.branch(errors, features):
            self.update({head.weight: errors.T @ features / head.divisor})
        for backward in reversed(backwards):
            if g is not None:
                g = backward(g)
        self.join()
        return metrics

    def update(self, grads: dict[Tensor, Tensor]) -> None:
        self.optimiser.update([grads.get(each) for each in self.optimiser.parameters], self.rates)

    def forward(
        self, pixels: Tensor, moves: Tensor, light: Tensor | None, side: int
    ) -> tuple[Tensor, list[Backward]]:
        network = self.network
        filters = [module for module in network.modules() if isinstance(module, Whitening | Conv | Shortcut)]
        for module in filters:
            with self.branch():
                weight = module.weight.permute(0, 2, 3, 1).to(self.dtype)
                if module is network.whiten:
                    weight = F.pad(weight, (0, images.CHANNELS - 3))
                self.weights[module] = weight.contiguous()
        with self.branch():
            # Each layer's per-channel sums, then Muon's two.
            sizes = [norm.SUMS * len(module.weight) + 2 for module in filters]
            zeros = torch.zeros(sum(sizes), dtype=torch.float64, device=self.device)
            self.sums = dict(zip(filters, zeros.split(sizes), strict=True))
        with self.branch():
            unit = torch.zeros_like(network.whiten.bias), torch.ones_like(network.whiten.bias)
        x = images.prepare(pixels, moves, light, side, network.mean, network.std, self.dtype)
        self.join()
        self.held += unit
        x, backward = self.whitening(x, *unit)
        backwards = [backward]
        for group in (network.group1, network.group2, network.group3):
            x, backward = self.group(x, group, wanted=backwards[-1] is not None)
            backwards.append(backward)
        return x, backwards

    def trains(self, *modules: nn.Module) -> bool:
        return self.rates is not None and any(p.requires_grad for m in modules for p in m.parameters())

    def whitening(self, x: Tensor, zeros: Tensor, ones: Tensor) -> tuple[Tensor, Any]:
        """It has no norm, so it takes a mean of `zeros` and a variance of `ones`."""
        whiten, act = self.network.whiten, self.network.act
        weight = self.weights[whiten]
        after, fused = _after(zeros, ones, whiten.bias, 0.0, 0.0, act)
        if not self.trains(whiten, act):
            out = convolution.convolve_and_activate(x, weight, len(x) - 1, False, after)
            return self.unfused(out, act, fused)[0], None
        y, _ = convolution.convolve(x, weight, len(x) - 1, False, None)
        out, before = self.unfused(norm.forward(y, after, None, None), act, fused)
        saved = norm.Saved(y, after, self.sums[whiten][:-2].view(norm.SUMS, -1), False, len(fused or ()))

        def backward(g: Tensor) -> None:
            norm.sum_gradients(saved, before(g))
            grads = {whiten.bias: saved.sums[2].float()} if whiten.bias.requires_grad else {}
            self.update(grads | _activation_gradients(saved, fused))

        return out, backward

    def group(self, x: Tensor, group: Group, wanted: bool) -> tuple[Tensor, Any]:
        """`wanted` says whether anything before the group trains."""
        h, first = self.layer(x, group.conv1, group.norm1, group.act1, wanted)
        residual = None
        if group.shortcut is not None:
            pooled, unpool = self.taped(_max_pool, x, [], wanted)
            conv, shortcut_norm = group.shortcut
            residual, shortcut = self.layer(pooled, conv, shortcut_norm, None, wanted)
        out, second = self.layer(h, group.conv2, group.norm2, group.act2, True, residual)
        if group.deep:
            out, third = self.layer(out, group.conv3, group.norm3, group.act3, True)

        def backward(g: Tensor) -> Tensor | None:
            g, d_residual = second(third(g)[0] if group.deep else g)
            dx = first(g)[0]
            if d_residual is not None and (d_pooled := shortcut(d_residual)[0]) is not None:
                dx += unpool(d_pooled)
            return dx

        return out, backward if self.trains(group) else None

    def layer(
        self, x: Tensor, conv: Any, batch_norm: Any, act: nn.Module | None, wanted: bool,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Any]:  # fmt: skip
        """Convolution, pool, norm and activation. Backward also gives the residual's gradient."""
        weight, pool = self.weights[conv], isinstance(conv, Conv) and conv.pool
        side = len(x) // 2 if pool else len(x)
        statistics = batch_norm.running_mean, batch_norm.running_var
        after, fused = _after(*statistics, batch_norm.bias, batch_norm.eps, batch_norm.momentum, act)
        if not self.trains(conv):
            if residual is None:
                out = convolution.convolve_and_activate(x, weight, side, pool, after)
            else:
                out = norm.forward(
                    convolution.convolve(x, weight, side, pool, None)[0], after, None, residual
                )
            return self.unfused(out, act, fused)[0], None
        sums, squares = self.sums[conv][:-2].view(norm.SUMS, -1), self.sums[conv][-2:]
        y, winners = convolution.convolve(x, weight, side, pool, sums)
        out, before = self.unfused(norm.forward(y, after, sums, residual), act, fused)
        saved = norm.Saved(y, after, sums, True, len(fused or ()), residual, winners)

        def backward(g: Tensor) -> tuple[Tensor | None, Tensor | None]:
            dy, d_residual, bias_grad = norm.backward(saved, before(g))
            with self.branch(bias_grad):
                self.update({batch_norm.bias: bias_grad} | _activation_gradients(saved, fused))
            dx = convolution.input_gradient(x, weight, dy) if wanted else None
            with self.branch(x, dy):
                optimiser, terms = self.optimiser, convolution.weight_gradient(x, weight, dy)
                index = [each is conv.weight for each in optimiser.parameters].index(True)
                velocity, rate = optimiser.velocities[index], self.rates[optimiser.groups[index]]
                muon.update(conv.weight, velocity, terms, rate, optimiser.momentum, squares, optimiser.dtype)
            return dx, d_residual

        return out, backward

    def unfused(
        self, z: Tensor, act: nn.Module | None, fused: list[Tensor] | None
    ) -> tuple[Tensor, Backward]:
        """Applies an activation that is not fused, to (images, channels, height, width)."""
        if act is None or fused is not None:
            return z, lambda g: g
        trained = [parameter for parameter in act.parameters() if parameter.requires_grad]
        return self.taped(
            lambda z: act(z.permute(2, 3, 0, 1)).permute(2, 3, 0, 1), z, trained, self.rates is not None
        )

    def taped(
        self, function: Callable[[Tensor], Tensor], x: Tensor, parameters: Sequence[Tensor], wanted: bool
    ) -> tuple[Tensor, Backward]:
        """Plain PyTorch operations, with autograd for their backward pass."""
        with torch.set_grad_enabled(wanted):
            x = x.detach().requires_grad_(wanted)
            y = function(x).to(x.dtype)

        def backward(g: Tensor) -> Tensor:
            dx, *grads = torch.autograd.grad(y, [x, *parameters], g, materialize_grads=True)
            if parameters:
                self.update(dict(zip(parameters, grads, strict=True)))
            return dx.contiguous()

        return y.detach().contiguous(), backward


def _max_pool(x: Tensor) -> Tensor:
    return F.max_pool3d(x.flatten(2)[None, None], (2, 2, 1))[0, 0].unflatten(2, x.shape[2:])


def _after(
    mean: Tensor, variance: Tensor, bias: Tensor, eps: float, momentum: float, act: nn.Module | None
) -> tuple[norm.NormAndActivation, list[Tensor] | None]:
    """Also the activation's parameters; None if it is not an elementwise formula that can be fused."""
    graph, halves, values = symbol("x"), 1, None
    if isinstance(act, ActivationModule) and (traced := graph_of(act.activation)) is not None:
        learned = [getattr(act, name) for name in act.activation.learn]
        if len(learned) <= 2 and all(value.numel() in (1, len(bias)) for value in learned):
            graph, halves, values = traced, act.activation.expansion, learned
    p0, p1 = (values[0], values[-1]) if values else (bias, bias)
    functions = device_function(graph, False), device_function(graph, True)
    return norm.NormAndActivation(mean, variance, bias, p0, p1, eps, momentum, *functions, halves), values


def _activation_gradients(saved: norm.Saved, parameters: list[Tensor] | None) -> dict[Tensor, Tensor]:
    return {
        value: total.sum_to_size(value.shape).float()
        for value, total in zip(parameters or (), saved.sums[4:], strict=False)
    }
