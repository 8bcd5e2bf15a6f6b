"""Progress on stderr: a line for each run, and in a terminal a live status below them."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean

from actlab.common.wording import duration, last_line
from actlab.lab.spec import RunSpec
from actlab.results import Record

HEARTBEAT_SECONDS = 30
"""How often a long run is mentioned when stderr is a pipe or a file."""


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.workers = 1
        self.total = self.done = 0
        self.deadline: float | None = None
        """For a comparison with an open end: when its budget is spent, on the monotonic clock."""
        self.waiting: Counter[str] = Counter()
        """Runs of each arm that have not started, those of later phases included."""
        self._running: dict[RunSpec, tuple[float, float]] = {}
        """When each started, and the share of it that is done."""
        self._walls: dict[str, list[float]] = defaultdict(list)
        self._finished: list[float] = []
        self._errors: set[str] = set()
        self._notes: set[str] = set()
        self._spoke = time.monotonic()
        self._live = False

    def say(self, text: str) -> None:
        if not self.quiet:
            print(text, file=sys.stderr, flush=True)
        self._spoke = time.monotonic()

    def expect(self, arm: str, runs: int) -> None:
        """Count runs that will be asked for, so that the time left covers later phases too."""
        self.waiting[arm] += runs
        self.total += runs

    def skipped(self, arms: Iterable[str]) -> None:
        for arm in arms:
            self.expect(arm, -min(self.waiting[arm], 1))

    def started(self, spec: RunSpec) -> None:
        if not self.waiting[spec.arm]:
            self.expect(spec.arm, 1)
        self.waiting[spec.arm] -= 1
        self._running[spec] = time.monotonic(), 0.0

    def advanced(self, spec: RunSpec, share: float) -> None:
        self._running[spec] = self._running[spec][0], share
        self.tick()

    def tick(self) -> None:
        if not self._live and time.monotonic() - self._spoke > HEARTBEAT_SECONDS:
            self.say(self.status())

    def requeued(self, spec: RunSpec) -> None:
        del self._running[spec]
        self.waiting[spec.arm] += 1

    def finished(self, spec: RunSpec, record: Record) -> None:
        wall = max(time.monotonic() - self._running.pop(spec)[0] - record.compile_seconds, 0)
        self.done += 1
        for note in [note for note in record.observed.get("notes", ()) if note not in self._notes]:
            self._notes.add(note)
            self.say(note)
        self._walls[record.arm].append(wall)
        if record.status == "finished":
            self._finished.append(wall)
            compiling = record.compile_seconds
            result = f"{record.score:.5g} in {duration(record.seconds or 0)}"
            result += f" (and {duration(compiling)} compiling)" if compiling >= 0.05 else ""
        else:
            result = f"{record.status} ({last_line(record.reason)})" if record.reason else record.status
        self.say(f"{self._count()} {_label(spec)}: {result}{self._time_left()}")
        if record.status == "error" and result not in self._errors and "\n" in (record.reason or ""):
            self._errors.add(result)
            self.say((record.reason or "").rstrip())

    def remaining(self) -> float | None:
        """Seconds, from each arm's own runs where it has had any, else from the other arms'."""
        running = [
            (spec, time.monotonic() - start, share) for spec, (start, share) in [*self._running.items()]
        ]
        usual = self._finished[-20:] or [spent / share for _, spent, share in running if share > 0.02]
        if not usual:
            return None

        def expected(arm: str) -> float:
            return fmean(self._walls.get(arm, usual)[-20:] or usual)

        left = [
            spent / share - spent if share > 0.1 else max(expected(spec.arm) - spent, 0)
            for spec, spent, share in running
        ]
        queued = sum(runs * expected(arm) for arm, runs in [*self.waiting.items()])
        return max([(sum(left) + queued) / self.workers, *left])

    def _count(self) -> str:
        return f"[{self.done}/{self.total}{'' if self.deadline is None else '+'}]"

    def _time_left(self) -> str:
        seconds = self.remaining() if self.done < self.total else None
        if self.deadline is not None and (budget := self.deadline - time.monotonic()) > (seconds or 0):
            return f"; up to {duration(budget)} left"
        return "" if seconds is None else f"; about {duration(seconds)} left"

    def status(self) -> str:
        runs = [
            _label(spec) + (f" at {share:.0%}" if share else "")
            for spec, (_, share) in [*self._running.items()]
        ]
        doing = f"{len(runs)} running" if len(runs) > 1 else "".join(runs) or "starting"
        return f"{self._count()} {doing}{self._time_left()}"

    def shown(self) -> AbstractContextManager[object]:
        """In a terminal, keeps the status line up to date while the block runs."""
        self._live = not self.quiet and sys.stderr.isatty()
        if not self._live:
            return nullcontext()
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        return Live(
            get_renderable=lambda: Text(self.status(), style="bold"),
            console=Console(stderr=True),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )


def _label(spec: RunSpec) -> str:
    if spec.phase == "tune":
        return f"{spec.arm}, tuning {' '.join(f'{key}={value:g}' for key, value in spec.tuned.items())}"
    if spec.phase == "equal_time":
        return f"{spec.arm}, seed {spec.seed} at {spec.budget:g}x length"
    return f"{spec.arm}, seed {spec.seed}"
