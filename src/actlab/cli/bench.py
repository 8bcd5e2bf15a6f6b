"""actlab bench"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from actlab.errors import UsageError


def bench(
    names: Annotated[
        list[str] | None, Argument(metavar="NAME", help="Activations or file.py:function. Default: all.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="fp32, bf16 or fp16. Default: bf16 on a GPU, else fp32.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="ROWSxCOLS", help="Time this shape in place of the usual ones. May be repeated."),
    ] = None,
    quick: Annotated[bool, Option("--quick", help="The three main squares, small and large.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also save a plot: .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")] = False,
) -> None:
    """Time the activations on this machine, beside the plain expression, torch.compile and Liger."""
    from actlab.tools.bench.result import plot_path
    from actlab.tools.bench.timing import bench as run

    shapes = [_parse_shape(text) for text in shape or ()]
    plot = plot_path(plot) if plot else None
    with redirect_stdout(sys.stderr):
        result = run(names, device, dtype, quick, progress=print, shapes=shapes)
    print(json.dumps(result.to_dict()) if as_json else result, flush=True)
    if plot:
        result.save_plot(plot)
        print(f"\nPlot: {plot}", file=sys.stderr)


def _parse_shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.split("x"))
    except ValueError:
        raise UsageError(f"--shape takes sizes with x between, such as 4096x1024, not {text!r}.") from None
