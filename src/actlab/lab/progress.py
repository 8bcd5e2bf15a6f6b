"""Progress on stderr: a line for each run, and in a terminal a live status below them."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import fmean

from actlab.common.wording import duration
from actlab.lab.jobs import Job
from actlab.results import Record

HEARTBEAT_SECONDS = 30
"""How often a long run is mentioned when stderr is a pipe or a file."""


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.workers = 1
        self.total = self.done = 0
        self.waiting: Counter[str] = Counter()
        """Runs of each arm that have not started, those of later phases included."""
        self._running: dict[int, tuple[Job, float, float]] = {}
        """By id: the job, when it started, and the share of it that is done."""
        self._walls: dict[str, list[float]] = defaultdict(list)
        self._finished: list[float] = []
        self._errors: set[str] = set()
        self._spoke = time.monotonic()
        self._live = False

    def say(self, text: str) -> None:
        if not self.quiet:
            print(text, file=sys.stderr, flush=True)
        self._spoke = time.monotonic()

    def expect(self, arm: str, runs: int) -> None:
        """Add runs to those still to do, or with a negative count take them away."""
        self.waiting[arm] += runs
        self.total += runs

    def started(self, job: Job) -> None:
        self.waiting[job.blank.arm] -= 1
        self._running[id(job)] = job, time.monotonic(), 0.0

    def advanced(self, job: Job, share: float) -> None:
        self._running[id(job)] = job, self._running[id(job)][1], share
        self.tick()

    def tick(self) -> None:
        if not self._live and time.monotonic() - self._spoke > HEARTBEAT_SECONDS:
            self.say(self.status())

    def requeued(self, job: Job) -> None:
        del self._running[id(job)]
        self.waiting[job.blank.arm] += 1

    def finished(self, job: Job, record: Record) -> None:
        wall = max(time.monotonic() - self._running.pop(id(job))[1] - record.compile_seconds, 0)
        self.done += 1
        self._walls[record.arm].append(wall)
        if record.status == "finished":
            self._finished.append(wall)
            compiling = record.compile_seconds
            result = f"{record.score:.5g} in {duration(record.seconds or 0)}"
            result += f" (and {duration(compiling)} compiling)" if compiling >= 0.05 else ""
        else:
            last_line = (record.reason or "").strip().rpartition("\n")[2]
            result = f"{record.status} ({last_line})" if last_line else record.status
        self.say(f"[{self.done}/{self.total}] {_label(job)}: {result}{self._time_left()}")
        if record.status == "error" and result not in self._errors and "\n" in (record.reason or ""):
            self._errors.add(result)
            self.say((record.reason or "").rstrip())

    def remaining(self) -> float | None:
        """Seconds, from each arm's own runs where it has had any, else from the other arms'."""
        running = [(job, time.monotonic() - start, share) for job, start, share in [*self._running.values()]]
        usual = self._finished[-20:] or [spent / share for _, spent, share in running if share > 0.02]
        if not usual:
            return None

        def expected(arm: str) -> float:
            return fmean(self._walls.get(arm, usual)[-20:] or usual)

        left = [
            spent / share - spent if share > 0.1 else max(expected(job.blank.arm) - spent, 0)
            for job, spent, share in running
        ]
        queued = sum(runs * expected(arm) for arm, runs in [*self.waiting.items()])
        return max([(sum(left) + queued) / self.workers, *left])

    def _time_left(self) -> str:
        seconds = self.remaining() if self.done < self.total else None
        return "" if seconds is None else f"; about {duration(seconds)} left"

    def status(self) -> str:
        runs = [
            _label(job) + (f" at {share:.0%}" if share else "") for job, _, share in [*self._running.values()]
        ]
        doing = f"{len(runs)} running" if len(runs) > 1 else "".join(runs) or "starting"
        return f"[{self.done}/{self.total}] {doing}{self._time_left()}"

    @contextmanager
    def shown(self) -> Iterator[None]:
        self._live = not self.quiet and sys.stderr.isatty()
        with self._status_line() if self._live else nullcontext():
            yield

    @contextmanager
    def _status_line(self) -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        with Live(
            get_renderable=lambda: Text(self.status(), style="bold"),
            console=Console(stderr=True),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        ):
            yield


def _label(job: Job) -> str:
    blank = job.blank
    if blank.phase == "tune":
        return f"{blank.arm}, tuning {' '.join(f'{key}={value:g}' for key, value in blank.tuned.items())}"
    if blank.phase == "equal_time":
        which = "timing" if blank.config.get("probe") else f"seed {blank.seed} at"
        return f"{blank.arm}, {which} {blank.budget:g}x length"
    return f"{blank.arm}, seed {blank.seed}"
