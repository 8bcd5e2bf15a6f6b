"""Equal time: every arm trains for as long as the baseline does, by changing its length."""

from dataclasses import replace

from actlab.lab.current import usual_seconds
from actlab.lab.jobs import Job
from actlab.lab.store import identity
from actlab.lab.sweep import SEARCH_SEED, Sweep
from actlab.results import Record

CLOSE = 0.35
"""An arm whose time is this near the baseline's gets no timing run, which would show mostly noise."""
LIMITS = (0.02, 20.0)


def at_equal_time(sweep: Sweep, blanks: list[Record], tests: list[Record], baseline: str) -> list[Record]:
    """The runs of every arm but the baseline at the length that takes the baseline's time."""
    usual = {blank.arm: usual_seconds(tests, blank.arm) for blank in blanks}
    equal_to = identity(next(blank for blank in blanks if blank.arm == baseline))
    target = usual[baseline]
    timed: list[Record] = []
    for blank in blanks:
        if blank.arm != baseline and target and usual[blank.arm]:
            timed.append(replace(blank, phase="equal_time", config=blank.config | {"equal_to": equal_to}))
        elif blank.arm != baseline:
            sweep.progress.expect(blank.arm, -len(sweep.seeds))

    # Measured times differ from one command to the next, so a length that has been used is kept.
    budgets = {blank.arm: _stored_budget(sweep, blank) for blank in timed}
    probes = []
    for blank in timed:
        guess = _limited(target / usual[blank.arm])
        if budgets[blank.arm] is None and abs(guess - 1) <= CLOSE:
            budgets[blank.arm] = guess
        elif budgets[blank.arm] is None:
            probe = replace(blank, seed=SEARCH_SEED, config=blank.config | {"probe": True})
            probes.append(Job(replace(probe, budget=_stored_budget(sweep, probe) or guess)))
            sweep.progress.expect(blank.arm, 1)
    for probe in sweep.run(probes, "timing run"):
        seconds = probe.seconds if probe.status == "finished" else None
        budgets[probe.arm] = corrected(probe.budget, seconds, usual[probe.arm], target)
    return sweep.over_seeds([replace(b, budget=budgets[b.arm] or 1.0) for b in timed], "equal-time run")


def corrected(budget: float, seconds: float | None, usual: float, target: float) -> float:
    """The length that takes `target`, on the line through two timings. Set-up and testing do not scale."""
    if not seconds:
        return budget
    slope = min(max((seconds - usual) / (budget - 1), usual / 4), usual)  # bounded, as one timing is noisy
    return _limited(1 + (target - usual) / slope)


def _limited(budget: float) -> float:
    return float(f"{min(max(budget, LIMITS[0]), LIMITS[1]):.3g}")


def _stored_budget(sweep: Sweep, blank: Record) -> float | None:
    def what(record: Record) -> tuple[object, ...]:
        return record.phase, record.arm, record.config, record.tuned, record.deciding

    stored = [record for record in sweep.store.records.values() if what(record) == what(blank)]
    return min(stored, key=lambda record: record.created).budget if stored else None
