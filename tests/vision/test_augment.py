from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actlab.activations import resolve
from actlab.tasks.base import Trial
from actlab.tasks.vision.augment import jitter, move, sides, views
from actlab.tasks.vision.sampler import batches
from actlab.tasks.vision.trainer import VisionTrainer


@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(-2, 2), st.integers(0, 1)), min_size=1, max_size=4))
def test_a_move_is_a_crop_of_the_reflected_image(moves):
    pixels = np.random.default_rng(0).integers(256, size=(len(moves), 9, 9, 3), dtype=np.uint8)
    moved = move(torch.from_numpy(pixels), torch.tensor(moves)).numpy()
    for image, found, (down, right, mirrored) in zip(pixels, moved, moves, strict=True):
        crop = np.pad(image, [(2, 2), (2, 2), (0, 0)], "reflect")[2 + down :, 2 + right :][:9, :9]
        assert np.array_equal(found, crop[:, ::-1] if mirrored else crop)


def test_an_epoch_shows_each_image_once_and_mirrors_the_epoch_before(recipe):
    steps = list(islice(batches(torch.zeros(64), recipe, 0), 8))
    mirrored = []
    for epoch in (steps[:4], steps[4:]):
        indices, moves = (torch.cat(part) for part in zip(*epoch, strict=True))
        assert sorted(indices.tolist()) == list(range(64))
        assert moves[:, :2].unique().tolist() == [-2, -1, 0, 1, 2]
        mirrored.append(moves[indices.argsort(), 2])
    assert 16 < mirrored[0].sum() < 48
    assert torch.equal(mirrored[0], 1 - mirrored[1])


def test_the_six_views_have_the_published_weights(recipe):
    shifted = {(by, by, mirror): 0.125 for by in (-1, 1) for mirror in (0, 1)}
    assert dict(views(replace(recipe, views=6))) == {(0, 0, 0): 0.25, (0, 0, 1): 0.25, **shifted}


def test_without_flips_nothing_is_mirrored_in_training_or_in_the_test(recipe):
    recipe = replace(recipe, views=6, flip=False)
    assert not any(moves[:, 2].any() for _, moves in islice(batches(torch.zeros(32), recipe, 0), 4))
    assert dict(views(recipe)) == {(0, 0, 0): 0.5, (-1, -1, 0): 0.25, (1, 1, 0): 0.25}


@pytest.mark.parametrize(("whole", "stages"), [(32, (24, 28, 32)), (10, (9, 9, 10))])
def test_images_shrink_no_further_than_the_network_allows(whole, stages, recipe):
    assert sides(whole, replace(recipe, shrink=0.25)) == stages


def test_jitter_changes_contrast_about_mid_grey_and_brightness_in_64_levels():
    pixels = torch.tensor([28, 128, 228], dtype=torch.uint8).expand(3, 2, 2, 3)
    changed = jitter(pixels, torch.tensor([[0.1, 0.0, 0.5], [0.0, -0.25, 0.0]]))
    assert (changed == changed[:, :1, :1]).all()
    assert changed[:, 0, 0].tolist() == [[18, 128, 238], [12, 112, 212], [0, 128, 255]]


def test_each_image_draws_its_own_jitter_within_the_amount(digits):
    recipe, trial = replace(digits.recipe, jitter=0.1, batch=400), Trial(0, "cpu")
    engine = digits.make_engine(resolve("gelu"), recipe, "cpu")
    light = next(VisionTrainer(engine, recipe, digits.on_device(trial), trial).start()).batch[2]
    assert light.aminmax(dim=1).min.tolist() == pytest.approx([-0.1, -0.1], abs=0.01)
    assert light.aminmax(dim=1).max.tolist() == pytest.approx([0.1, 0.1], abs=0.01)
