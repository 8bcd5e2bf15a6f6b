import numpy as np
import pytest

import actlab
from actlab.data import text as data
from actlab.data.text import BLOCK, load_text
from actlab.errors import UsageError

TEXT = "".join(f"{number} 二乗した ReLU を試してみた\n" for number in range(2000))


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


def test_results_stored_among_the_text_do_not_change_it(tmp_path):
    before = load_text(saved(tmp_path / "a.txt").parent)
    for _ in range(2):
        actlab.compare(["gelu"], train=lambda make, seed: 1, seeds=1, out=tmp_path / "runs")
    after = load_text(tmp_path)
    assert (after.fingerprint, after.notes) == (before.fingerprint, ())


def test_a_linked_folder_is_read_once(tmp_path):
    saved(tmp_path / "book" / "a.txt")
    (tmp_path / "book" / "b").symlink_to(saved(tmp_path / "more" / "b.txt").parent)
    (tmp_path / "more" / "back").symlink_to(tmp_path / "book")
    whole = saved(tmp_path / "whole.txt", 2 * TEXT)
    assert load_text(tmp_path / "book").fingerprint == load_text(whole).fingerprint
