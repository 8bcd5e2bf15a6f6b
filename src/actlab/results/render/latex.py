"""A result as LaTeX tables that need no package."""

import re

from actlab.results.render import sentences, tables
from actlab.results.render.answer import answer
from actlab.results.statistics.analysis import Analysis

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After the \\ that ends a row, a bare [ or * would be read as its argument. ` makes ligatures.
    | {character: "{" + character + "}" for character in "[]*`"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "²": r"\textsuperscript{2}",
    }
)


def render(result: Analysis) -> str:
    context = sentences.context(result.setup)
    opening = [answer(result), context and f"Setup: {context}.", *sentences.notes(result)]
    first, *rest = tables.tables(result)
    floats = [_float(first, " ".join([*opening, *sentences.footnotes(result)]))]
    return "\n\n".join(floats + [_float(table, f"{table.caption}.") for table in rest]) + "\n"


def escape(text: str) -> str:
    """`text` on one line, with nothing that TeX would act on."""
    line = " ".join(sentences.printable(text).split()).translate(_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", line)


def _float(table: tables.Table, caption: str) -> str:
    def cell(text: str, kind: str) -> str:
        return re.sub(r"^-(?=\d)", "$-$", escape(text)) if kind == "number" else escape(text)

    header, *rows = (" & ".join(map(cell, row, table.kinds)) + r" \\" for row in (table.header, *table.rows))
    columns = "".join("r" if kind == "number" else "l" for kind in table.kinds)
    lines = [r"\begin{table}[ht]", r"\centering", rf"\caption{{{escape(caption)}}}"]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}"])
