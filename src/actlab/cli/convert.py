"""actlab convert"""

import json
import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from actlab.cli.output import Json
from actlab.common.wording import duration

if TYPE_CHECKING:
    from actlab.models.convert import Progress

_LINES = 40


def convert(
    model: Annotated[str, Argument(metavar="MODEL", help="A causal language model: a hub name or a folder.")],
    data: Annotated[
        str, Option(metavar="PATH", help="A file or folder of text like that it will be used on.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, or that of a run to resume.")],
    to: Annotated[str, Option(metavar="NAME", help="relu2 or relu.")] = "relu2",
    budget: Annotated[str, Option(metavar="TIME", help="How long to take, such as 90s, 20m or 2h.")] = "20m",
    zeros: Annotated[float, Option(metavar="SHARE", help="The share of zeros to reach.")] = 0.8,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu, mps, cuda or cuda:N. Default: a GPU if there is one.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Seeds the order of the text and all sampling.")] = 0,
    as_json: Json = False,
) -> None:
    """Move a pretrained Hugging Face language model to ReLU², so that most of its units are zero."""
    from actlab.data.text import load_text
    from actlab.models.convert.pretrained import CHECKPOINT, HELD_OUT_BYTES, convert_pretrained
    from actlab.tasks.devices import pick_device

    corpus, out = load_text(data), out.expanduser()
    for note in corpus.notes:
        print(note, file=sys.stderr)
    if (out / CHECKPOINT).exists():
        print(f"Resuming the conversion in {out}.", file=sys.stderr)
    text, held_out = corpus.split("test", HELD_OUT_BYTES)
    try:
        with redirect_stdout(sys.stderr):
            result = convert_pretrained(
                model,
                to,
                text,
                held_out,
                out,
                budget=budget,
                zeros=zeros,
                device=pick_device(device),
                seed=seed,
                progress=_progress_lines(),
            )
    except KeyboardInterrupt:
        again = " Run the same command to resume." if (out / CHECKPOINT).exists() else ""
        print(f"Interrupted.{again}", file=sys.stderr)
        raise Exit(130) from None
    print(json.dumps(result.to_dict()) if as_json else result, flush=True)
    print(f"\nModel: {out}", file=sys.stderr)


def _progress_lines() -> Callable[["Progress"], None]:
    """Prints a line at each new stage, and at even steps through the budget, a minute apart at most."""
    stage, due = "", -math.inf

    def show(now: "Progress") -> None:
        nonlocal stage, due
        if now.stage != stage or now.seconds >= due:
            stage, due = now.stage, now.seconds + min(now.budget / _LINES, 60)
            figures = "" if now.loss is None else f": loss {now.loss:.3g}, zeros {now.zeros:.1%}"
            print(f"[{duration(now.seconds)} of {duration(now.budget)}] {stage}{figures}", file=sys.stderr)

    return show
