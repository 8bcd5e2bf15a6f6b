"""A benchmark's figures, as a table, JSON or a plot."""

from dataclasses import asdict, dataclass
from io import StringIO
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from actlab.errors import UsageError

_LABELS = {"actlab": "actlab", "plain": "plain", "compile": "compile", "liger": "Liger"}
_COLOURS = {"actlab": "#0072b2", "compile": "#e69f00", "liger": "#009e73"}


@dataclass(frozen=True)
class Timing:
    name: str
    kind: str
    """One of activation, block and gated block."""
    shape: tuple[int, ...]
    microseconds: dict[str, float]
    """Forward plus backward, for each contender that ran."""
    saved_bytes: dict[str, int]
    """Kept for the backward pass, besides the input and the parameters."""
    floor_microseconds: float | None = None
    """On a GPU, how long the least possible memory traffic takes at the speed of a copy."""

    @property
    def label(self) -> str:
        return self.name if self.kind == "activation" else f"{self.name} {self.kind}"

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape))

    def speedup(self, *over: str) -> float | None:
        """How many times as fast actlab is as the best of `over`."""
        times = [self.microseconds[each] for each in over if each in self.microseconds]
        return min(times) / self.microseconds["actlab"] if times else None


@dataclass(frozen=True)
class Benchmark:
    hardware: str
    torch_version: str
    dtype: str
    rows: list[Timing]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"rows": [asdict(row) | {"shape": list(row.shape)} for row in self.rows]}

    @property
    def _setting(self) -> str:
        return f"{self.dtype}, {self.hardware}, PyTorch {self.torch_version}"

    def __rich__(self) -> Group:
        ran = [each for each in _LABELS if any(each in row.microseconds for row in self.rows)]
        floors = any(row.floor_microseconds for row in self.rows)
        table = Table("Work", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for heading in ["Shape", *map(_LABELS.get, ran), "vs plain", "vs peer", *["of copy"] * floors]:
            table.add_column(str(heading), justify="right", no_wrap=True)
        for row in self.rows:
            cells = [_cell(row.microseconds.get(each), "{:,.0f}") for each in ran]
            cells += [_cell(row.speedup(*over), "{:.2f}x") for over in (["plain"], ["compile", "liger"])]
            share = row.floor_microseconds and row.floor_microseconds / row.microseconds["actlab"]
            table.add_row(Text(row.label), row.size, *cells, *[_cell(share, "{:.0%}")] * floors)
        memory = [
            f"{row.label} {row.size} saves for backward, in MiB: "
            + ", ".join(f"{_LABELS[each]} {size / 2**20:,.1f}" for each, size in row.saved_bytes.items())
            for row in self.rows
            if row.kind != "activation"
        ]
        title = Text(f"Microseconds, forward plus backward: {self._setting}\n")
        legend = "\nPeer: the faster of torch.compile and, on a GPU, Liger."
        return Group(title, table, *map(Text, [legend, *memory, *self.notes]))

    def __str__(self) -> str:
        console = Console(file=StringIO(), width=160, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())

    __repr__ = __str__

    def save_plot(self, path: str | Path) -> None:
        """Speed relative to the plain expression, one panel a shape. The suffix picks the format."""
        from matplotlib.figure import Figure

        path = plot_path(path)
        panels: dict[str, list[Timing]] = {}
        for row in self.rows:
            panels.setdefault(row.size if row.kind == "activation" else f"blocks, {row.size}", []).append(row)
        height = 1.6 + 0.34 * max(map(len, panels.values()))
        figure = Figure(figsize=(max(7, 3.6 * len(panels)), height), layout="constrained")
        bars: dict[str, Any] = {}
        for index, (title, rows) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), index)
            shown = [each for each in _COLOURS if any(each in row.microseconds for row in rows)]
            for place, each in enumerate(shown):
                ran = {at: row.microseconds for at, row in enumerate(rows) if each in row.microseconds}
                centres = [at + 0.8 * ((place + 0.5) / len(shown) - 0.5) for at in ran]
                speeds = [times["plain"] / times[each] for times in ran.values()]
                bars[each] = axes.barh(
                    centres, speeds, 0.8 / len(shown), color=_COLOURS[each], label=_LABELS[each]
                )
                axes.bar_label(bars[each], fmt="%.1f" if max(speeds) > 3 else "%.2f", fontsize=7)
            axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
            axes.set_yticks(range(len(rows)), [row.label for row in rows], parse_math=False)
            axes.set(title=title, ylim=(max(map(len, panels.values())) - 0.5, -0.5))
            axes.margins(x=0.12)
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(handles=list(bars.values()), loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle(f"Times as fast as the plain expression, forward plus backward\n{self._setting}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=100)
        except OSError as error:
            raise UsageError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another path.") from error


def plot_path(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise UsageError(f"A plot needs a file name that ends in .png, .svg or .pdf, not {str(path)!r}.")
    return path


def _cell(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)
