"""Equal time: every arm trains for as long as the baseline does, by changing its length.

A machine's speed drifts, so the baseline runs again, side by side with each set of lengths that is tried.
"""

from dataclasses import replace

from actlab.lab.provenance.digests import short_hash
from actlab.lab.spec import RunSpec, key_without_seed
from actlab.lab.stopping import UntilDecided
from actlab.lab.sweep import Sweep, over_seeds
from actlab.results import Record, Study, summarise, undecided
from actlab.results.statistics.verdicts import TIME_TOLERANCE

LIMITS = (0.02, 20.0)
PILOT_SEEDS = 3
"""Lengths are tried on this many seeds before the rest get them."""
CORRECTIONS = 2
_NOUN = "equal-time run"


def at_equal_time(
    sweep: Sweep, arms: list[RunSpec], seeds: list[int], tests: list[Record], until: UntilDecided | None
) -> list[Record]:
    """The baseline's runs again, and each other arm's at the length that takes the same time.

    With `until`, more seeds follow `seeds`.
    """
    study = arms[0].study
    base = next(arm for arm in arms if arm.arm == (study.baseline or arms[0].arm))
    found = summarise(tests, replace(study, pairs=())).comparisons
    usual = {each.arm: each.time_ratio or 1.0 for each in found if each.difference is not None}
    arms = [base, *(arm for arm in arms if arm.arm in usual)]
    # Runs from an earlier command say nothing of times now, so the arms then start at their usual length.
    fresh = all(record.created > sweep.started for record in tests)
    lengths = {arm: _limited(1 / ratio) if fresh else 1.0 for arm, ratio in usual.items()}
    group = {"equal_to": key_without_seed(base), "beside": short_hash([*map(key_without_seed, arms)])}
    stored = [run for run in sweep.store.all_reusable() if group.items() <= run.config.items()]
    if stored:  # A resumed comparison keeps its lengths.
        lengths = max(stored, key=lambda run: run.created).config["lengths"]

    def specs(some_seeds: list[int]) -> list[RunSpec]:
        shared = group | {"lengths": lengths}
        timed = [
            replace(a, phase="equal_time", budget=lengths.get(a.arm, 1.0), config=a.config | shared)
            for a in arms
        ]
        return over_seeds(timed, some_seeds) if usual else []

    def run_all(last_try: bool) -> list[Record]:
        if not (until and usual):
            return sweep.run(specs(seeds), _NOUN)

        def going(records: list[Record]) -> list[str]:
            can_correct = not last_try and _missed(records, study)
            return [] if can_correct else undecided_at_equal_time(tests + records, study)

        timed = specs([0])
        return until.go_on(timed, until.start(timed, _NOUN), going)

    for _ in range(CORRECTIONS + (not fresh)):
        pilot = [s for n, s in enumerate(seeds) if n < PILOT_SEEDS or all(map(sweep.store.find, specs([s])))]
        records = run_all(False) if until and pilot == seeds else sweep.run(specs(pilot), _NOUN)
        if not _missed(records, study) and pilot != seeds:
            records = run_all(False)
        missed = _missed(records, study)
        # New lengths start the table afresh, which needs time if it has grown.
        if not missed or (until and not until.seconds_left and len(records) > len(arms) * len(seeds)):
            return records
        usual |= {arm: ratio for arm, ratio in missed.items() if lengths[arm] == 1}
        lengths = lengths | {arm: corrected(lengths[arm], ratio, usual[arm]) for arm, ratio in missed.items()}
    return run_all(True)


def undecided_at_equal_time(records: list[Record], study: Study) -> list[str]:
    """The arms that more equal-time runs could decide, and their baseline. An arm that misses is out."""
    timed = {record.arm for record in records if record.phase == "equal_time"}
    timed -= _missed(records, study).keys()
    names = [arm for arm in undecided(records, study, "equal_time") if arm in timed]
    return names if len(names) > 1 else []


def _missed(records: list[Record], study: Study) -> dict[str, float]:
    """The time ratio of each arm that did not take the baseline's time."""
    ratios = {each.arm: each.time_ratio or 1 for each in summarise(records, study).equal_time_comparisons}
    return {arm: ratio for arm, ratio in ratios.items() if max(ratio, 1 / ratio) > TIME_TOLERANCE}


def corrected(budget: float, ratio: float, usual: float) -> float:
    """The length that takes the baseline's time, on the line through (1, usual) and (budget, ratio).

    Times are multiples of the baseline's. Set-up and testing do not grow with length, so the slope is at most
    `ratio / budget`. It is kept above a quarter of that, as timings are noisy.
    """
    steepest = ratio / budget
    slope = (ratio - usual) / (budget - 1) if abs(budget - 1) > 0.2 else steepest
    return _limited(budget + (1 - ratio) / min(max(slope, steepest / 4), steepest))


def _limited(budget: float) -> float:
    return float(f"{min(max(budget, LIMITS[0]), LIMITS[1]):.3g}")
