"""The command line: parses, calls, prints. Commands import what they need when they run, to start quickly."""

import gc
import io
import sys

import typer

from actlab import __version__
from actlab.cli import bench, commands, convert
from actlab.common.imports import after_import
from actlab.errors import UsageError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"actlab {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Should your network use squared ReLU, or another activation? Start with: actlab reproduce --quick"""


app.command()(commands.reproduce)
app.command()(commands.compare)
app.command()(commands.train)
app.command()(commands.report)
app.command()(commands.judge)
app.command("list")(commands.list_)
app.command()(convert.convert)
app.command()(bench.bench)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows cannot carry every character
    if "torch" not in sys.modules:
        # Collecting PyTorch's objects takes half a second at exit. A user's, made later, still are.
        after_import("torch", lambda _: gc.freeze())
    try:
        app(arguments, prog_name="actlab", obj=arguments)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
