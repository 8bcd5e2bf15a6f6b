"""Images with a table of labels, and archives. Each must give the same set as plain class folders."""

import json
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from actlab import UsageError
from actlab.data.images import limits, load_images

CLASSES = ("cat", "dog", "owl")
TRAIN, TEST = range(12), range(12, 18)


@pytest.fixture
def make(tmp_path, noise):
    """Writes image `n`, of class `n % 3`, to each path, and tables from a header and a pattern for rows."""
    images = noise(18)

    def make(train, test=None, tables=(), root="set"):
        def fields(n):
            hot = ", ".join(str(int(n % 3 == label)) for label in range(3))
            return {"n": n, "m": n % 12, "c": CLASSES[n % 3], "hot": hot, "half": n // 6 % 2}

        for pattern, numbers in ((train, TRAIN), (test, TEST if test else ())):
            for n in numbers:
                path = tmp_path / root / pattern.format(**fields(n))
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(images[n]).save(path)
        for name, header, row, numbers in tables:
            with (tmp_path / root / name).open("a", encoding="utf-8") as file:
                file.write(header + "\n" + "".join(row.format(**fields(n)) + "\n" for n in numbers))
        return tmp_path / root

    return make


def same(data, make, tested):
    plain = load_images(make("train/{c}/{n}.png", "test/{c}/{n}.png" if tested else None, root="plain"))
    return (data.classes, data.fingerprint) == (plain.classes, plain.fingerprint)


LAYOUTS = {
    "one table beside split folders": (
        "train_images/{m}.png",
        "test_images/{m}.png",
        [
            ("metadata.csv", "file_name,label", "train_images/{m}.png,{c}", TRAIN),
            ("metadata.csv", "", "./test_images\\{m}.png,{c}", TEST),
        ],
        True,
    ),
    "Hugging Face": (
        "train/{m}.png",
        "test/{m}.png",
        [
            (
                "train/metadata.jsonl",
                "",
                '{{"file_name": "{m}.png", "text": "a {n}", "label": "{c}"}}',
                TRAIN,
            ),
            ("test/metadata.csv", "file_name,label", "{m}.png,{c}", TEST),
        ],
        True,
    ),
    "Kaggle": (
        "train/{m}.png",
        "test/{m}.png",
        [
            ("labels.csv", "id,breed", "{m},{c}", TRAIN),
            ("test.csv", "id", "{m}", TEST),
            ("sample_submission.csv", "id,breed", "{m},{c}", TEST),
        ],
        False,
    ),
    "Roboflow": (
        "train/a.rf.{n}.png",
        "valid/a.rf.{n}.png",
        [
            ("train/_classes.csv", "filename, cat, dog, owl", "a.rf.{n}.png, {hot}", TRAIN),
            ("valid/_classes.csv", "filename, cat, dog, owl", "a.rf.{n}.png, {hot}", TEST),
        ],
        True,
    ),
    "a table for each split": (
        "images/{n}.png",
        "images/{n}.png",
        [
            ("train.csv", "row;path;Class", "{half};/home/me/images/{n}.png;{c}", TRAIN),
            ("val.csv", "row;path;Class", "{m};/home/me/images/{n}.png;{c}", TEST),
        ],
        True,
    ),
    "a split column": (
        "{n}.png",
        "{n}.png",
        [("all.tsv", "画像\t種類\t用途", "{n}\t{c}\ttrain", TRAIN), ("all.tsv", "", "{n}\t{c}\tTest", TEST)],
        True,
    ),
    "unlabelled rows in the test": (
        "train/{n}.png",
        "test/{n}.png",
        [("all.csv", "id,label", "{n},{c}", TRAIN), ("all.csv", "", "{n},", TEST)],
        False,
    ),
    "folders that are not classes": (
        "部{half}/{n}.png",
        None,
        [("a.csv", "x,label", "{n},{c}", TRAIN)],
        False,
    ),
    "captions": (
        "{c}/{n}.png",
        None,
        [("metadata.csv", "file_name,text", "{c}/{n}.png,a {n}", TRAIN)],
        False,
    ),
    "numbers for the folders": ("{c}/{n}.png", None, [("a.csv", "id,label", "{n},x{c}", range(6))], False),
    "a table that outlived some images": (
        "{c}/{n}.png",
        None,
        [("a.csv", "file,label", "{n}.png,{c}", range(40))],
        False,
    ),
    "boxes": ("{c}/{n}.png", None, [("a.csv", "file,x,y", "{n}.png,{n},{n}", TRAIN)], False),
    "a list of classes": ("{c}/{n}.png", None, [("a.csv", "id,class", "{n},{c}{n}", range(5))], False),
    "actlab's results": (
        "{c}/{n}.png",
        None,
        [("a.csv", "arm,seed,phase,status", "{half},{n},test,finished", TRAIN)],
        False,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layouts(make, layout):
    *how, tested = LAYOUTS[layout]
    assert same(load_images(make(*how)), make, tested)


def test_notes_name_the_column_and_what_has_no_label(make):
    assert load_images(make(*LAYOUTS["Kaggle"][:3])).notes == (
        "Labels come from 'breed' in 'labels.csv'.",
        "Skipped 6 images without a label: 'test/0.png', 'test/1.png', 'test/2.png' and 3 more.",
    )


@pytest.mark.parametrize("suffix", ["json", "parquet"])
def test_numbers_in_typed_tables(make, suffix):
    root, rows = make("images/{n}.png"), [{"id": n, "label": float(n % 3)} for n in TRAIN]
    if suffix == "json":
        (root / "a.json").write_text(json.dumps(rows, indent=1))
    else:
        pq.write_table(pa.Table.from_pylist(rows), root / "metadata.parquet")
    data = load_images(root)
    assert data.classes == ("0", "1", "2")
    assert data.fingerprint == load_images(make("{c}/{n}.png", root="plain")).fingerprint


@pytest.mark.parametrize(
    ("images", "header", "row", "last", "message"),
    [
        ("x/{n}.png", "id,label", "{n},{c}", "99,cat", "line 14, names '99', and there is no such image"),
        ("x/{n}.png", "id,label", "{n},{c}", "0,", "line 14, names '0', with no 'label'"),
        ("x/{n}.png", "id,label", "{n},{c}", "0,dog", "labelled both 'cat' and 'dog'"),
        ("x/{n}.png", "id,label", "{n},{c}", "0,Cat.", "labels 'Cat.' and 'cat'"),
        ("x/{n}.png", "id,label", "{n},{half}.5", "", "one whole number or name"),
        ("x/{n}.png", "id,a,b,c", "{n},{hot}", "0,1,1,0", "line 14, marks 2 of the classes"),
        ("x/{n}.png", "id,kind,age", "{n},{c},{half}", "", "which column .* 'kind', 'age'"),
        ("{c}/{n}.png", "id,camera", "{n},{half}", "", "If the folders are the classes"),
        ("x/{n}.png", "0.png,cat", "{n}.png,{c}", "", "no header"),
        ("x{half}/{n}.png", "id,label", "{n}.png,{c}", "1,2,3", "line 14, has 3 cells"),
    ],
)
def test_unclear_tables_are_refused(make, images, header, row, last, message):
    with pytest.raises(UsageError, match=message):
        load_images(make(images, None, [("a.csv", header, row, TRAIN), ("a.csv", last, "", ())]))


def test_a_name_that_fits_two_images_and_a_table_of_a_few(make):
    with pytest.raises(UsageError, match=r"could be 'a/0\.png', 'b/0\.png'"):
        load_images(make("a/{m}.png", "b/{m}.png", [("a.csv", "id,label", "{m},{c}", TRAIN)]))
    with pytest.raises(UsageError, match="labels only 5 of 12"):
        load_images(
            make(
                "{c}/{n}.png",
                None,
                [("a.csv", "id,label", "{n},{c}", [0, 1]), ("a.csv", "", "{n},cat", [2, 3, 4])],
                "b",
            )
        )


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("layout", [("x/train/{c}/{n}.png", "x/test/{c}/{n}.png"), LAYOUTS["Roboflow"][:3]])
def test_an_archive_is_read_as_its_folder(make, tmp_path, kind, layout):
    make("__MACOSX/x/{c}/{n}.png", ".cache/{c}/{n}.png")
    assert same(load_images(shutil.make_archive(tmp_path / "packed", kind, make(*layout))), make, True)


def test_damaged_and_oversized_archives(make, tmp_path, monkeypatch):
    root, path = make("{c}/{n}.png"), tmp_path / "set.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(root.rglob("*.png")):
            archive.write(file, f"{file.parent.name}\\{file.name}")
    assert same(load_images(path), make, False)
    whole = path.read_bytes()
    path.write_bytes(whole[:500] + bytes([whole[500] ^ 1]) + whole[501:])
    with pytest.raises(UsageError, match=r"(?s)1 image.*cat/0\.png.*CRC"):
        load_images(path)
    path.write_bytes(whole[:5000])
    with pytest.raises(UsageError, match="Download it again"):
        load_images(path)
    monkeypatch.setattr(limits, "MOST_PACKED_BYTES", 10_000)
    with pytest.raises(UsageError, match="too large to read packed"):
        load_images(shutil.make_archive(tmp_path / "big", "tar", root))


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [("is_valid", "False", "True"), ("is_train", 1, 0), ("Split", "train", "PublicTest")],
)
def test_a_tables_own_split_is_kept(make, column, train, test):
    tables = [("a.csv", f"file,label,{column}", f"{{n}}.png,{{c}},{train}", TRAIN)]
    tables.append(("a.csv", "", f"{{n}}.png,{{c}},{test}", TEST))
    found = load_images(make("{n}.png", "{n}.png", tables))
    assert (
        found.fingerprint
        == load_images(make("train/{c}/{n}.png", "test/{c}/{n}.png", root="plain")).fingerprint
    )


def test_a_split_of_unknown_name_is_refused(make):
    tables = [
        ("a.csv", "file,label,split", "{n}.png,{c},train", TRAIN),
        ("a.csv", "", "{n}.png,{c},holdout", TEST),
    ]
    with pytest.raises(UsageError, match="line 15, has the split 'holdout'"):
        load_images(make("{n}.png", "{n}.png", tables))


def test_folders_are_not_taken_for_classes_beside_a_spreadsheet_of_labels(make):
    with pytest.raises(UsageError, match=r"Labels\.xlsx.*Save it as CSV"):
        load_images(make("part_{half}/{n}.png", tables=[("Labels.xlsx", "", "", ())]))


def test_a_folder_of_unlabelled_images_is_no_class(make):
    found = load_images(make("{c}/{n}.png", "Unlabeled/{n}.png"))
    assert found.classes == CLASSES
    assert "Skipped 6 images" in found.notes[0]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("labels.txt", "part_{half}/{n}.png {c}"),
        ("list.txt", "{n}.png\t{c}\r"),
        ("a.json", '"{n}.png": "{c}",'),
    ],
)
def test_folders_are_not_taken_for_classes_beside_a_list_of_labels(make, name, row):
    with pytest.raises(UsageError, match=f"{name}' labels the images"):
        load_images(make("part_{half}/{n}.png", tables=[(name, "", row, TRAIN)]))


@pytest.mark.parametrize("row", ["{c}/{n}.png {c}", "{n}.png {half} 3 9 9", "{n}.png {m}", "{n} {c}/{n}.png"])
def test_a_list_that_gives_no_other_classes_leaves_the_folders_alone(make, row):
    assert same(load_images(make("{c}/{n}.png", tables=[("list.txt", "", row, TRAIN)])), make, tested=False)


def test_a_split_is_known_in_a_joined_name(make):
    assert same(load_images(make("trainset/{c}/{n}.png", "testset/{c}/{n}.png")), make, tested=True)
    with pytest.raises(UsageError, match="no train/ folder"):
        load_images(make("trainimages/{n}.png", "testimages/{n}.png", root="flat"))
