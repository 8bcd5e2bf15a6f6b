"""The stages of a conversion: write text, measure the blocks, fit each alone, then distil them together."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn

from actlab.errors import UsageError
from actlab.models.convert.data import Data
from actlab.models.convert.outputs import distance
from actlab.models.convert.passes import Passes
from actlab.models.convert.student import Student, activity
from actlab.models.convert.writing import excerpt, is_language_model, write

# When each stage ends, as a share of the budget. The rest is for the measurements on held-out data.
_WRITING_ENDS, _MEASURING_ENDS, _FITTING_ENDS, _DISTILLING_ENDS = 0.1, 0.22, 0.6, 0.94
_MEASURED_TOKENS_PER_INPUT = 8
_FIT_RATE, _DISTIL_RATE = 0.01, 0.002
_FIT_TOKENS, _REPLAYS = 512, 4
"""The tokens in a step of fitting, and how often each is used on average."""
_REPLAY_BYTES, _REPLAY_TOKENS = 2 << 30, 1 << 18
_WARM_UP_STEPS = 10
_ZEROS_MARGIN = 0.01
"""Training aims this far above the zeros asked for, since held-out data has a few more or fewer."""


class Clock:
    def __init__(self, budget: float) -> None:
        self.budget, self.started, self.earlier = budget, monotonic(), 0.0

    @property
    def seconds(self) -> float:
        """Those of an interrupted run included."""
        return self.earlier + monotonic() - self.started

    @property
    def share(self) -> float:
        return self.seconds / self.budget


@dataclass(frozen=True)
class Progress:
    stage: str
    """`writing`, `measuring`, `fitting`, `distilling` or `testing`."""
    seconds: float
    budget: float
    loss: float | None = None
    zeros: float | None = None


@dataclass
class State:
    """What a resumed run needs, besides the students' weights and the written text."""

    fit_steps: int = 0
    distil_steps: int = 0
    log_penalty: float = math.log(2)


