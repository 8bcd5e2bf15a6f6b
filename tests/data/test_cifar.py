import pickle
import struct
import tarfile
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from actlab import UsageError
from actlab.data.images import builtin, load_images
from actlab.data.images.formats import pickles

BATCHES = {
    "cifar10": [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"],
    "cifar100": ["train", "test"],
}


class Python2Pickler(pickle._Pickler):
    """Writes bytes as Python 2 wrote its strings, which is how CIFAR's own pickles hold pixels and keys."""

    def save_string(self, value):
        raw = value.encode() if isinstance(value, str) else value
        self.write(b"U" + bytes([len(raw)]) if len(raw) < 256 else b"T" + struct.pack("<i", len(raw)))
        self.write(raw)
        self.memoize(value)

    dispatch = pickle._Pickler.dispatch | {bytes: save_string, str: save_string}


def python2(value):
    file = BytesIO()
    Python2Pickler(file, 2).dump(value)
    return file.getvalue()


@pytest.fixture(params=BATCHES)
def name(request):
    return request.param


@pytest.fixture
def parts(name, noise):
    classes = len(builtin.CLASSES[name])
    return {"train": (noise(100), np.arange(100) % classes), "test": (noise(100), np.arange(100) % classes)}


def batches(name, parts, folder, pickled=False):
    folder.mkdir(parents=True)
    count = len(BATCHES[name]) - 1
    pieces = [*zip(*(np.split(array, count) for array in parts["train"]), strict=True), parts["test"]]
    fine = "" if name == "cifar10" else "fine_"
    for file, (images, labels) in zip(BATCHES[name], pieces, strict=True):
        rows = images.transpose(0, 3, 1, 2).reshape(-1, 3072)
        if pickled:
            batch = {"coarse_labels": [0] * len(rows), f"{fine}labels": labels.tolist(), "data": rows}
            (folder / file).write_bytes(python2(batch | {"filenames": ["data"] * len(rows)}))
        else:
            coarse = [labels // 5] if fine else []
            np.column_stack([*coarse, labels, rows]).astype(np.uint8).tofile(folder / f"{file}.bin")
    if pickled:
        names = python2({f"{fine}label_names": list(builtin.CLASSES[name])})
        (folder / ("meta" if fine else "batches.meta")).write_bytes(names)
    else:
        text = "\ufeff" + "\r\n".join(builtin.CLASSES[name]) + "\r\n\r\n"
        (folder / ("fine_label_names.txt" if fine else "batches.meta.txt")).write_bytes(text.encode())
    return folder


def archived(folder, name):
    with tarfile.open(folder.with_name(name), "w:gz", compresslevel=1) as archive:
        archive.add(folder, folder.name)
    return folder.with_name(name)


def png(image):
    file = BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def every_form(name, parts, root):
    binary = batches(name, parts, root / "binary")
    pickled = batches(name, parts, root / "data" / f"cifar-{name[5:]}-py", pickled=True)
    hub = root / "hub/snapshots/0b27/plain_text"
    hub.mkdir(parents=True)
    for part, (images, labels) in parts.items():
        cells = [{"bytes": png(image), "path": None} for image in images[::-1]]
        columns = (
            {"label": labels[::-1]}
            if name == "cifar10"
            else {"coarse_label": labels, "fine_label": labels[::-1]}
        )
        pq.write_table(pa.table({"img": cells, **columns}), hub / f"{part}-00000-of-00001.parquet")
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            folder = root / "folders" / part / builtin.CLASSES[name][label]
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.png").write_bytes(png(image))
    archives = [archived(binary, "copy.tgz"), archived(pickled, f"cifar-{name[5:]}-python.tar.gz")]
    return [binary, pickled, *archives, root / "data", hub, root / "hub", root / "folders"]


def test_every_form_is_the_same_set(name, parts, tmp_path, monkeypatch, contents):
    forms = every_form(name, parts, tmp_path)
    first = load_images(forms[0])
    assert (first.builtin, first.classes) == (False, builtin.CLASSES[name])
    assert contents(first.train.pixels, first.train.labels) == contents(*parts["train"])
    assert contents(first.test.pixels, first.test.labels) == contents(*parts["test"])
    larger = load_images(forms[0], 40)

    # A small stand-in is given the real set's place.
    monkeypatch.setattr(builtin, "CIFAR_COUNTS", (100, 100))
    if name == "cifar10":
        monkeypatch.setitem(builtin.FINGERPRINTS, first.fingerprint, name)
    else:
        means = [images.mean(axis=(0, 1, 2)) / 255 for images, _ in parts.values()]
        monkeypatch.setattr(builtin, "CIFAR100_MEANS", means)
    for form in forms:
        for size, expected in ((None, first), (40, larger)):
            data = load_images(form, size)
            assert (data.name, data.builtin, data.classes) == (name, True, builtin.CLASSES[name]), form
            assert data.fingerprint == expected.fingerprint
            assert np.array_equal(data.train.pixels, expected.train.pixels)
            assert np.array_equal(data.test.labels, expected.test.labels)

    parts["train"][0][0] //= 2
    altered = load_images(batches(name, parts, tmp_path / name))
    assert (altered.name, altered.builtin) == (f"{name} (local)", False)
    assert "differ from them" in altered.notes[0]


@pytest.mark.parametrize("pickled", [False, True])
def test_a_cut_or_missing_batch_is_named(name, parts, tmp_path, pickled):
    folder = batches(name, parts, tmp_path / "cifar", pickled)
    file = folder / (BATCHES[name][0] + ("" if pickled else ".bin"))
    with pytest.raises(UsageError, match="Give its folder"):
        load_images(file)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UsageError, match=f"{file.name}' is not a whole CIFAR batch"):
        load_images(folder)
    file.unlink()
    with pytest.raises(UsageError, match=f"lacks '{file.name}'"):
        load_images(folder)


def test_a_damaged_archive_is_named(name, parts, tmp_path):
    path = archived(batches(name, parts, tmp_path / "cifar"), "cifar.tar.gz")
    whole = path.read_bytes()
    for content in (whole[:50_000], b"<html>", whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]):
        path.write_bytes(content)
        with pytest.raises(UsageError, match="Download it again"):
            load_images(path)


