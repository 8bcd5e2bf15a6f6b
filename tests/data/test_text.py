import csv
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import actlab
from actlab.data import text as data
from actlab.data.repeats import WINDOW, without_repeats
from actlab.data.text import BLOCK, load_text
from actlab.errors import UsageError

TEXT = "".join(f"{number} 二乗した ReLU を試してみた\n" for number in range(2000))
LINES = TEXT.splitlines(keepends=True)
DOCUMENTS = ["".join(LINES[start : start + 4]) for start in range(0, 2000, 4)]


def saved(path, text=TEXT, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("text", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.rstrip(), TEXT + "\n\n"])
def test_a_byte_order_mark_and_line_endings_change_nothing(text, tmp_path):
    clean = load_text(saved(tmp_path / "clean.txt"))
    assert TEXT.encode().startswith(clean.blocks.tobytes())
    assert load_text(saved(tmp_path / "other.txt", text)).fingerprint == clean.fingerprint


def test_a_folder_is_its_text_files_in_order(tmp_path):
    lines = TEXT.splitlines(keepends=True)
    saved(tmp_path / "book" / "b" / "2.md", "".join(lines[900:]))
    saved(tmp_path / "book" / "a.txt", "\ufeff" + "".join(lines[:900]))
    saved(tmp_path / "book" / ".git" / "config", "not the user's text")
    saved(tmp_path / "book" / "cover.png", "\x89PNG\0\0")
    folder = load_text(tmp_path / "book")
    assert folder.fingerprint == load_text(saved(tmp_path / "whole.txt")).fingerprint
    assert "cover.png" in folder.notes[0]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "shift_jis"])
def test_another_encoding_is_named_and_never_skipped(encoding, tmp_path):
    saved(tmp_path / "good.txt")
    saved(tmp_path / "old.txt", encoding=encoding)
    with pytest.raises(UsageError, match=r"old\.txt.*Save it as UTF-8"):
        load_text(tmp_path)


def test_too_little_too_much_and_a_misspelt_path_are_refused(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="at least 20,480"):
        load_text(saved(tmp_path / "short.txt", "To be"))
    with pytest.raises(UsageError, match=r"Did you mean .*short\.txt"):
        load_text(tmp_path / "shrot.txt")
    monkeypatch.setattr(data, "MOST_BYTES", 30_000)
    with pytest.raises(UsageError, match="the limit"):
        load_text(saved(tmp_path / "long.txt"))


def test_no_run_trains_or_tunes_on_test_text():
    corpus = data.Corpus("numbered", np.arange(200, dtype=np.uint8).repeat(BLOCK).reshape(200, BLOCK), "")
    train, test = map(set, corpus.split("test", 1 << 20))
    tuning_train, validation = map(set, corpus.split("validation", 1 << 20))
    assert (len(train), len(test), len(tuning_train), len(validation)) == (190, 10, 180, 10)
    assert not test & (train | tuning_train | validation)
    assert not validation & tuning_train
    assert set(corpus.split("test", 2 * BLOCK)[1]) == {19, 199}


@pytest.mark.parametrize("source", ["photos", "photos/cat/1.png", "set.npz", "cifar10"])
def test_images_are_pointed_to_their_task(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("photos/cat/1.png", "set.npz"):
        saved(tmp_path / name, "\x89PNG\0\0")
    with pytest.raises(UsageError, match="leave out --task text"):
        load_text(source)


def test_an_empty_name_is_not_the_working_folder():
    with pytest.raises(UsageError, match="empty"):
        load_text("")


def halve(make_activation, seed):
    import torch

    return float(make_activation()(torch.tensor([0.5])).sum()) + seed


def test_actlab_never_trains_on_its_own_output(tmp_path, capfd):
    before = load_text(saved(tmp_path / "a.txt").parent)
    for _ in range(2):
        result = actlab.compare(["gelu", "relu2"], train=halve, seeds=2, out=tmp_path / "runs")
    record = next((tmp_path / "runs").glob("gelu*.json"))
    saved(tmp_path / "runs" / "logs" / "0.txt", "step 1")
    saved(record.with_suffix(".log"), "step 2")
    outputs = {
        "record": record.read_text(),
        "page": (tmp_path / "runs" / "report.html").read_text(),
        "stdout": str(result),
        "stderr": capfd.readouterr().err,
        "json": json.dumps(result.to_dict()),
        "table.md": result.to_markdown(),
        "table.tex": result.to_latex(),
        "not yet written": "",
        "marked.log": "# Written by actlab\nstep 3",
    }
    for name, text in outputs.items():
        saved(tmp_path / "elsewhere" / name, text)
    result.to_csv(tmp_path / "table.csv")
    after = load_text(tmp_path)
    assert after.fingerprint == before.fingerprint
    assert after.notes[0].startswith(f"Files that actlab wrote were left out: {len(outputs)},")
    with pytest.raises(UsageError, match="own output"):
        load_text(tmp_path / "table.csv")


def test_a_linked_folder_is_read_once(tmp_path):
    saved(tmp_path / "book" / "a.txt", "".join(LINES[:900]))
    (tmp_path / "book" / "b").symlink_to(saved(tmp_path / "more" / "b.txt", "".join(LINES[900:])).parent)
    (tmp_path / "more" / "back").symlink_to(tmp_path / "book")
    assert load_text(tmp_path / "book").fingerprint == load_text(saved(tmp_path / "whole.txt")).fingerprint


@pytest.mark.parametrize(
    "files",
    [
        [TEXT, TEXT],
        [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")],
        [TEXT, "".join(LINES[500:700])],
        ["".join(LINES[:700]), TEXT],
        ["".join(LINES[:1200]), "".join(LINES[800:])],
        [TEXT * 3],
        ["".join(LINES[:1000] + LINES[100:120] + LINES[1000:])],
    ],
    ids=range(7),
)
def test_duplicates_count_once(files, tmp_path):
    for number, text in enumerate(files):
        saved(tmp_path / "book" / f"{number}.txt", text)
    corpus = load_text(tmp_path / "book")
    assert corpus.fingerprint == load_text(saved(tmp_path / "whole.txt")).fingerprint
    assert "repeated text" in corpus.notes[0]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 3000)), max_size=8), st.sampled_from("\n "))
