import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import actlab
from actlab.activations import resolve
from actlab.errors import UsageError
from actlab.tasks.base import Trial
from actlab.tasks.trainer import Diverged
from actlab.tasks.vision.engine import VisionEngine
from actlab.tasks.vision.recipe import PRESETS, check_options, fit
from actlab.tasks.vision.task import VisionTask
from actlab.tasks.vision.trainer import VisionTrainer, accuracy


def run(task, name, seed=0, budget=1.0, **options):
    trial = Trial(seed, "cpu", budget=budget)
    return task.run(resolve(name), options, trial), trial.curve


def test_a_seed_gives_one_score_whatever_ran_before(digits):
    state = torch.get_rng_state()
    first, curve = run(digits, "gelu", epochs=0.5)
    _, other_curve = run(digits, "gelu", seed=1, epochs=0.5)
    again, same_curve = run(digits, "gelu", epochs=0.5)
    fresh, _ = run(pickle.loads(pickle.dumps(digits)), "gelu", epochs=0.5)
    assert first.score == again.score == fresh.score > 30
    assert curve == same_curve != other_curve
    assert torch.equal(torch.get_rng_state(), state)


def test_a_budget_scales_the_steps(digits):
    assert len(run(digits, "gelu", budget=0.5, epochs=1)[1]) == 7


def test_a_collapsed_run_stops_early(digits):
    outcome, curve = run(digits, "relu2", skip=True)
    assert outcome.score is None
    assert "constant prediction" in outcome.reason
    assert len(curve) < 30


def test_a_non_finite_run_stops_at_once_and_the_next_is_unharmed(digits):
    actlab.activation(name="root")(lambda x: x.sqrt())
    outcome, curve = run(digits, "root")
    assert (outcome.score, outcome.reason, curve) == (None, "non-finite loss at step 1", [])
    assert run(digits, "gelu", epochs=0.5)[0].score > 30


def test_a_summed_loss_past_the_range_of_fp16_stays_finite(recipe, start):
    engine = VisionEngine(resolve("gelu"), recipe, 10, "cpu", torch.float16)
    pixels, moves, labels = start(engine).batch
    engine.network.head.register_forward_hook(lambda *call: call[2] * 0 + torch.arange(10).half() * 5000)
    loss, _ = engine.loss(engine.logits(pixels, moves), labels)
    assert 65504 < loss < float("inf")