def test_a_root_with_two_sets_is_refused(noise, fill):
    parts = {part: (noise(10), np.arange(10)) for part in ("train", "test")}
    root = fill(".", count=1)
    batches("cifar10", parts, root / "cifar-10-batches-py", pickled=True)
    batches("cifar100", parts, root / "cifar-100-python", pickled=True)
    with pytest.raises(UsageError, match="several data sets"):
        load_images(root)
    with pytest.raises(UsageError, match="and folders of images"):
        load_images(fill("a", "b"))


def test_a_pickle_is_never_run(noise, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    parts = {part: (noise(10), np.arange(10)) for part in ("train", "test")}
    folder = batches("cifar10", parts, tmp_path / "cifar", pickled=True)
    (folder / "test_batch").write_bytes(pickle.dumps({"data": Touch(), "labels": [0]}))
    with pytest.raises(UsageError, match="test_batch"):
        load_images(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", ["python2", 2, 3, 4, 5])
@pytest.mark.parametrize("order", "CF")
def test_pickles_of_every_age(protocol, order):
    data = np.arange(600).astype(np.uint8).reshape(20, 30).copy(order)
    batch = {b"data": data, "labels": list(range(1500)), "array": np.arange(300), "one": [7]}
    parsed = pickles.parse(python2(batch) if protocol == "python2" else pickle.dumps(batch, protocol))
    for key, value in batch.items():
        assert np.array_equal(pickles.array(parsed[pickles.text(key)]), value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data())
def test_a_damaged_pickle_raises_only_value_error(data):
    content = bytearray(python2([np.arange(6, dtype=np.uint8), {"labels": [1, 2]}]))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        parsed = pickles.parse(bytes(content))
        result = pickles.array(parsed[0] if isinstance(parsed, list) and parsed else parsed)
    except ValueError:
        return
    assert result.dtype.kind in "iu"


def test_batches_without_class_names_go_by_number(noise, tmp_path):
    parts = {part: (noise(10), np.arange(10)) for part in ("train", "test")}
    folder = batches("cifar10", parts, tmp_path / "cifar")
    (folder / "batches.meta.txt").write_text("\n")
    assert load_images(folder).classes == tuple("0123456789")
