"""Tasks from outside the package, and what makes a built-in task's runs stale."""

from dataclasses import dataclass, replace

import pytest

import actlab
from actlab.activations import resolve
from actlab.common.user_code import load_object
from actlab.tasks import registry
from actlab.tasks.options import option
from actlab.tasks.text.recipe import Recipe
from actlab.tasks.text.task import TextTask

SINE = '''
    import time
    import actlab, torch
    from torch import nn

    class Sine(actlab.Task):
        """Fits a sine wave."""

        metric = "test loss"

        def __init__(self, preset="narrow"):
            self.width = {"narrow": 8, "wide": 64}[preset]

        @classmethod
        def listing(cls):
            return {"sine_presets": {"narrow": "8 units", "wide": "64 units"}}

        def run(self, activation, options, trial):
            torch.manual_seed(trial.seed)
            start, x = time.perf_counter(), torch.linspace(-3, 3, 64)[:, None]
            model = nn.Sequential(nn.Linear(1, self.width), activation(), nn.Linear(self.width, 1))
            optimiser = torch.optim.Adam(model.parameters(), options.get("lr", 0.03))
            for step in range(20):
                optimiser.zero_grad()
                (loss := (model(x) - x.sin()).square().mean()).backward()
                optimiser.step()
            return actlab.Outcome(loss.item(), time.perf_counter() - start)
'''


def test_a_third_task_works_with_compare_report_and_list(write, cli, monkeypatch):
    monkeypatch.setattr(registry, "TASKS", dict(registry.TASKS))
    actlab.register_task("sine", load_object(f"{write('sine.py', SINE)}:Sine"))
    ran = cli("compare gelu gelu:lr=0.0001 --task sine --preset wide --seeds 6 --out out --json")
    assert (ran.code, ran.json["lower_is_better"]) == (0, True)
    assert ran.json["arms"][0]["mean"] < ran.json["arms"][1]["mean"]
    assert cli("report out --json").json == ran.json
    assert "Reused 6" in cli("compare gelu --task sine --preset wide --seeds 6 --out out").err
    assert all(text in cli("list").out for text in ("Fits a sine wave.", "64 units"))
    assert "no setting 'data'" in cli("compare gelu --task sine --data digits").err
    assert "cannot save" in cli("train gelu --task sine").err


def test_a_task_in_a_file_is_run_again_after_an_edit(write):
    def score(steps):
        write("sine.py", SINE.replace("range(20)", f"range({steps})"))
        return actlab.compare(["gelu"], task="sine.py:Sine", seeds=1, out="out").records[0]

    assert score(1).score != score(2).score
    assert score(1) == score(1)


@pytest.mark.parametrize(("added", "same"), [({}, True), ({"dropout": 0.1}, False), ({"gain": 0.0}, False)])
def test_a_new_option_changes_no_key_while_it_is_neutral_but_a_changed_preset_does(added, same):
    @dataclass(frozen=True)
    class Later(Recipe):
        dropout: float = option(0.0)
        gain: float = option(1.0, neutral=1.0)

    task, gelu = TextTask(preset="tiny"), resolve("gelu")
    before = task.configure(gelu, {})
    task.recipe = Later(**vars(task.recipe), **added)
    assert (task.configure(gelu, {}) == before) == same
    task.recipe = replace(task.recipe, momentum=0.5)
    assert task.configure(gelu, {}) != before
