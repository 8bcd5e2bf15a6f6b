"""Hands runs to workers, one at a time each, and carries on when a worker is lost."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from actlab.common.wording import last_line
from actlab.errors import UsageError
from actlab.lab.progress import Progress
from actlab.lab.spec import RunSpec
from actlab.lab.workers.runner import Reply, Runner
from actlab.results import Record

ATTEMPTS = 3
"""A run that has taken this many workers down with it is recorded as an error."""


class Worker(Protocol):
    """A future that raises means that the worker is lost: a run's own errors come back as records."""

    def start(self, runner: Runner) -> Future[Any]: ...

    def submit(self, spec: RunSpec, progress: Callable[[float], None]) -> Future[Reply]: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Team:
    """The workers that a comparison has, and their kind of hardware."""

    device: str
    workers: Sequence[Worker]
    has_bf16: Callable[[], bool]


class Pool:
    """Workers start when there is first a run for them, and keep what they compiled from phase to phase."""

    def __init__(self, workers: Sequence[Worker], runner: Runner, progress: Progress, by_arm: bool) -> None:
        self.workers, self.runner, self.progress = workers, runner, progress
        self.by_arm = by_arm
        """Keep an arm's runs together, to compile once. Otherwise arms take turns, so drift favours none."""
        self.pending: dict[RunSpec, int] = {}
        """The runs that are queued or running, each with the number of workers that were lost on it."""
        self._queue: deque[RunSpec] = deque()
        self._stopped = list(workers)
        self._starting: dict[Future[Any], Worker] = {}
        self._ready: list[Worker] = []
        self._busy: dict[Future[Reply], tuple[Worker, RunSpec]] = {}
        self._last_arm: dict[Worker, str] = {}
        progress.workers = len(workers)

    @property
    def idle(self) -> int:
        """How many more runs could start at once."""
        return max(self.progress.workers - len(self.pending), 0)

    def submit(self, specs: list[RunSpec]) -> None:
        self._queue += specs
        self.pending |= dict.fromkeys(specs, 0)

    def fill(self, specs: list[RunSpec]) -> None:
        """Submit the first of these runs, one for each idle worker: of its own arm, where that matters."""
        arms = [self._last_arm.get(worker) for worker in self._ready if self.by_arm]
        for _ in range(min(self.idle, len(specs))):
            arm = arms.pop() if arms else None
            self.submit([specs.pop(next((n for n, spec in enumerate(specs) if spec.arm == arm), 0))])

    def clear_queue(self) -> None:
        """Forget the runs that have not started."""
        while self._queue:
            del self.pending[self._queue.pop()]

    def next_result(self, stored: Callable[[RunSpec], Record | None]) -> tuple[RunSpec, Record]:
        """Wait for a pending run. One that `stored` has by its turn, from another process, is not run."""
        while True:
            while self._stopped and len(self._starting) + len(self._ready) < len(self._queue):
                worker = self._stopped.pop(0)
                self._starting[worker.start(self.runner)] = worker
            while self._queue and self._ready:
                worker, spec = self._assign()
                self.progress.started(spec)
                if record := stored(spec):
                    del self.pending[spec]
                    return spec, record
                self._ready.remove(worker)
                self._last_arm[worker] = spec.arm
                self._busy[worker.submit(spec, partial(self.progress.advanced, spec))] = worker, spec
            done, _ = wait([*self._starting, *self._busy], timeout=30, return_when=FIRST_COMPLETED)
            self.progress.tick()
            for future in [future for future in self._starting if future in done]:
                self._arrive(future)
            for future in [future for future in self._busy if future in done]:
                worker, spec = self._busy.pop(future)
                if record := self._collect(future, worker, spec):
                    del self.pending[spec]
                    return spec, record

    def _collect(self, future: Future[Reply], worker: Worker, spec: RunSpec) -> Record | None:
        error = future.exception()
        if error or future.result().device_failed:
            worker.stop()
            del self._last_arm[worker]
            self._stopped.append(worker)
        else:
            self._ready.append(worker)
        if not error:
            if fatal := future.result().fatal:
                raise UsageError(fatal)
            return future.result().record
        self.pending[spec] += 1
        if self.pending[spec] == ATTEMPTS:
            return spec.record("error", reason=f"Its worker was lost {ATTEMPTS} times: {_summary(error)}")
        self.progress.say(f"Lost a worker ({_summary(error)}). Its run starts again.")
        self.progress.requeued(spec)
        self._queue.appendleft(spec)
        return None

    def _arrive(self, future: Future[Any]) -> None:
        worker = self._starting.pop(future)
        if (error := future.exception()) is None:
            self._ready.append(worker)
            return
        worker.stop()
        if not (self._busy or self._starting or self._ready or self._stopped):
            raise UsageError(f"No worker could start: {_summary(error)}") from error
        self.progress.workers -= 1
        self.progress.say(f"A worker could not start ({_summary(error)}). The others go on.")

    def _assign(self) -> tuple[Worker, RunSpec]:
        """A worker stays with its arm, which it has compiled; then it takes the arm with least help."""
        if len(self.workers) == 1 or not self.by_arm:
            return self._ready[0], self._queue.popleft()
        left = Counter(spec.arm for spec in self._queue)
        worker = next(
            (worker for worker in self._ready if self._last_arm.get(worker) in left), self._ready[0]
        )
        arm = self._last_arm.get(worker)
        if arm not in left:
            helpers = Counter(self._last_arm.values())
            arm = min(left, key=lambda name: (helpers[name], -left[name]))
        spec = next(spec for spec in self._queue if spec.arm == arm)
        self._queue.remove(spec)
        return worker, spec

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()


def _summary(error: BaseException) -> str:
    return last_line(error) or type(error).__name__
