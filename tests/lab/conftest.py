import json
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass

import pytest

from actlab.cli import main


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs a command line in this process, which has torch loaded already."""

    def run(line):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return Ran(stopped.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def start():
    """Starts a command line as a process, which ends with the test at the latest."""
    processes = []

    def start(line, **options):
        command = [sys.executable, "-m", "actlab", *line.split()]
        processes.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def until():
    def until(condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "waited too long"
            time.sleep(0.05)
        return value

    return until
