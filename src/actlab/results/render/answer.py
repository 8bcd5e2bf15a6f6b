"""The answer that a result opens with, and the outlook for each arm that is still undecided."""

from collections import Counter
from collections.abc import Iterator, Sequence

from actlab.common.wording import duration, plural
from actlab.results.render.numbers import Numbers
from actlab.results.statistics.analysis import Analysis
from actlab.results.statistics.verdicts import Contrast

NAMED = 3
"""The answer names this many arms, the best first, and counts the rest."""
_WORDS = {"better": "better", "equivalent": "equivalent", "inconclusive": "undecided", "worse": "worse"}


def answer(result: Analysis) -> str:
    """One sentence on the arms against the baseline, with their cost in time; and one more at equal time."""
    numbers = Numbers(result)
    if not result.comparisons:
        if not result.arms or not result.arms[0].finished:
            return "No run has finished."
        only = result.arms[0]
        time = "" if only.seconds is None else f", in {duration(only.seconds)} a run"
        return f"With nothing to compare it with, {only.name} scores {numbers(only.mean, only.ci95)}{time}."
    baseline = result.comparisons[0].baseline
    main = [one for one in result.comparisons if one.baseline == baseline]
    text = f"Compared with {baseline} on {result.study.metric}, {_clauses(main, result, numbers, True)}."
    if result.equal_time_comparisons:
        text += f" At equal time, {_clauses(result.equal_time_comparisons, result, numbers, False)}."
    return text


def outlook(result: Analysis) -> Iterator[tuple[str, str]]:
    """(row label, sentence): the bound that is known on an undecided arm, and what a verdict would take."""
    numbers = Numbers(result)
    main = [one for one in result.comparisons if one.baseline == result.comparisons[0].baseline]
    for suffix, comparisons in (("", main), (" at equal time", result.equal_time_comparisons)):
        for one in comparisons:
            said = []
            if one.at_most_worse is not None:
                said.append(f"It is at most {numbers(one.at_most_worse)} worse than {one.baseline}.")
            if one.more_seeds and one.seconds_needed:
                seeds, time = plural(one.more_seeds, "more seed"), duration(one.seconds_needed)
                said.append(f"A verdict would take about {seeds}, or {time} of training.")
            if said:
                yield one.arm + suffix, " ".join(said)


def _clauses(comparisons: Sequence[Contrast], result: Analysis, numbers: Numbers, with_time: bool) -> str:
    sign = 1 if result.study.lower_is_better else -1

    def rank(one: Contrast) -> tuple[int, bool, float]:
        return list(_WORDS).index(one.verdict), one.difference is None, sign * (one.difference or 0.0)

    def clause(one: Contrast) -> str:
        text = f"{one.arm} is {_WORDS[one.verdict]}"
        if one.verdict == "equivalent":
            text += f" (within {result.study.margin:g})"
        elif one.at_most_worse is not None:
            text += f" (at most {numbers(one.at_most_worse)} worse)"
        elif one.reason:
            text += f" ({one.reason})"
        elif one.difference is not None:
            text += f" by {numbers(abs(one.difference))}"
        return text + (f" and takes {one.time_ratio:.2f}x the time" if with_time and one.time_ratio else "")

    ranked = sorted(comparisons, key=rank)
    rest = Counter(_WORDS[one.verdict] for one in ranked[NAMED:])
    counted = [f"{count:,} more {'is' if count == 1 else 'are'} {word}" for word, count in rest.items()]
    return "; ".join([*map(clause, ranked[:NAMED]), *counted])
