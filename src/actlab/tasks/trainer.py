"""What every task's run has in common: the clock, the training loop and what counts as divergence."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from actlab.activations import compile_seconds, wait_for_kernels
from actlab.common.memory import reusing_memory
from actlab.models.watch import watch
from actlab.tasks import graphed
from actlab.tasks.base import Outcome, Trial
from actlab.tasks.devices import cudnn_search, has_triton, synchronize
from actlab.tasks.engine import Engine, Step

DEAD_STEPS = 5
"""A run has collapsed once every example gets the same logits for this many steps in a row."""


class Diverged(Exception):
    """The message says how."""


@contextmanager
def tuned_for(device: str) -> Iterator[None]:
    """The process-wide settings that a run wants."""
    with ExitStack() as stack:
        stack.enter_context(wait_for_kernels())
        stack.enter_context(torch.enable_grad())
        if device == "cpu":
            stack.enter_context(reusing_memory())
        elif device.startswith("cuda"):
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(cudnn_search(True))
        yield


@dataclass
class Trainer[E: Engine, R, D](ABC):
    """One run, from fresh weights to a score."""

    engine: E
    recipe: R
    data: D
    """Already on the device."""
    trial: Trial

    @abstractmethod
    def steps(self) -> int: ...

    @abstractmethod
    def test_cost(self) -> float:
        """Roughly how many steps the test is worth, for the progress bar."""

    @abstractmethod
    def start(self) -> Iterator[Step]:
        """Resets the network from the seed, and gives each step."""

    def stages(self) -> list[Hashable]:
        """The distinct stages of the run's steps."""
        return [None]

    def examples(self) -> list[Step]:
        """Resets the network, and gives the first step as it would be in each stage."""
        first = next(self.start())
        return [first._replace(stage=stage) for stage in self.stages()]

    def train_on(self, step: Step) -> Tensor:
        """Gives the step's loss and the spread of its logits."""
        return self.engine.step(step)

    @abstractmethod
    def score(self) -> float:
        """Raises Diverged for a network with no usable output."""

    def measures(self) -> dict[str, float]:
        """What else there is to say of the trained network. The clock has stopped."""
        return {}

    def run(self) -> Outcome:
        """The clock covers the reset, the training and the test. Compiling is timed apart."""
        engine, compiling = self.engine, 0.0
        graphs = engine.capturable and has_triton(engine.device)
        if graphs and not engine.step_graphs.keys() >= set(self.stages()):
            started = time.perf_counter()
            graphed.prepare(engine, self.examples())
            synchronize(engine.device)
            compiling = time.perf_counter() - started
        started, waited = time.perf_counter(), compile_seconds()
        try:
            self.train()
            engine.network.eval()
            score, reason = self.score(), None
        except Diverged as failure:
            score, reason = None, str(failure)
        waited = compile_seconds() - waited
        seconds = time.perf_counter() - started - waited
        measures = {} if score is None else self.measures()
        return Outcome(score, seconds, compiling + waited, engine.execution_mode, reason, measures=measures)

    def train(self) -> None:
        """Trains from fresh weights, logging the loss. Raises Diverged as soon as the run is lost."""
        engine, steps = self.engine, self.steps()
        engine.optimiser.reset()
        look_every = 1 if engine.device == "cpu" else 50  # looking makes the host wait for the device
        unread: list[Tensor] = []
        dead = 0
        for step, given in enumerate(self.start(), 1):
            unread.append(self.train_on(given))
            if step % look_every and step not in (1, steps):
                continue
            for at, (loss, spread) in enumerate(torch.stack(unread).tolist(), step - len(unread) + 1):
                if not math.isfinite(loss):
                    raise Diverged(f"non-finite loss at step {at}")
                self.trial.log(at, loss)
                dead = dead + 1 if spread < 1e-6 else 0
                if dead == DEAD_STEPS:
                    raise Diverged(f"constant prediction from step {at - dead + 1}")
            unread.clear()
            self.trial.progress(step / (steps + self.test_cost()))

    def diagnose(self) -> dict[str, Any] | None:
        """Trains under watch. None if no cause of failure shows."""
        with watch(self.engine.network) as watched, suppress(Diverged):
            self.train()
        return watched.to_dict() if watched.diagnosis() else None
