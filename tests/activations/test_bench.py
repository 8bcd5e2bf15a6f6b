import json

import pytest
import torch
import typer
from typer.testing import CliRunner

import actlab
from actlab.cli.bench import bench as command
from actlab.tools.bench import peers as bench_peers
from actlab.tools.bench import timing as bench
from actlab.tools.bench.result import Benchmark, Timing


@pytest.fixture
def run(monkeypatch):
    """The command, on tiny shapes and with no compiler to wait for."""
    monkeypatch.setattr(bench, "SHAPES", {"cpu": [(2, 8), (3, 8), (4, 8)]})
    monkeypatch.setattr(bench, "BLOCKS", {"cpu": [(16, 8)]})
    monkeypatch.setattr(torch, "compile", lambda module, dynamic: module)
    app = typer.Typer()
    app.command()(command)
    return lambda *arguments: CliRunner().invoke(app, ["--device=cpu", *arguments], catch_exceptions=False)


def test_peers_compute_the_same_thing(name):
    x = torch.randn(5, 8)
    for gated in (False, True):
        block = actlab.FeedForward(8, 16, name, gated=gated)
        torch.testing.assert_close(
            bench_peers.plain_block(block, bench_peers.Plain(block.activation))(x), block(x)
        )


def test_json_and_plot(run, tmp_path):
    rows = json.loads(run("relu2", "--quick", "--json", f"--plot={tmp_path}/new/plot.png").stdout)["rows"]
    assert [row["shape"] for row in rows] == [[2, 8], [4, 8], [16, 8]]
    assert all(set(row["microseconds"]) == {"actlab", "plain", "compile"} for row in rows)
    assert rows[-1]["saved_bytes"]["actlab"] == 16 * 32 * 4 == rows[-1]["saved_bytes"]["plain"] / 2
    assert (tmp_path / "new/plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_peer_that_fails_is_noted(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, dynamic: lambda x: 1 / 0)
    assert "compile could not run: division by zero" in run("gelu", "--quick", "--shape=3x5").stdout


def test_the_table_compares_with_the_best_peer_and_keeps_names_as_text():
    row = Timing(
        "[bold]x", "activation", (2, 3), {"actlab": 10, "plain": 30, "compile": 20, "liger": 15}, {}, 9
    )
    (line,) = (line for line in str(Benchmark("GPU", "2", "bf16", [row], [])).splitlines() if "2x3" in line)
    assert line.split() == ["[bold]x", "2x3", "10", "30", "20", "15", "3.00x", "1.50x", "90%"]


@pytest.mark.parametrize(
    "mistake",
    [
        "rleu2",
        "--dtype=int8",
        "--device=gpu",
        "--device=cuda:99",
        "--shape=3,4",
        "--shape=0x4",
        "--plot=a.txt",
    ],
)
def test_mistakes_are_refused_before_any_timing(run, mistake, monkeypatch):
    monkeypatch.delattr(bench, "_case")
    with pytest.raises(actlab.UsageError):
        run(mistake)


def test_a_module_class_is_timed_as_it_is(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, dynamic: module)
    (row,) = bench.bench([torch.nn.PReLU], "cpu", quick=True, shapes=[(3, 5)]).rows
    assert set(row.microseconds) == {"actlab", "plain", "compile"}