def test_a_constant_guess_is_divergence_but_a_right_one_on_lopsided_data_is_not():
    labels = (torch.arange(1000) < 5).long()
    assert accuracy(torch.eye(2)[labels], labels) == 100
    with pytest.raises(Diverged, match="constant"):
        accuracy(torch.eye(2)[labels * 0], labels)
    with pytest.raises(Diverged, match="non-finite"):
        accuracy(torch.full((1000, 2), float("nan")), labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skipp": True}, "Did you mean 'skip'"),
        ({"lr": "fast"}, "takes a number"),
        ({"lr": True}, "takes a number"),
        ({"epochs": float("nan")}, "takes a number"),
        ({"batch": 2.5}, "whole number"),
        ({"skip": "maybe"}, "is a switch"),
        ({"views": 5}, "1, 2"),
        ({"sites": 29}, "from 1 to 8"),
        ({"sites": 22}, "different digits"),
        ({"sites": 0}, "from 1 to 8"),
        ({"sites": True}, "from 1 to 8"),
        ({"sites": 35, "alternate": True}, "one of the two"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        check_options(options)


def test_an_arm_that_does_not_fit_is_refused(digits):
    with pytest.raises(UsageError, match="even"):
        digits.configure(resolve("concat_relu2"), {"width1": 15})
    with pytest.raises(UsageError, match="1,400 training images"):
        digits.configure(resolve("gelu"), {"batch": 5000})
    with pytest.raises(UsageError, match="focus begins after 3 epochs"):
        digits.configure(resolve("gelu"), {"focus": 0.5})
    with pytest.raises(UsageError, match="while shrink is 0"):
        digits.configure(resolve("gelu"), {"shrink_until": 0.5})


def test_a_preset_changes_only_for_data_that_needs_it_and_says_how():
    reference = PRESETS["reference"]
    assert fit(reference, 50_000, safe_eps=False) == (reference, [])
    fitted, notes = fit(reference, 300, safe_eps=True)
    assert fitted == replace(reference, batch=100, epochs=67, whiten_epochs=3 * 67 / 8, norm_eps=1e-4)
    assert len(notes) == 3


def test_a_preset_learns_a_small_grey_set_of_a_hundred_classes(tmp_path):
    rng = np.random.default_rng(0)
    patterns = rng.integers(64, 192, size=(100, 4, 4)).repeat(4, axis=1).repeat(4, axis=2)
    labels = np.arange(500) % 100
    images = (patterns[labels] + rng.normal(0, 10, (500, 16, 16))).astype(np.uint8)
    np.savez(
        tmp_path / "set.npz",
        x_train=images[:300],
        y_train=labels[:300],
        x_test=images[300:],
        y_test=labels[300:],
    )
    assert run(VisionTask(tmp_path / "set.npz", image_size=16, flip=False), "gelu")[0].score > 50


def test_only_a_diverged_run_is_replayed_and_diagnosed(digits):
    lost, healthy = Trial(0, "cpu", diagnose=True), Trial(0, "cpu", diagnose=True)
    found = digits.run(resolve("relu2"), {}, lost).diagnosis
    assert found["diagnosis"]["kind"] == "explosion"
    assert "Squares are stacked" in found["text"]
    assert len(found["sites"]) == len(found["scale"]) == 7
    assert [step for step, _ in lost.curve] == found["steps"]
    assert digits.run(resolve("gelu"), {"epochs": 0.5}, healthy).diagnosis is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_grey_images_train_in_half_precision(dtype, monkeypatch):
    # Products in fp32 and results rounded, as hardware with these types does it; emulating them is slow.
    conv2d = torch.nn.functional.conv2d
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda x, w, **more: conv2d(x.float(), w.float(), **more).to(x.dtype)
    )
    task = VisionTask("digits")
    task.dtype = dtype
    assert run(task, "gelu", epochs=1)[0].score > 85
    assert run(task, "relu2")[0].score is None


def test_the_fast_preset_learns_at_the_smallest_image_size():
    task = VisionTask("digits", "fast", image_size=9)
    assert task.run(resolve("gelu"), {"epochs": 2, "batch": 100}, Trial(0, "cpu")).score > 80


def test_site_8_needs_the_third_convolution(digits):
    with pytest.raises(UsageError, match="Add deep"):
        digits.recipe_for(resolve("relu2"), {"sites": 28})


def test_further_views_go_only_to_the_least_certain_images(digits):
    trial, recipe = Trial(0, "cpu"), replace(digits.recipe, views=3, epochs=1.0)
    trainer = VisionTrainer(
        digits.make_engine(resolve("gelu"), recipe, "cpu"), recipe, digits.on_device(trial), trial
    )
    trainer.run()
    one, some, every = (
        replace(trainer, recipe=replace(recipe, **options)).test_logits()
        for options in ({"views": 1}, {"views_share": 0.25}, {})
    )
    again = (some != one / 2).any(1)
    margins = -one.topk(2).values.diff()[:, 0]
    assert again.sum() == round(len(one) / 4)
    assert margins[again].max() <= margins[~again].min()
    torch.testing.assert_close(some[again], every[again])


@pytest.mark.parametrize(
    ("name", "options"),
    [("concat_relu2", {}), ("relu2", {"skip": True, "deep": True}), ("gelu", {"width3": 48, "jitter": 0.1})],
)
def test_the_arms_of_a_seed_share_their_batches_and_their_starting_weights(name, options, digits):
    def draws(name, options, seed=3):
        trial, recipe = Trial(seed, "cpu"), digits.recipe_for(resolve(name), options)
        engine = digits.make_engine(resolve(name), recipe, "cpu")
        steps = VisionTrainer(engine, recipe, digits.on_device(trial), trial).start()
        return (
            [step.batch[:2] for step in steps],
            engine.network.group2.conv1.weight,
            engine.network.whiten.bias,
        )

    (batches, *weights), (plain_batches, *plain_weights) = draws(name, options), draws("gelu", {})
    torch.testing.assert_close(batches, plain_batches, rtol=0, atol=0)
    assert all(
        torch.equal(ours, plain[: len(ours)]) for ours, plain in zip(weights, plain_weights, strict=True)
    )
    assert not torch.equal(draws("gelu", {}, seed=4)[1], plain_weights[0])
