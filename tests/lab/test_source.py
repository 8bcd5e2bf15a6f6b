"""An edit that can change a score is never answered from stored runs, and one that cannot is."""

import sys

import pytest

from actlab.lab.function import FunctionTask, load_function

HEAD = "import argparse, copy, os, time, fractions, torch, actlab\n"
MATTERS = {
    "a layer's setting": "P = 0.@\nit = torch.nn.Dropout(P)",
    "a loader's setting": "S = @ > 1\nit = torch.utils.data.DataLoader([1], shuffle=S)",
    "another library's object": "A = @\nB = A + 1\nit = fractions.Fraction(B)",
    "the helper that makes it": "def make():\n    return torch.nn.Dropout(0.@)\nit = make()",
    "a condition": "BIG = @ > 1\nif BIG:\n    it = torch.nn.Dropout(0.5)\nelse:\n    it = torch.nn.Dropout()",
    "a later call": "it = torch.nn.Linear(1, 1)\nit.requires_grad_(@ > 1)",
    "a try block": "try:\n    it = torch.nn.Dropout(0.@)\nexcept ValueError:\n    it = None",
    "an option that the code scales": (
        "p = argparse.ArgumentParser()\np.add_argument('--lr', default=@)\nargs = p.parse_args()\n"
        "def it():\n    own = copy.copy(args)\n    own.lr *= 0.5"
    ),
}
HARMLESS = {
    "the seeds": "it = actlab.ReLU2()\nif __name__ == '__main__':\n    actlab.compare([], seeds=@)",
    "a name with the time in it": "stamp = time.time_ns()\nit = open(f'{stamp}.log', 'w')\nit.close()  # @",
    "an unrelated setting": "OTHER = @\nit = torch.nn.Dropout(0.5)",
}


def source(write, name, text):
    path = write(name, f"{HEAD}{text}\ndef train(make_activation, seed):\n    return it\n")
    return FunctionTask(load_function(f"{path}:train"), "cpu").source


@pytest.mark.parametrize("case", [*MATTERS, *HARMLESS])
def test_an_edit_behind_a_global_that_cannot_be_hashed(case, write):
    text = (MATTERS | HARMLESS)[case]
    first, second = (source(write, f"script{n}.py", text.replace("@", n)) for n in "12")
    assert (first != second) == (case in MATTERS)


def test_data_counts_though_a_helper_changes_a_local_of_its_name(write, monkeypatch):
    text = "x = torch.ones(int(os.environ['N']))\ndef cut(x):\n    x[0] = 0\ndef it():\n    cut(x.clone())"
    sources = set()
    for n in "23":
        monkeypatch.setenv("N", n)
        sources.add(source(write, f"script{n}.py", text))
    assert len(sources) == 2


@pytest.mark.parametrize("text", ["from parts import head as it", "import parts\ndef it():\n    parts.head"])
def test_an_edit_to_an_object_in_another_file(text, write):
    sources = set()
    for n in ("1", "25"):
        write("parts.py", f"import torch\nhead = torch.nn.Dropout(0.{n})\n")
        sources.add(source(write, f"script{n}.py", text))
        del sys.modules["parts"]
    assert len(sources) == 2
