"""Hands jobs to workers, one at a time each, and carries on when a worker is lost."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, Protocol

from actlab.errors import UsageError
from actlab.lab.jobs import Job, Runner
from actlab.lab.progress import Progress
from actlab.results import Record

ATTEMPTS = 3
"""A run that has taken this many workers down with it is recorded as an error."""


class Worker(Protocol):
    """A future that raises means that the worker is lost: a run's own errors come back as records."""

    def start(self, runner: Runner) -> Future[Any]: ...

    def submit(self, job: Job, progress: Callable[[float], None]) -> Future[Record]: ...

    def stop(self) -> None: ...


class Pool:
    """Workers start when there is first a job for them, and keep what they compiled from phase to phase."""

    def __init__(self, workers: Sequence[Worker], runner: Runner, progress: Progress) -> None:
        self.workers, self.runner, self.progress = workers, runner, progress
        self._stopped = list(workers)
        self._starting: dict[Future[Any], Worker] = {}
        self._idle: list[Worker] = []
        self._last_arm: dict[Worker, str] = {}
        progress.workers = len(workers)

    def run(self, jobs: list[Job], stored: Callable[[Record], Record | None]) -> Iterator[tuple[Job, Record]]:
        """Each job with its record, as they finish. One that `stored` has by its turn is not run."""
        queue, losses = deque(jobs), Counter[int]()
        busy: dict[Future[Record], tuple[Worker, Job]] = {}
        while queue or busy:
            while self._stopped and len(self._starting) + len(self._idle) < len(queue):
                worker = self._stopped.pop(0)
                self._starting[worker.start(self.runner)] = worker
            while queue and self._idle:
                worker, job = self._assign(queue)
                self.progress.started(job)
                if record := stored(job.blank):
                    yield job, record
                    continue
                self._idle.remove(worker)
                self._last_arm[worker] = job.blank.arm
                busy[worker.submit(job, partial(self.progress.advanced, job))] = worker, job
            if not queue and not busy:
                break
            done, _ = wait([*self._starting, *busy], timeout=30, return_when=FIRST_COMPLETED)
            if not done:
                self.progress.tick()
            for future in done:
                if future in self._starting:
                    self._arrive(future, needed=not busy)
                    continue
                worker, job = busy.pop(future)
                if (error := future.exception()) is None:
                    self._idle.append(worker)
                    yield job, future.result()
                    continue
                worker.stop()
                del self._last_arm[worker]
                self._stopped.append(worker)
                losses[id(job)] += 1
                if losses[id(job)] == ATTEMPTS:
                    yield job, job.failed(f"Its worker was lost {ATTEMPTS} times: {_summary(error)}")
                else:
                    self.progress.say(f"Lost a worker ({_summary(error)}). Its run starts again.")
                    self.progress.requeued(job)
                    queue.appendleft(job)

    def _arrive(self, future: Future[Any], needed: bool) -> None:
        worker = self._starting.pop(future)
        if (error := future.exception()) is None:
            self._idle.append(worker)
            return
        worker.stop()
        if needed and not (self._starting or self._idle or self._stopped):
            raise UsageError(f"No worker could start: {_summary(error)}") from error
        self.progress.workers = max(self.progress.workers - 1, 1)
        self.progress.say(f"A worker could not start ({_summary(error)}). The others go on.")

    def _assign(self, queue: deque[Job]) -> tuple[Worker, Job]:
        """A worker stays with its arm, which it has compiled; then it takes the arm with least help."""
        if len(self.workers) == 1:
            return self._idle[0], queue.popleft()
        left = Counter(job.blank.arm for job in queue)
        worker = next((worker for worker in self._idle if self._last_arm.get(worker) in left), self._idle[0])
        arm = self._last_arm.get(worker)
        if arm not in left:
            helpers = Counter(self._last_arm.values())
            arm = min(left, key=lambda name: (helpers[name], -left[name]))
        index = next(index for index, job in enumerate(queue) if job.blank.arm == arm)
        job = queue[index]
        del queue[index]
        return worker, job

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()


def _summary(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
