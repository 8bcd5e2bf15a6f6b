import zipfile

import numpy as np
import pytest

from actlab import UsageError
from actlab.data.images import load_images
from actlab.data.images.formats import npz

Y = np.arange(6) % 3


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_SLICE_BYTES", 4 * 3072)  # Several slices, even for these few images.

    def load(*unnamed, **named):
        np.savez_compressed(tmp_path / "set.npz", *unnamed, **named)
        return load_images(tmp_path / "set.npz")

    return load


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_train Y_train X_val Y_val",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "xtrain ytrain xtest ytest",
        "Xtrain Ytrain Xvalid Yvalid",
        "trainx trainy testx testy",
        "train train_labels test test_labels",
        "data target test_data test_target",
        "arr_0 arr_1 arr_2 arr_3",
        "arr_0 arr_2 arr_1 arr_3",
    ],
)
def test_key_names(load, noise, contents, keys):
    values = noise(6), Y, noise(3), Y[:3]
    data = load(**dict(sorted(zip(keys.split(), values, strict=True))))
    assert contents(data.train.pixels, data.train.labels) == contents(*values[:2])
    assert contents(data.test.pixels, data.test.labels) == contents(*values[2:])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[..., 0],
        lambda x: x[..., :1],
        lambda x: x[..., 0].reshape(6, -1),
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x.transpose(0, 3, 1, 2)[:, :1],
        lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], -1),
        np.asfortranarray,
        lambda x: x.astype(">i8"),
        lambda x: x.astype(np.float32),
        lambda x: x / 255,
        lambda x: (x / 255).astype(np.float16),
        lambda x: x / 127.5 - 1,
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x.astype(np.uint16) * 256,
    ],
)
def test_layouts_and_scales(load, noise, contents, change):
    grey = noise(6)[..., :1].repeat(3, -1)
    data = load(images=change(grey), labels=Y)
    assert contents(data.train.pixels, data.train.labels) == contents(grey, Y)
    assert data.notes == ()


def test_standardised_pixels_are_stretched_with_a_note(load, noise, contents):
    images = noise(6)
    data = load((images - 120.0) / 60, Y)
    assert contents(data.train.pixels, data.train.labels) == contents(images, Y)
    assert data.notes == ("Pixel values from -2 to 2.25 are scaled to 0 to 255.",)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (Y[:, None], "0 1 2"),
        (np.eye(3)[Y], "0 1 2"),
        (Y * 5.0 + 1, "1 6 11"),
        (Y - 1, "-1 0 1"),
        (np.array(["a", "b", "c"])[Y], "a b c"),
        (np.array([b"a", b"b", b"c"])[Y], "a b c"),
    ],
)
def test_label_forms(load, noise, contents, labels, classes):
    images = noise(6)
    data = load(x=images, y=labels)
    assert data.classes == tuple(classes.split())
    assert contents(data.train.pixels, data.train.labels) == contents(images, Y)


def test_class_names(load, noise):
    assert load(x=noise(6), y=Y, class_names=["z", "a", "m"]).classes == ("z", "a", "m")
    assert load(x=noise(6), y=Y, names=list("abcdef")).classes == ("0", "1", "2")
    assert "pickled" in load(x=noise(6), y=Y, classes=np.array(["z", "a", "m"], object)).notes[0]


def test_a_file_for_each_part(tmp_path, noise):
    np.savez(tmp_path / "train.npz", x=noise(6, 28), y=Y)
    np.savez(tmp_path / "test.npz", x=noise(3, 28), y=Y[:3])
    data = load_images(tmp_path)
    assert (data.train.pixels.shape, len(data.test)) == ((6, 32, 32, 3), 3)


def test_bad_arrays(load, noise):
    x = noise(6)
    for stored, message in [
        ({"x": x.astype(object), "y": Y}, "pickled objects"),
        ({"x": x, "y": Y.astype(object)}, "pickled objects"),
        ({"foo": x, "bar": Y}, "among 'foo', 'bar'"),
        ({}, "Cannot find"),
        ({"x": x[:0], "y": Y[:0]}, "no images"),
        ({"x": x, "y": Y * 0}, "only the class '0'"),
        ({"x": x, "y": Y[:5]}, "5 labels"),
        ({"x": x, "y": Y / 2}, "whole numbers"),
        ({"x": x, "y": np.ones((6, 3))}, "not one-hot"),
        ({"x": x.reshape(6, -1), "y": Y}, "Reshape it"),
        ({"x": x * np.nan, "y": Y}, "NaN"),
        ({"x": x, "y": Y, "x_test": x / 255, "y_test": Y}, "Scale them alike"),
        ({"x": x / 255, "y": Y, "x_test": x / 127.5 - 1, "y_test": Y}, "Scale them alike"),
        ({"x": x, "x_train": x, "y": Y}, "Cannot choose"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(**stored)


def test_the_limit_is_read_from_the_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for key, shape in (("x", (3_000_000, 32, 32, 3)), ("y", (3_000_000,))):
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "|u1", "fortran_order": False, "shape": shape}
                )
    with pytest.raises(UsageError, match="more than 2,000,000 images"):
        load_images(tmp_path / "huge.npz")


def test_a_cut_file(tmp_path, noise):
    path = tmp_path / "set.npz"
    np.savez(path, x=noise(6), y=Y)
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(UsageError, match="Save or copy it again"):
        load_images(path)
