"""Refuses a comparison that did not take place: the activation never ran, or the seed had no effect."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

from actlab.errors import UsageError
from actlab.results import Record

_USE_IT = (
    "Build the model with make_activation(), or call actlab.swap(model, make_activation), and check that the "
    "model keeps the module. A copy of PyTorch's TransformerDecoderLayer drops it: use actlab.swap there."
)
_ADVICE = {
    "used by name": _USE_IT,
    "compiled": _USE_IT,
    "named": "Make the script act on {arm}, or leave {arm} out for actlab to do it.",
}


def check_runs(records: Iterable[Record]) -> None:
    """Raise UsageError if what was `observed` in these runs rules out a verdict."""
    runs: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.observed and len(record.study.arms) > 1:
            runs[record.arm].append(record)
    formulas = {own[0].config.get("formula") for own in runs.values()}
    for arm, own in runs.items():
        if len(formulas) > 1 and all(run.observed["activation"] == "never ran" for run in own):
            raise UsageError(
                f"The activation of {arm!r} never ran, so there is nothing to compare. {_USE_IT}"
            )

    tests = {arm: [run for run in own if run.phase == "test"] for arm, own in runs.items()}
    scores = {arm: {run.seed: run.score for run in own} for arm, own in tests.items()}
    for arm, own in tests.items():
        same_score = len({run.score for run in own}) == 1
        same_seed, same_input = (
            len(seen := {run.observed.get(name) for run in own}) == 1 and None not in seen
            for name in ("torch_seed", "first_input")
        )
        # Any one sign may be innocent: a fixed seed for the data's order, a dummy input, a perfect score.
        if len(own) > 1 and same_seed and (same_input or same_score):
            raise UsageError(
                f"The seed has no effect on {arm!r}: it seeds torch with {own[0].observed['torch_seed']}, "
                "so its runs are one run repeated. Seed with the `seed` parameter, or not at all. "
                "With --run, use the script's {seed}, or leave {seed} out for actlab to set it."
            )
        if (
            len(own) > 2
            and same_input
            and same_score
            and len({r.score for t in tests.values() for r in t}) > 1
        ):
            raise UsageError(
                f"The seed has no effect on {arm!r}: {len(own)} seeds gave the same input and score. "
                "Pass `seed` to each generator. If nothing in the training is random, use --seeds 1."
            )

    # A module cannot be seen running in a compiled graph, or in a script that is only told its name.
    unseen = [arm for arm, own in tests.items() if own and own[0].observed["activation"] in _ADVICE]
    for a, b in combinations(unseen, 2):
        shared = scores[a].keys() & scores[b].keys()
        varied = len({scores[a][seed] for seed in shared}) > 2
        other_formula = tests[a][0].config.get("formula") != tests[b][0].config.get("formula")
        if varied and other_formula and all(scores[a][seed] == scores[b][seed] for seed in shared):
            raise UsageError(
                f"{a!r} and {b!r} score the same on every seed: the activation is unused. "
                + _ADVICE[tests[a][0].observed["activation"]]
            )
