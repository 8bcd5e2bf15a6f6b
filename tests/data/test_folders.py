import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from actlab import UsageError
from actlab.data.images import limits, load_images, pixels, read_image


def test_images_keep_their_class(fill, contents):
    root = fill("dog", "<b>x", "=1+1", "猫/nested")
    data = load_images(root)
    assert (data.name, data.classes) == ("set", ("<b>x", "=1+1", "dog", "猫"))
    assert (data.test, data.builtin, data.notes) == (None, False, ())
    files = [(file, n) for n, name in enumerate(data.classes) for file in (root / name).rglob("*.png")]
    expected = contents([read_image(file, 32) for file, _ in files], [n for _, n in files])
    assert contents(data.train.pixels, data.train.labels) == expected


def test_clutter_and_file_names_change_nothing(fill):
    root = fill("train/a", "train/b", "test/a", "test/b")
    clean = load_images(root)
    fill(
        ".ipynb_checkpoints", "train/.git", "train/a/.ipynb_checkpoints", "__MACOSX/train/a", "train/a/@eaDir"
    )
    for name in ["Thumbs.db", "notes.txt", "._0.png", ".DS_Store", "labels.npz", "metadata.parquet"]:
        for folder in (root, root / "train", root / "train/a"):
            (folder / name).write_text("clutter")
    (root / "train/a/0.png").rename(root / "train/a/B.JPEG")
    (root / "train/a/loop").symlink_to(root)
    (root / "test").rename(root / "Testing")
    untidy = load_images(root)
    assert (untidy.fingerprint, untidy.classes, untidy.notes) == (clean.fingerprint, ("a", "b"), ())


def test_mixed_sizes_on_threads(fill, noise):
    root = fill("a", "b")
    for number in range(40):
        Image.fromarray(noise(1, 90 + number)[0, :70]).save(root / f"a/large{number}.png")
    data = load_images(root, 48)
    assert data.train.pixels.shape == (46, 48, 48, 3)
    assert {p.tobytes() for p in data.train.pixels} == {
        read_image(f, 48).tobytes() for f in root.rglob("*.png")
    }


def test_every_damaged_image_is_named(fill, noise):
    root = fill("a", "b")
    Image.fromarray(noise(1, 256)[0]).save(root / "a/cut.jpg")
    (root / "a/cut.jpg").write_bytes((root / "a/cut.jpg").read_bytes()[:9000])
    (root / "b/page.png").write_text("<html>")
    (root / "b/gone.png").symlink_to(root / "nowhere")
    with pytest.raises(UsageError, match=r"(?s)3 images.*cut\.jpg.*truncated.*gone\.png.*page\.png"):
        load_images(root)


def test_labels_are_matched_by_name(fill):
    data = load_images(fill("train/a", "train/b", "train/caf\u00e9", "test/cafe\u0301"))
    assert data.test.labels.tolist() == [2, 2, 2]
    assert data.notes == ("'test/' has no image of 'a', 'b': trained on, but not scored.",)


@pytest.mark.parametrize(
    ("folders", "classes", "test", "note"),
    [
        ("10 2 1", ("1", "2", "10"), 0, ""),
        ("train/a train/b", ("a", "b"), 0, ""),
        ("train/a train/b val/a val/b", ("a", "b"), 6, "'val/' serves as the test"),
        ("train/a train/b valid/a test/a test/b", ("a", "b"), 6, "'valid/' is not used"),
        ("train/a train/b test", ("a", "b"), 0, "Skipped 3 images outside"),
        ("train/a train/b test val/a val/b", ("a", "b"), 6, "Skipped 3 images outside"),
        ("zip/zip/a zip/zip/b", ("a", "b"), 0, ""),
        ("s_train/s_train/a s_train/s_train/b s_test/s_test/a s_pred", ("a", "b"), 3, "s_pred"),
        ("bus train test_tube", ("bus", "test_tube", "train"), 0, ""),
        ("train/bus train/train test/bus test/train", ("bus", "train"), 6, ""),
        ("train/a/images train/b/images test/a/images", ("a", "b"), 3, "no image of 'b'"),
        ("train/a train/b test/unknown", ("a", "b"), 0, "Skipped 3 images outside"),
        ("a/images b/images", ("a", "b"), 0, ""),
        (". a b", ("a", "b"), 0, "Skipped 3 images outside"),
    ],
)
def test_layouts(fill, folders, classes, test, note):
    data = load_images(fill(*folders.split()))
    assert (data.classes, len(data.train), len(data.test or ())) == (classes, 3 * len(classes), test)
    assert note in " ".join(data.notes) if note else not data.notes


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (".", "not in class folders"),
        ("a", "not in class folders .two or more., and no table"),
        (
            "学習/cat 学習/dog テスト/cat テスト/dog",
            "classes .* are 'テスト', '学習', or 'cat', 'dog' one level",
        ),
        ("x/x/cat x/x/dog y/y/Cat", "one level down"),
        ("lernen/cat lernen/dog prüfen", "one level down"),
        ("1/a 1/b 2/a 2/b 3/a 3/b 4/a 4/b", "one level down"),
        ("train_images test_images", "no table that labels"),
        ("train test1 extra", "no table that labels"),
        ("train test", "no train/ folder with class folders"),
        ("test/a test/b val/a val/b", "no train/ folder"),
        ("train/cat train/dog test/Cat", "lacks: 'Cat'. Did you mean 'cat'"),
        ("a/train a/test b/train b/test", "its own training and test folders"),
        ("train/a train/b bus car", "training part or a class"),
        ("toy_train/a test_tube/a car/a", "training part or a class"),
        ("train/a train/b test_1/a test_2/a", "several test folders"),
    ],
)
def test_unclear_layouts_are_refused(fill, folders, message):
    with pytest.raises(UsageError, match=message):
        load_images(fill(*folders.split()))


