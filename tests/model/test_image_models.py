import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import actlab
from actlab.activations import resolve
from actlab.cli import main
from actlab.data.images import load_images
from actlab.errors import UsageError
from actlab.models.swap import SwapWarning
from actlab.tasks.base import Trial
from actlab.tasks.engine import Step
from actlab.tasks.model.engine import ModelEngine, schedule
from actlab.tasks.model.images import ImageModelTask
from actlab.tasks.model.recipe import Recipe

QUICK = {"data": "digits", "preset": "tiny", "device": "cpu"}
FAMILIES = ["test_resnet", "test_convnext", "test_vit", "test_efficientnet", "test_byobnet"]


def scores(result):
    return {row.name: [record.score for record in row.records] for row in result.arms}


@pytest.mark.parametrize("name", FAMILIES)
def test_timm_families_learn_with_another_activation(name):
    pytest.importorskip("timm")
    task = ImageModelTask(f"timm/{name}", image_size=32, **QUICK)
    trial = Trial(0, "cpu")
    outcome = task.run(resolve("mish"), {"steps": 25, "lr": 3e-3}, trial)
    assert outcome.score > 15
    assert any(isinstance(module, actlab.Mish) for module in task._last[1].engine.network.modules())


def test_a_timm_model_gets_64_pixels_and_loads_as_it_was_trained():
    pytest.importorskip("timm")
    with warnings.catch_warnings(action="error", category=SwapWarning):
        result = actlab.train("concat_relu2:steps=20", model="timm/test_vit", out="saved", **QUICK)
    assert result.setup["image_size"] == 64
    loaded, test = actlab.load("saved"), load_images("digits").test
    assert loaded.preprocess(test.pixels[:2]).shape == (2, 3, 64, 64)
    right = np.mean(np.array(loaded.predict(test.pixels), int) == test.labels)
    assert [100 * right] == pytest.approx(*scores(result).values(), abs=0.3)


def test_arms_share_weights_batches_and_dropout_and_global_generators_are_left_alone():
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    result = actlab.compare(["original", "relu", "silu"], model="own.py:Net", seeds=2, **QUICK)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    original, relu, silu = ([record.curve for record in row.records] for row in result.arms)
    assert original == relu != silu
    assert original[0] != original[1]
    assert min(scores(result)["original"]) > 50


def test_tuning_and_equal_time():
    arms = ["original:steps=10", "prelu:steps=10"]
    result = actlab.compare(arms, model="own.py:Net", seeds=1, tune=2, equal_time=True, **QUICK)
    assert all(set(row.records[0].tuned) == {"lr"} for row in result.arms)
    for row in result.equal_time_arms:
        assert len(row.records[0].curve) == max(1, round(10 * row.records[0].budget))
    assert len(result.equal_time_arms) == 2


def test_runs_are_reused_until_the_model_is_edited():
    def created():
        result = actlab.compare(["original:epochs=0.2"], model="own.py:Net", seeds=1, out="runs", **QUICK)
        assert len(result.arms[0].records[0].curve) == 18
        return result.arms[0].records[0].created

    first = created()
    assert created() == first
    Path("own.py").write_text(Path("own.py").read_text().replace("0.2", "0.3"))
    assert created() != first


def test_loading_your_own_model_runs_its_code_only_when_you_name_it():
    actlab.train("relu2", model="own.py:Net", out="saved", **QUICK)
    with pytest.raises(UsageError, match=r"model='file\.py:Net'"):
        actlab.load("saved")
    loaded, test = actlab.load("saved", model="own.py:Net"), load_images("digits").test
    assert np.mean(np.array(loaded.predict(test.pixels), int) == test.labels) > 0.5


def mlp(num_classes, image_size):
    layers = [nn.Linear(3 * image_size**2, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(16, num_classes))


def test_the_user_hears_once_of_stacked_squares_and_of_the_sites_and_the_time(capfd):
    with pytest.warns(SwapWarning) as caught:
        actlab.compare(["original:steps=3", "relu2:steps=3"], model=mlp, seeds=2, tune=2, **QUICK)
    assert [str(each.message)[:27] for each in caught] == ["relu2 in mlp: Squares stack"]
    said = capfd.readouterr().err
    assert said.count("Swapped 2 sites to relu2") == 1
    assert said.index("A run of 3 steps takes about") < said.index("[1/")


def test_include_chooses_sites():
    task = ImageModelTask(mlp, **QUICK)
    task.run(resolve("silu"), {"include": 4, "steps": 1}, Trial(0, "cpu"))
    model = task._last[1].engine.network.model
    assert (type(model[2]), type(model[4])) == (nn.ReLU, actlab.SiLU)


def test_a_diverged_run_is_diagnosed():
    with pytest.warns(SwapWarning):
        [record] = actlab.train("relu2:lr=1000,clip=0", model=mlp, out="saved", **QUICK).arms[0].records
    assert record.status == "diverged"
    assert record.diagnosis


def test_batch_norm_is_measured_with_the_final_weights():
    task = ImageModelTask("own.py:Net", **QUICK)
    task.run(resolve("original"), {"steps": 2}, Trial(0, "cpu"))
    network = task._last[1].engine.network
    maps = network.model.conv(network.normalise(torch.from_numpy(task.data.train.pixels[:160])))
    torch.testing.assert_close(network.model.norm.running_mean, maps.mean((0, 2, 3)))
    assert network.model.norm.momentum == 0.1


SHARED = mlp(10, 32)


def seeding(num_classes):
    torch.manual_seed(0)
    return mlp(num_classes, 32)


@pytest.mark.parametrize(
    ("arm", "model", "message"),
    [
        ("gelu", SHARED, "function or a class"),
        ("gelu", "", "Cannot read the model"),
        ("gelu", "own.py", "file.py:function"),
        ("gelu", lambda: SHARED, "same layers"),
        ("gelu", seeding, "same weights for every seed"),
        ("gelu", lambda classes: mlp(classes, 32), "given num_classes and image_size"),
        ("gelu", lambda: 3, "must return a torch.nn.Module"),
        ("gelu", lambda: mlp(7, 32), r"\(2, 10\), not \(2, 7\).*num_classes"),
        ("gelu", lambda: mlp(10, 28), r"\(2, 3, 32, 32\).*--image-size"),
        ("gelu", lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), "Nothing to swap"),
        ("swiglu", mlp, "Use 'silu'"),
        ("original:alternate", mlp, "changes no site"),
        ("gelu:skip", mlp, "Unknown option 'skip'"),
        ("gelu:exclude", mlp, "site names"),
        ("gelu:steps=2,epochs=1", mlp, "one of the two"),
        ("gelu:batch=5000", mlp, "more than the 1,400"),
    ],
)
def test_mistakes_are_named_before_any_run(arm, model, message):
    with pytest.raises(UsageError, match=message):
        actlab.compare([arm], model=model, seeds=1, **QUICK)


