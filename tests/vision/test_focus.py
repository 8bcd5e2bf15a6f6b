from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab.activations import resolve
from actlab.tasks.base import Trial
from actlab.tasks.vision import trainer
from actlab.tasks.vision.recipe import PRESETS
from actlab.tasks.vision.sampler import batches


def draw(losses, steps, **options):
    drawn = batches(losses, replace(PRESETS["tiny"], **options), 0)
    return list(islice(drawn, steps))


def test_after_three_whole_passes_the_easiest_images_are_left_out_by_the_share_focus():
    losses = torch.rand(400, generator=torch.Generator().manual_seed(1))
    used = torch.cat([indices for indices, _ in draw(losses, 2000, batch=10, focus=0.6)])
    assert used[:1200].bincount().eq(3).all()
    counts = used[1200:].bincount()[losses.argsort()].float()
    easy, hard = counts[:100], counts[-90:]
    assert (easy.mean() / hard.mean()).item() == pytest.approx(0.4, abs=0.02)
    assert easy.max() - easy.min() <= 2


@settings(max_examples=25)
@given(images=st.integers(8, 60), batch=st.integers(2, 8), focus=st.floats(0.01, 0.9))
def test_batches_are_full_and_no_image_is_dropped_for_good(images, batch, focus):
    steps = draw(torch.arange(images).float(), 30 * images // batch, batch=batch, focus=focus)
    assert all(len(indices.unique()) == len(moves) == batch for indices, moves in steps)
    assert len(torch.cat([indices for indices, _ in steps[3 * images // batch :]]).unique()) == images


def test_an_image_that_is_left_out_still_turns_over_at_each_use():
    indices, moves = map(torch.cat, zip(*draw(torch.arange(40.0), 100, batch=4, focus=0.8), strict=True))
    assert all(moves[indices == image, 2].diff().abs().eq(1).all() for image in range(40))


def test_a_run_dwells_on_the_images_that_it_gets_wrong(digits, monkeypatch):
    used = []

    def spy(*arguments):
        for indices, moves in batches(*arguments):
            used.append(indices)
            yield indices, moves

    data = digits.on_device(Trial(0, "cpu"))
    labels = data.labels.clone()
    labels[:50] = (labels[:50] + 1) % 10
    monkeypatch.setattr(trainer, "batches", spy)
    recipe = digits.recipe_for(resolve("gelu"), {"focus": 0.8, "epochs": 5})
    engine = digits.make_engine(resolve("gelu"), recipe, "cpu")
    trainer.VisionTrainer(engine, recipe, replace(data, labels=labels), Trial(0, "cpu")).train()
    counts = torch.cat(used[42:]).bincount(minlength=len(labels)).float()
    assert counts[:50].mean() > 1.4 * counts[50:].mean()