@pytest.mark.parametrize(
    "folders", ["a/x a/y b/v b/w", "train/a/day train/a/night train/b/day train/b/night"]
)
def test_folders_inside_classes(fill, folders):
    data = load_images(fill(*folders.split()))
    assert (data.classes, len(data.train)) == (("a", "b"), 12)


def test_what_is_skipped_is_noted(fill):
    root = fill("a", "b")
    (root / "empty").mkdir()
    (root / "a/photo.HEIC").touch()
    assert load_images(root).notes == (
        "Not classes, since they hold no images: 'empty'.",
        "Skipped 1 file of a type that is not read: 'a/photo.HEIC'.",
    )


def test_a_copy_cannot_straddle_a_drawn_split(fill):
    root = fill("a", "b")
    clean = load_images(root)
    shutil.copy(root / "a/0.png", root / "a/0 (copy).png")
    data = load_images(root)
    assert data.fingerprint == clean.fingerprint
    assert "1 duplicate image" in data.notes[0]


def test_a_copy_of_a_test_image_is_not_trained_on(fill):
    root = fill("train/a", "train/b", "test/a", "test/b")
    clean = load_images(root)
    shutil.copy(root / "test/a/0.png", root / "train/a/leak.png")
    Image.open(root / "test/a/1.png").save(root / "train/b/leak.bmp")
    data = load_images(root)
    assert data.fingerprint == clean.fingerprint
    assert data.notes == ("Left out 2 training images that the test also holds.",)
    shutil.copytree(root / "train/a", root / "test/a/all")
    with pytest.raises(UsageError, match="Every training image of 'a' is also in 'test/'"):
        load_images(root)


def test_an_image_in_two_classes_cannot_straddle_a_drawn_split(fill):
    root = fill("a", "b")
    shutil.copy(root / "a/1.png", root / "b/clash.png")
    data = load_images(root)
    assert np.bincount(data.train.labels).tolist() == [2, 3]
    assert data.notes == ("1 image can be found in more than one class: left out.",)


def test_twelve_bit_images_are_noted(tmp_path, noise):
    for name, image in zip("aabb", noise(4), strict=True):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0].astype(np.uint16) * 16).save(tmp_path / name / f"{image.sum()}.png")
    assert "nearly black" in load_images(tmp_path).notes[0]


def test_the_fingerprint_follows_pixels_and_labels(fill):
    root = fill("a", "b")
    first = load_images(root).fingerprint
    (root / "a/0.png").rename(root / "b/moved.png")
    second = load_images(root).fingerprint
    assert len({first, second, load_images(fill("a", count=2)).fingerprint}) == 3


def test_limits_come_before_decoding(fill, monkeypatch):
    root = fill("a", "b")
    monkeypatch.setattr(pixels, "read_image", lambda *_: pytest.fail("decoded"))
    monkeypatch.setattr(limits, "MOST_BYTES", 6 * 3 * 20 * 20)
    with pytest.raises(UsageError, match="--image-size 20 or less"):
        load_images(root)
    monkeypatch.setattr(limits, "MOST_IMAGES", 5)
    with pytest.raises(UsageError, match="more than 5 images"):
        load_images(root, 9)


def test_names_and_paths(fill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill("a", "b").rename("digits")
    assert "./digits" in load_images("digits").notes[0]
    assert load_images("./digits").name == load_images(Path("digits")).name == "digits (local)"
    Path("nothing").mkdir()
    Path("set.7z").touch()
    for source, message in {
        "cifar-10": "Did you mean 'cifar10'",
        "nothin": "Did you mean 'nothing'",
        "nothing": "Found no images",
        "set.7z": "Unpack it",
        "": "empty",
    }.items():
        with pytest.raises(UsageError, match=message):
            load_images(source)
    with pytest.raises(UsageError, match="from 9 to 512"):
        load_images("digits", 0)


def test_a_stray_space_does_not_make_a_class(fill):
    with pytest.raises(UsageError, match="'cat' and ' cat', which differ only by spaces"):
        load_images(fill("cat", " cat", "dog"))


@pytest.mark.parametrize("source", ["books/a.txt", "books", "stdlib"])
def test_text_is_pointed_to_its_task(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "books").mkdir()
    (tmp_path / "books" / "a.txt").write_text("To be")
    with pytest.raises(UsageError, match="add --task text"):
        load_images(source)