def test_mistakes_with_timm(monkeypatch):
    pytest.importorskip("timm")
    for options, message in [
        ({"model": "timm/convnext_ato"}, r"Did you mean 'convnext_atto'\? timm.list_models"),
        ({"model": "timm/hf-hub:timm/resnet18.a1_in1k"}, "Unknown timm model"),
        ({"model": "timm/resnet18.none"}, "no such tag"),
        ({"model": "timm/resnet18", "task": "text"}, "--task vision"),
        ({"model": "resnet18", "task": "vision"}, "timm/NAME"),
    ]:
        with pytest.raises(UsageError, match=message):
            actlab.compare(["gelu"], **options, **QUICK)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UsageError, match=r"pip install 'actlab\[timm\]'"):
        actlab.compare(["gelu"], model="timm/resnet18", **QUICK)


def test_a_concat_arm_that_does_not_fit_is_given_one_that_does():
    pytest.importorskip("timm")
    with pytest.raises(UsageError, match="As an arm") as refused:
        actlab.train("concat_relu", model="timm/test_resnet", image_size=32, **QUICK)
    arm = str(refused.value).split("'")[-2]
    result = actlab.train(f"{arm},steps=15", model="timm/test_resnet", image_size=32, **QUICK)
    assert result.arms[0].records[0].status == "finished"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("clip", [0.0, 0.05, 100.0])
def test_steps_equal_those_of_a_plain_loop(clip, device):
    def network():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 3), nn.SiLU(), nn.Flatten(), nn.Linear(16, 5)
        return nn.Sequential(*layers).to(device, memory_format=torch.channels_last)

    recipe, theirs = Recipe(lr=0.01, clip=clip, smoothing=0.1, weight_decay=0.5), network()
    engine = ModelEngine(network(), recipe, device, torch.float32)
    groups = [
        {"params": [p for p in theirs.parameters() if p.dim() > 1], "weight_decay": 0.5},
        {"params": [p for p in theirs.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), foreach=False)
    for number, rate in enumerate(schedule(recipe, 6), 1):
        images, labels = number * torch.randn(8, 3, 4, 4).to(device), torch.randint(5, (8,)).to(device)
        engine.step(Step((images, labels), rate))
        optimiser.zero_grad()
        F.cross_entropy(theirs(images), labels, label_smoothing=0.1).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), clip or torch.inf)
        for group in optimiser.param_groups:
            group["lr"] = float(rate)
        optimiser.step()
    torch.testing.assert_close(engine.network.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["own.py:Net", "timm/test_convnext", "timm/test_vit"])
def test_on_a_gpu_it_learns_without_a_warning_and_leaves_the_generator_alone(model):
    before = torch.cuda.get_rng_state()
    with warnings.catch_warnings(record=True, action="always") as caught:
        arms = ["original:steps=150", "relu2:steps=150"]
        result = actlab.compare(arms, model=model, seeds=1, **QUICK | {"device": "cuda:0"})
    assert not [each.message for each in caught if "actlab" in Path(each.filename).parts[-4:-1]]
    assert all(score > 40 for [score] in scores(result).values())
    assert torch.equal(before, torch.cuda.get_rng_state())


def test_the_command_line_with_its_default_preset_and_with_workers(capfd):
    def command(more):
        line = f"compare original:steps=5 silu:steps=5 --model own.py:Net --data digits --device cpu {more}"
        with pytest.raises(SystemExit) as stopped:
            main([*line.split(), "--seeds", "1"])
        assert not stopped.value.code
        return capfd.readouterr()

    assert "Net, digits, preset small" in command("--out here").out
    command("--out there --workers 2")
    here, there = (scores(actlab.report(folder)) for folder in ("here", "there"))
    assert here["silu:steps=5"] == pytest.approx(there["silu:steps=5"], abs=0.6)
