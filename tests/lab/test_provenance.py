"""A run is reused only if nothing that it imported or read has changed."""

import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import actlab
from actlab.lab.provenance import digests
from actlab.lab.provenance.values import Fingerprint


@pytest.fixture(autouse=True)
def _no_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python misses a same-size edit within a second.


def script(body, top=""):
    lines = textwrap.indent(body, "    ")
    head = "import glob, os, torch, pathlib, numpy as np, pyarrow.parquet as pq"
    Path("train.py").write_text(f"{head}\n{top}\ndef train(make_activation, seed, file=''):\n{lines}\n")


def runs(arm="gelu", **options):
    """Each run's score, and when it was made."""
    result = actlab.compare([arm], **{"train": "train.py:train", "seeds": 2, "out": "out"} | options)
    assert [run.reason for run in result.records] == [None] * len(result.records)
    return [run.score for run in result.records], [run.created for run in result.records]


def lay_out(value):
    """The value, in every form that the cases read."""
    shutil.rmtree("data", ignore_errors=True)
    Path("data/parts").mkdir(parents=True)
    texts = {"v.txt": "{}", "settings.py": "V = {}", "layers.py": "from settings import V"}
    for name, text in texts.items():
        Path(name).write_text(text.format(value))
    for name in ("data/v0.parquet", "data/parts/a.parquet"):
        pq.write_table(pa.table({"v": [value]}), name)
    np.save("data/v.npy", [value])
    with closing(sqlite3.connect("data/v.db")) as database:
        database.execute(f"pragma user_version = {value}")
    for number in range(value):
        Path(f"data/{number}.jpg").touch()


