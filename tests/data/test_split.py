import subprocess
import sys
from hashlib import md5

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab import UsageError
from actlab.data.images import Images, ImageSet, load_images, split


def numbered(sizes, test=None):
    """A set whose images hold their own number."""
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    pixels = np.arange(len(labels), dtype="<u4").view(np.uint8).reshape(-1, 1, 1, 4)
    return ImageSet("set", tuple(map(str, range(len(sizes)))), Images(pixels, labels), test, "", False)


def ids(images):
    return set(images.pixels.view("<u4").ravel().tolist())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(-5, 2**70), st.integers(0, 99))
def test_no_split_leaks_and_sizes_ignore_the_seed(sizes, seed, other):
    data = numbered([5, *sizes])
    train, test = split(data, seed, "test")
    tuned_on, validation = split(data, seed, "validation")
    assert ids(train) | ids(test) == ids(data.train)
    assert not ids(train) & ids(test)
    assert ids(tuned_on) == ids(train) - ids(validation)
    assert set(tuned_on.labels) == set(data.train.labels)
    other_test = split(data, other, "test")[1]
    assert not ids(validation) & ids(other_test)
    assert ids(validation) == ids(split(data, other, "validation")[1])
    assert sorted(test.labels) == sorted(other_test.labels)


def test_a_drawn_test_is_a_stratified_fifth_that_follows_the_seed():
    data = numbered([100, 50, 10])
    test = split(data, 0, "test")[1]
    assert np.bincount(test.labels).tolist() == [20, 10, 2]
    assert ids(test) == ids(split(data, 0, "test")[1]) != ids(split(data, 1, "test")[1])


def test_held_out_parts_stop_growing():
    data = numbered([50_000, 50_000])
    assert [len(split(data, 0, which)[1]) for which in ("test", "validation")] == [10_000, 5_000]


def test_a_limit_is_stratified_and_fixed():
    data = numbered([600, 300, 2], test=numbered([1, 1, 1]).train)
    train, test = split(data, 0, "test", limit=91)
    assert test is data.test
    assert np.bincount(train.labels).tolist() == [60, 30, 1]
    assert ids(train) == ids(split(data, 7, "test", limit=91)[0])
    assert len(split(data, 0, "test", limit=10_000)[0]) == 902


def test_a_copy_of_a_validation_image_is_not_tuned_on():
    data = numbered([10, 10], test=numbered([1, 1]).train)
    data.train.pixels[np.flatnonzero(data.train.labels == 0)[5:]] = 99
    train, validation = split(data, 0, "validation")
    assert (len(train), len(validation)) == (13, 4)
    assert not ids(train) & ids(validation)


def test_too_few_images_to_hold_out():
    with pytest.raises(UsageError, match="too few images"):
        split(numbered([2, 2]), 0, "validation")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.permutations(range(12)))
def test_the_order_depends_on_content_alone(shuffle):
    pixels = (np.arange(12, dtype=np.uint8) // 2).reshape(12, 1, 1, 1)
    labels = np.arange(12)
    ordered = Images(pixels[shuffle], labels[shuffle]).sort()
    assert ordered.labels.tolist() == Images(pixels.copy(), labels.copy()).sort().labels.tolist()
    assert ordered.pixels.ravel().tolist() == (ordered.labels // 2).tolist()


def test_the_digits_never_change():
    """Stored results are keyed by the fingerprint, and their scores depend on the order."""
    data = load_images("digits")
    assert (data.train.pixels.shape, len(data.test), data.builtin) == ((1400, 32, 32, 3), 397, True)
    assert data.fingerprint == "70b26f9f9a41664d"
    assert md5(split(data, 0, "validation")[1].pixels).hexdigest() == "400e09fa4aa8efe3cff61ceb62daa96a"
    assert load_images("digits", 16).test.pixels.shape == (397, 16, 16, 3)


def test_the_digits_need_no_heavy_import():
    code = (
        "import sys; from actlab.data.images import load_images; load_images('digits');"
        "print(*{'torch', 'sklearn', 'pyarrow', 'requests'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
