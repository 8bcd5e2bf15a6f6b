"""One training step and one test batch: the two things that a CUDA graph may replace."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from actlab.tasks.optimiser import Optimiser

Function = Callable[..., Tensor]


class Step(NamedTuple):
    """What one training step is given."""

    batch: tuple[Tensor, ...]
    """The network's inputs, then the labels."""
    rates: Tensor
    """This step's row of the learning-rate schedule."""
    stage: Hashable = None
    """All else that decides which operations run, such as the image size. Each stage gets its own graph."""


class FastPath(NamedTuple):
    """Stand-ins for the plain step and the plain test batch, ready to be captured as CUDA graphs."""

    name: str
    step: Function
    """Takes a step's batch and rates, after `Engine.enter`, and gives its metrics."""
    predict: Function
    compile: Callable[[Callable[[], object]], object] = lambda calls: None
    """Given a function that makes every call to come, compiles their kernels ahead of time."""


class Engine(ABC):
    """A network and its optimiser. Nothing in here waits for the device."""

    network: nn.Module
    optimiser: Optimiser
    capturable = True
    """Whether a step may be captured as a CUDA graph."""
    smoothing = 0.0
    example_losses = False
    """Whether a step's metrics end with each example's own loss, without label smoothing."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.execution_mode = "plain"
        self.stage: Any = None
        self.step_graphs: dict[Hashable, Function] = {}
        self.test_graph: Function | None = None
        self.test_batch = 0
        """The one batch size that `test_graph` takes."""
        self.graphs_failed = False

    @abstractmethod
    def logits(self, *inputs: Tensor) -> Tensor:
        """In fp32, with the classes last."""

    def enter(self, stage: Any) -> None:
        """Puts the network in training mode, as it is in that stage."""
        self.stage = stage
        self.network.train()

    def test_inputs(self, batch: Sequence[Tensor]) -> Sequence[Tensor]:
        """The part of a training batch that `predict` takes."""
        return batch[:-1]

    def loss(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, in fp32 because the sum can pass fp16's range, and the step's metrics.

        Those are the mean loss, and the mean distance of the logits from the first example's.
        """
        rows, labels = logits.flatten(0, -2), labels.flatten()
        loss = F.cross_entropy(rows, labels, label_smoothing=self.smoothing, reduction="sum")
        logits = logits.detach()
        metrics = torch.stack([loss.detach() / len(labels), (logits - logits[:1]).abs().mean()])
        if self.example_losses:
            metrics = torch.cat([metrics, F.cross_entropy(rows.detach(), labels, reduction="none")])
        return loss, metrics

    def _forward(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        return self.loss(self.logits(*batch[:-1]), batch[-1])

    def _descend(self, forward: Callable, update: Callable, *batch_and_rates: Tensor) -> Tensor:
        loss, metrics = forward(*batch_and_rates[:-1])
        parameters = self.optimiser.parameters
        grads = iter(torch.autograd.grad(loss, [p for p in parameters if p.requires_grad], allow_unused=True))
        update([next(grads) if p.requires_grad else None for p in parameters], batch_and_rates[-1])
        return metrics

    def plain_step(self, step: Step) -> Tensor:
        self.enter(step.stage)
        return self._descend(self._forward, self.optimiser.update, *step.batch, step.rates)

    def fast_path(self, example: Step) -> FastPath:
        """For batches shaped like the example's. By default, the plain operations under `torch.compile`."""
        step = partial(self._descend, compiled(self._forward), compiled(self.optimiser.update))
        return FastPath("CUDA graph", step, torch.no_grad()(compiled(self.logits)))

    def step(self, step: Step) -> Tensor:
        """Trains on one batch, and gives the metrics that `loss` describes."""
        if step.stage not in self.step_graphs:
            return self.plain_step(step)
        if step.stage != self.stage or not self.network.training:
            self.enter(step.stage)
        return self.step_graphs[step.stage](*step.batch, step.rates)

    @torch.no_grad()
    def predict(self, *inputs: Tensor) -> Tensor:
        """The logits of up to a training batch of inputs. The network must be in eval mode."""
        if not self.test_graph:
            return self.logits(*inputs)
        count = len(inputs[0])
        if count < self.test_batch:
            filled = torch.arange(self.test_batch, device=self.device) % count
            inputs = tuple(each[filled] for each in inputs)
        return self.test_graph(*inputs)[:count]


def compiled(function: Callable) -> Callable:
    """`torch.compile`, without its limit of eight variants: each arm and stage is one more."""
    unlimited = torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
    return unlimited(torch.compile(function, fullgraph=True, dynamic=False))