READS = {
    "a module imported by one imported inside": ("from layers import V\nreturn V", ""),
    "a module that is passed around": ("return (lambda c: vars(c)['V'])(settings)", "import settings"),
    "a file that is run": ("import runpy\nreturn runpy.run_path('settings.py')['V']", ""),
    "a text file": ("return float(open('v.txt').read())", ""),
    "a file read at import": ("return V", "V = float(pathlib.Path(__file__).with_name('v.txt').read_text())"),
    "a file cached by an earlier run": (
        "return read('v' + os.extsep + 'txt')",
        "import functools\nread = functools.cache(lambda name: float(open(name).read()))",
    ),
    "a mapped file": ("return V[0]", "V = np.load('data/v.npy', mmap_mode='r')"),
    "a file that C++ opens": ("return pq.read_table(f'data/v{seed * 0}.parquet')['v'][0].as_py()", ""),
    "a folder that C++ opens": ("return pq.read_table('data/parts')['v'][0].as_py()", ""),
    "a database": (
        "return sqlite3.connect('data/v.db').execute('pragma user_version').fetchone()[0]",
        "import sqlite3",
    ),
    "a listing": ("return len(glob.glob('data/*.jpg'))", ""),
    "a file that appears": ("return 1 + os.path.exists(f'data/{seed * 0 + 1}.jpg')", ""),
    "a variable": ("return int(os.getenv('LAB_VALUE'))", ""),
    "a variable in a path": ("return int(os.path.expandvars('$LAB_VALUE'))", ""),
    "a file after a change of folder": ("os.chdir('data')\nreturn np.load('v.npy')[0]", ""),
    "a file after a change of folder at import": ("return np.load('v.npy')[0]", "os.chdir('data')"),
    "a forked loader's worker": (
        "return next(iter(DataLoader(Set(), num_workers=1, multiprocessing_context='fork')))",
        "from torch.utils.data import DataLoader\nclass Set:\n def __len__(s): return 1\n"
        " def __getitem__(s, i): return int(open('v' + os.extsep + 'txt').read())",
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:.*fork")
@pytest.mark.parametrize("case", READS)
def test_runs_are_reused_until_what_they_read_changes(case, monkeypatch):
    script(*READS[case])
    for value in (1, 2):
        lay_out(value)
        monkeypatch.setenv("LAB_VALUE", str(value))
        first = runs()
        assert first[0] == [value] * 2
        Path("notes.md").write_text(str(value))
        assert runs() == first
        assert actlab.report("out").arms[0].values == [value] * 2


def test_a_loaders_worker_that_starts_afresh_finds_the_class_and_is_watched():
    body, top = READS["a forked loader's worker"]
    script(body.replace("'fork'", "'spawn'"), top)
    lay_out(1)
    [run] = actlab.compare(["gelu"], train="train.py:train", seeds=1).records
    assert (run.score, "file:v.txt" in run.inputs) == (1, True)


def test_an_optional_module_that_appears_is_a_change():
    script("try:\n import local_settings\nexcept ImportError:\n return 1\nreturn 2")
    first = runs()
    assert runs() == first
    Path("local_settings.py").touch()
    assert (first[0], runs()[0]) == ([1, 1], [2, 2])


def test_what_a_run_writes_is_no_input():
    script(
        "os.makedirs('ckpt', exist_ok=True)\nopen('log.txt', 'a').write('x')\n"
        "torch.save(torch.rand(()), 'ckpt/best.pt')\nnp.save('last.npy', [seed])\n"
        "return torch.load('ckpt/best.pt') + np.load('last.npy')[0]"
    )
    first = runs()
    assert runs(seeds=3)[1][:2] == first[1]


def test_what_a_failed_run_cached_is_an_input_of_the_next():
    body, top = READS["a file cached by an earlier run"]
    script(f"{body} / seed", top)
    Path("v.txt").write_text("1")
    failed, finished = actlab.compare(["gelu"], train="train.py:train", seeds=2).records
    assert (failed.status, "file:v.txt" in finished.inputs) == ("error", True)


def test_a_launcher_such_as_the_actlab_command_is_no_input(monkeypatch):
    script("return 1")
    launcher = ModuleType("__main__")
    launcher.__file__ = str(Path("bin/actlab").absolute())
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", launcher)
        first = runs()
    assert runs() == first


def test_a_file_edited_during_a_run_makes_that_run_stale():
    script("value = float(open('v.txt').read())\nif value == 1: open('v.txt', 'w').write('2')\nreturn value")
    Path("v.txt").write_text("1")
    mixed = actlab.compare(["gelu"], train="train.py:train", seeds=2, out="out")
    assert "different versions of v.txt" in mixed.study.notes[0]
    assert runs()[0] == [2, 2]


def test_a_run_that_starts_a_program_is_never_reused(capsys):
    script(
        "import subprocess, sys\nreturn float(subprocess.check_output([sys.executable, '-S', 'other.py']))"
    )
    for value in (1, 2):
        Path("other.py").write_text(f"print({value})")
        assert runs(seeds=1)[0] == actlab.report("out").arms[0].values == [value]
    assert "because of a program that it starts" in capsys.readouterr().err


def test_an_upgraded_package_makes_runs_stale(monkeypatch):
    script("return 1")
    first = runs()
    monkeypatch.setitem(digests.installed_packages(""), "numpy", "another release")
    assert not {*first[1]} & {*runs()[1]}


def test_the_report_leaves_out_seeds_that_read_an_earlier_file():
    script(*READS["a text file"])
    for value, seeds in [(1, 4), (2, 2)]:
        Path("v.txt").write_text(str(value))
        runs(seeds=seeds)
    assert actlab.report("out").study.notes == ("Left out: 4 runs made before a change to v.txt.",)
    Path("v.txt").write_text("1")
    assert runs(seeds=4)[0] == actlab.report("out").arms[0].values == [1] * 4
    assert len(list(Path("out").glob("*.json"))) == 6


def test_a_copied_project_checks_its_own_files(monkeypatch, tmp_path):
    Path("a").mkdir()
    monkeypatch.chdir("a")
    lay_out(1)
    script(*READS["a module imported by one imported inside"])
    first = runs()
    monkeypatch.chdir(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert runs() == first
    lay_out(2)
    assert runs()[0] == [2, 2]


def test_many_files_make_a_small_record_and_an_edit_to_one_counts():
    for number in range(600):
        Path(f"set/{number % 6}").mkdir(parents=True, exist_ok=True)
        Path(f"set/{number % 6}/{number}.txt").write_text("1")
    script("return sum(int(file.read_text()) for file in pathlib.Path('set').rglob('*.txt'))")
    assert runs() == runs()
    assert not any("599" in name for name in actlab.report("out").records[0].inputs)
    Path("set/5/599.txt").write_text("2")
    assert runs()[0] == [601, 601]


def test_an_unchanged_file_is_not_read_to_check_it_and_a_restored_time_hides_no_edit(monkeypatch):
    file = Path("big.bin").absolute()
    file.write_bytes(b"a")
    stored, times = digests.file_digest(str(file)), (file.stat().st_atime_ns, file.stat().st_mtime_ns)
    with monkeypatch.context() as patch:
        patch.setattr(digests, "_hashed", None)
        assert digests.file_digest(str(file), stored) == stored
    file.write_bytes(b"b")
    os.utime(file, ns=times)
    assert digests.content(digests.file_digest(str(file), stored)) != digests.content(stored)


def test_a_script_that_calls_compare_may_raise_its_seeds_but_not_change_what_ran_before():
    code = "import actlab, torch\ntorch.set_default_dtype(torch.{})\n"
    code += "train = lambda make: torch.ones(1).itemsize\n"
    code += (
        "result = actlab.compare(['gelu'], train=train, out='out', seeds={})\nprint(result.arms[0].values)"
    )

    def run(*values):
        Path("run.py").write_text(code.format(*values))
        return subprocess.run([sys.executable, "run.py"], capture_output=True, text=True, check=True)

    run("float32", 1)
    assert "Reused 1 stored run; 1 to do" in run("float32", 2).stderr
    assert run("float64", 2).stdout == "[8.0, 8.0]\n"


def test_a_cache_that_outlives_a_comparison_keeps_its_file_as_an_input():
    read = cache(lambda name: float(Path(name).read_text()))

    def train(make_activation):
        return read("v" + os.extsep + "txt")

    Path("v.txt").write_text("1")
    first = runs(train=train)
    assert runs(train=train, seeds=3)[1][:2] == first[1]
    Path("v.txt").write_text("2")
    read.cache_clear()
    assert runs(train=train, seeds=3)[0] == [2] * 3


def typed(code):
    """The fingerprint of a function that has no file, as in a notebook."""
    names = {"__name__": "__main__", "torch": torch, "np": np, "partial": partial, "time": time}
    exec(f"{code}\ndef train(make_activation, seed): return it", names)
    return Fingerprint(names["train"]).digest


@pytest.mark.parametrize(
    "code",
    [
        "it = {'a': [1, {'b': {@, 'x'}}]}",
        "it = torch.nn.Dropout(0.@)",
        "it = torch.utils.data.DataLoader([1], shuffle=@ > 1)",
        "it = torch.zeros(9, dtype=torch.bfloat16); it[5] = @",
        "it = np.arange(9)[::2] * @",
        "it = np.array(['a', @], dtype=object)",
        "it = list(range(500)) + [@]",
        "it = partial(max, @)",
        "it = (lambda n: lambda: n)(@)",
        "@@@torch.no_grad()\ndef it(): return @",
        "def it(n=@): return it",
        "class it:\n    @@@property\n    def size(self): return @",
        "class A:\n    def __call__(self): return N\nN, it = @, A()",
        "import threading, types\nit = types.SimpleNamespace(lock=threading.Lock(), lr=@)",
        "import dataclasses\n@@@dataclasses.dataclass\nclass C:\n    lr: float = @\nit = C()",
    ],
)
def test_the_fingerprint_follows_values_and_ignores_the_rest(code):
    one, two = (code.replace("@@@", "§").replace("@", n).replace("§", "@") for n in "12")
    assert typed(one) == typed(f"# A comment\nunused = time.time()\n{one}") != typed(two)


def test_a_cache_of_fonts_is_no_input():
    from matplotlib import font_manager

    font_manager.json_dump(font_manager.fontManager, "fonts.json")
    script(
        "return len(partial(load, f'font{chr(115)}.json')().ttflist)",
        "from matplotlib.font_manager import json_load as load\nfrom functools import partial",
    )
    first = runs()
    Path("fonts.json").write_text(Path("fonts.json").read_text() + " ")
    assert runs() == first