def test_no_long_passage_stays_twice_and_none_is_lost(slices, separator):
    words = [f"{number}語{separator}" for number in range(10_000, 20_000)]
    text = "".join("".join(words[start : start + length]) for start, length in slices)
    kept = without_repeats(text.encode())
    windows = [kept[start : start + 2 * WINDOW] for start in range(0, len(kept) - 2 * WINDOW, 997)]
    assert all(kept.count(window) == 1 for window in windows)
    lost = set(text.split()) - set(kept.decode().split())
    assert len(lost) <= (0 if separator == "\n" else 2 * len(slices))  # A cut may fall inside a word.


def test_text_that_is_all_repeats_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"holds 6 bytes .* 59,994 bytes of repeated text"):
        load_text(saved(tmp_path / "a.txt", "To be\n" * 10_000))


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "a.json", "list.json", "a.parquet", "a.csv", "wiki_00", "a.txt"]
)
def test_a_table_gives_its_text_field(name, tmp_path):
    texts = [*(text.replace("\n", "\r\n") for text in DOCUMENTS), None, DOCUMENTS[7]]
    rows, path = [{"id": f"n{n}", "text": text} for n, text in enumerate(texts)], tmp_path / "set" / name
    saved(path, json.dumps(rows) if name == "list.json" else "\n".join(map(json.dumps, rows)))
    if name.endswith("gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    elif name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif name.endswith("csv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    saved(tmp_path / "set" / "metrics.jsonl", '{"loss": 2}\n')
    clean = load_text(saved(tmp_path / "whole.txt")).fingerprint
    assert load_text(path).fingerprint == load_text(path.parent).fingerprint == clean


def test_the_text_field_is_the_only_one_or_is_asked_for(tmp_path):
    def lines(row):
        return saved(tmp_path / "set" / "a.jsonl", "\n".join(json.dumps(row(text)) for text in DOCUMENTS))

    clean = load_text(saved(tmp_path / "whole.txt")).fingerprint
    assert load_text(lines(lambda text: {"id": 1, "story": text})).fingerprint == clean
    for row in (lambda text: {"id": "a", "story": text}, lambda text: {"id": "a", "story": [text]}):
        with pytest.raises(UsageError, match=r"text field .* among 'id', 'story'"):
            load_text(lines(row).parent)
    with pytest.raises(UsageError, match="line 2, has no string in 'text'"):
        load_text(saved(tmp_path / "b.jsonl", '{"text": "a"}\n{"txt": "b"}'))


def test_a_csv_file_without_a_text_column_is_plain_text(tmp_path):
    text = TEXT.replace(" ", ",")
    assert text.encode().startswith(load_text(saved(tmp_path / "a.csv", text)).blocks.tobytes())


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("value", [{"data": [{"text": text} for text in DOCUMENTS]}, DOCUMENTS])
def test_json_is_never_trained_on_with_its_keys_and_escapes(value, indent, tmp_path):
    with pytest.raises(UsageError, match=r"a\.json"):
        load_text(saved(tmp_path / "a.json", json.dumps(value, indent=indent)))
    saved(tmp_path / "set" / "settings.json", json.dumps({"size": [1]}, indent=indent))
    text = saved(tmp_path / "set" / "a.txt")
    assert load_text(text.parent).fingerprint == load_text(text).fingerprint


def test_the_standard_library_holds_no_test_passage_in_its_training_bytes():
    train, test = (part.tobytes() for part in load_text("stdlib").split("test", 2**30))
    starts = {train[start : start + WINDOW] for start in range(0, len(train), WINDOW)}
    assert not any(
        test[start : start + WINDOW] in starts and test[start + WINDOW : start + 2 * WINDOW] in starts
        for start in range(len(test))
    )
