import json
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from actlab import UsageError
from actlab.data.images import limits, load_images


def png(image):
    file = BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def write(tmp_path, noise):
    def write(name, names=None, **columns):
        count = len(next(iter(columns.values())))
        table = pa.table({"image": [{"bytes": png(p), "path": "x.png"} for p in noise(count)]} | columns)
        if names:
            features = {next(iter(columns)): {"names": names, "_type": "ClassLabel"}}
            table = table.replace_schema_metadata(
                {"huggingface": json.dumps({"info": {"features": features}})}
            )
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, tmp_path / name, row_group_size=3)
        return tmp_path / name

    return write


def test_shards_and_class_names(write, tmp_path):
    names = ["zebra", "unused", "crane", "crane"]
    write("data/train-00000-of-00002-9fa.parquet", names, species=[0, 0, 2], id=[1, 2, 3])
    write("data/train-00001-of-00002-c1d.parquet", names, species=[3, 2], id=[4, 5])
    write("data/validation-00000-of-00001.parquet", names, species=[0, 2, 3], id=[6, 7, 8])
    write("data/test-00000-of-00001.parquet", names, species=[-1, -1], id=[9, 10])
    data = load_images(tmp_path)
    assert data.classes == ("zebra", "crane (2)", "crane (3)")
    assert (np.bincount(data.train.labels).tolist(), len(data.test)) == ([2, 2, 1], 3)
    assert "unlabelled" in " ".join(data.notes)


def test_parts_in_their_own_folders(write, tmp_path):
    write("default/train/0000.parquet", label=[0, 1, 1])
    write("default/test/0000.parquet", label=[0, 1])
    data = load_images(tmp_path)
    assert (len(data.train), len(data.test)) == (3, 2)


def test_one_file_of_several_is_noted(write):
    write("test.parquet", label=[0, 1])
    data = load_images(write("train.parquet", label=[0, 0, 1, 1]))
    assert data.test is None
    assert "give the folder" in data.notes[0]


def test_plain_bytes_string_labels_and_a_split_column(write, noise, contents):
    images = noise(6)
    labels = pa.array(["b", "a", "b", "a", "b", "a"]).dictionary_encode()
    splits = ["train", "test", "test", "train", "train", "train"]
    data = load_images(write("all.parquet", animal=labels, image=list(map(png, images)), split=splits))
    assert data.classes == ("a", "b")
    assert contents(data.test.pixels, data.test.labels) == contents(images[1:3], [0, 1])
    assert contents(data.train.pixels, data.train.labels) == contents(images[[0, 3, 4, 5]], [1, 0, 1, 0])


def test_images_beside_the_file(write, fill):
    cells = [{"bytes": None, "path": f"pictures/{n}.png"} for n in range(3)]
    root = fill("pictures")
    write("set/data.parquet", label=[0, 1, 1], image=cells)
    assert len(load_images(root).train) == 3


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [0, None]}, "Row 1 .* has no 'label'"),
        ({"label": [0.5, 1.0]}, "whole numbers or names"),
        ({"label": [[0], [0, 1]]}, "one class"),
        ({"label": [0, 5], "names": ["a", "b"]}, "has the label 5"),
        ({"colour": [0, 1], "shape": [0, 1]}, "label column .* 'colour', 'shape'"),
        ({"label": [0, 1], "image": ["a.png", "b.png"]}, "image column"),
        ({"label": [0, 1], "image": [b"junk", None]}, r"(?s)2 images.*row 0.*row 1"),
        ({"label": [0, 1], "split": ["train", "extra"]}, "'extra'"),
    ],
)
def test_bad_columns(write, columns, message):
    with pytest.raises(UsageError, match=message):
        load_images(write("data.parquet", **columns))


def test_files_that_do_not_belong_together(write, tmp_path):
    write("a/train.parquet", ["cat", "dog"], label=[0, 1])
    write("a/test.parquet", ["dog", "cat"], label=[0, 1])
    with pytest.raises(UsageError, match="name their classes differently"):
        load_images(tmp_path / "a")
    write("b/cats_train.parquet", label=[0, 1])
    write("b/cars_train.parquet", label=[0, 1])
    for folder in (tmp_path, tmp_path / "b"):
        with pytest.raises(UsageError, match="several data sets"):
            load_images(folder)


def test_a_git_lfs_pointer_and_the_limit(write, monkeypatch):
    path = write("data.parquet", label=[0, 1, 1])
    monkeypatch.setattr(limits, "MOST_IMAGES", 2)
    with pytest.raises(UsageError, match="more than 2 images"):
        load_images(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UsageError, match="git lfs pull"):
        load_images(path)