class Trainer:
    def __init__(
        self,
        passes: Passes,
        students: list[Student],
        data: Data,
        zeros: float,
        clock: Clock,
        report: Callable[[Progress], None],
    ) -> None:
        self.passes, self.students, self.data, self.clock, self.report = passes, students, data, clock, report
        self.goal = min(zeros + _ZEROS_MARGIN, (1 + zeros) / 2)
        self.state, self.written, self.zeros = State(), torch.empty(0, dtype=torch.long), self.goal
        self.batches = self._batches()

    def _batches(self) -> Iterator[Any]:
        """The user's batches, each followed by as much written text."""
        for batch in self.data:
            yield batch
            if len(self.written):
                yield excerpt(self.written, batch["input_ids"])

    def _before(self, end: float, stage: str, loss: float | None = None) -> bool:
        zeros = None if loss is None else self.zeros
        self.report(Progress(stage, self.clock.seconds, self.clock.budget, loss, zeros))
        return self.clock.share < end

    def start(self) -> None:
        """Write text, and start each student from a sample of its block's inputs, outputs and gradients."""
        example, model = self.data.example, self.passes.model
        if is_language_model(model) and isinstance(example, dict) and "input_ids" in example:
            self.written = write(model, lambda: self._before(_WRITING_ENDS, "writing"))
        wanted = _MEASURED_TOKENS_PER_INPUT * max(len(student.whiten) for student in self.students)
        seen = [self.passes.probe(next(self.batches))]
        while self._before(_MEASURING_ENDS, "measuring") and sum(len(each[0][0]) for each in seen) < wanted:
            seen.append(self.passes.probe(next(self.batches)))
        for student, parts in zip(self.students, zip(*seen, strict=True), strict=True):
            x, y, gradients = map(torch.cat, zip(*parts, strict=True))
            if len(x) < 2 or not all(each.isfinite().all() for each in (x, y, gradients)):
                raise UsageError(
                    f"The model gives {student.block.site.name} too few inputs, or inf or NaN. "
                    "Give larger batches, or load it in fp32. The model is unchanged."
                )
            student.start(x, y, gradients, self.goal)

    def steps(self) -> Iterator[None]:
        """Train, and yield after each step. Each stage takes one step at least."""
        yield from self._fit()
        yield from self._distil()

    def _fit(self) -> Iterator[None]:
        """Train each student on its block's inputs and outputs, replaying those of recent batches."""
        if self.state.distil_steps or (self.state.fit_steps and self.clock.share >= _FITTING_ENDS):
            return
        schedule = _Schedule(self.students, _FIT_RATE, self.clock, _FITTING_ENDS)
        width = sum(len(student.whiten) + len(student.to_basis) for student in self.students)
        replays = [_Replay(min(_REPLAY_BYTES // (2 * width), _REPLAY_TOKENS)) for _ in self.students]
        observed, drawn, loss = 0, 0, 0.0
        while True:
            while drawn >= _REPLAYS * observed or (
                observed < 4 * _FIT_TOKENS and not drawn and schedule.early
            ):
                pairs = self.passes.observe(next(self.batches))
                observed += max(len(x) for x, _ in pairs)
                for student, replay, (x, y) in zip(self.students, replays, pairs, strict=True):
                    if len(x):
                        replay.add(student.encode_input(x), student.encode_output(y))
            weight, errors, active = self._penalty() * loss / len(self.students), [], []
            for student, replay in zip(self.students, replays, strict=True):
                if replay.count:
                    x, target = replay.draw(_FIT_TOKENS)
                    output, z = student(x)
                    error, (smooth, share) = student.error(output, target), activity(z)
                    (error + weight * smooth).backward()
                    errors.append(error.detach())
                    active.append(share)
            loss = self._step(schedule, torch.stack(errors).sum(), active)
            drawn += _FIT_TOKENS
            self.state.fit_steps += 1
            yield
            if not self._before(_FITTING_ENDS, "fitting", loss):
                return

    def _distil(self) -> Iterator[None]:
        """Train the students inside the model, on its original outputs."""
        if self.state.distil_steps and self.clock.share >= _DISTILLING_ENDS:
            return
        schedule = _Schedule(self.students, _DISTIL_RATE, self.clock, _DISTILLING_ENDS)
        self.batches = self._batches()  # So that each step begins with the user's batch, whose zeros steer.
        while True:
            errors, active = [], []
            for _ in range(2 if len(self.written) else 1):
                new, old, inputs = self.passes.both(next(self.batches), self.students)
                error = torch.stack([distance(a, b) for a, b in zip(new, old, strict=True)]).sum()
                smooth, share = map(torch.stack, zip(*(activity(z) for z in inputs if len(z)), strict=True))
                (error + self._penalty() * error.detach() * smooth.mean()).backward()
                errors.append(error.detach())
                active.append(share.mean())
            loss = self._step(schedule, torch.stack(errors).mean(), active[:1])
            self.state.distil_steps += 1
            yield
            if not self._before(_DISTILLING_ENDS, "distilling", loss):
                return

    def _penalty(self) -> float:
        """The weight of `activity`, relative to the loss. A PI controller steers it to the zeros wanted."""
        return math.exp(min(self.state.log_penalty + 20 * (self.goal - self.zeros), 6))

    def _step(self, schedule: "_Schedule", loss: Tensor, active: list[Tensor]) -> float:
        if not schedule.step() or not loss.isfinite():
            raise UsageError("The conversion gave inf or NaN. Load the model in fp32. It is unchanged.")
        self.zeros += (1 - float(torch.stack(active).mean()) - self.zeros) / 2
        self.state.log_penalty = min(max(self.state.log_penalty + (self.goal - self.zeros) / 2, -4), 6)
        return float(loss)


class _Schedule:
    """Adam, with a warm-up by steps and then a decay to zero by the clock."""

    def __init__(self, students: list[Student], rate: float, clock: Clock, end: float) -> None:
        groups = [group for student in students for group in student.parameter_groups()]
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
        self.parameters = [each for group in groups for each in group["params"]]
        self.rate, self.clock, self.begin, self.end = rate, clock, clock.share, end
        self.steps, self.usual_norm = 0, math.inf

    @property
    def done(self) -> float:
        return min((self.clock.share - self.begin) / max(self.end - self.begin, 1e-9), 1)

    @property
    def early(self) -> bool:
        return self.done < 0.1

    def step(self) -> bool:
        """Clip a gradient to twice its usual norm, and step. False, with no step, if it is not finite."""
        norm = nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None])
        if not norm.isfinite():
            return False
        if norm > 2 * self.usual_norm > 0:
            nn.utils.clip_grads_with_norm_(self.parameters, 2 * self.usual_norm, norm)
        clipped = min(float(norm), 2 * self.usual_norm or math.inf)
        self.usual_norm = 0.9 * self.usual_norm + 0.1 * clipped if self.steps else clipped
        self.steps += 1
        for group in self.adam.param_groups:
            group["lr"] = (
                self.rate * group["size"] * min(self.steps / _WARM_UP_STEPS, 1, 1.5 * (1 - self.done))
            )
        self.adam.step()
        self.adam.zero_grad()
        return True


class _Replay:
    """The latest `capacity` encoded inputs and outputs of one block, in bf16."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.count = capacity, 0
        self.stores: list[Tensor] = []

    def add(self, *parts: Tensor) -> None:
        if not self.stores:
            self.stores = [
                part.new_empty(self.capacity, part.shape[1], dtype=torch.bfloat16) for part in parts
            ]
        rows = (self.count + torch.arange(min(len(parts[0]), self.capacity))) % self.capacity
        for store, part in zip(self.stores, parts, strict=True):
            store[rows] = part[: len(rows)].bfloat16()
        self.count += len(rows)

    def draw(self, size: int) -> list[Tensor]:
        """Recent rows are likelier, since old ones have had more turns."""
        held = min(self.count, self.capacity)
        rows = (self.count - 1 - (torch.rand(size).square() * held).long()) % self.capacity
        return [store[rows] for store in self.stores]
