"""A result in GitHub's Markdown."""

import html
import re

from actlab.results.render import sentences, tables
from actlab.results.render.answer import answer
from actlab.results.statistics.analysis import Analysis

# Inline markup; an underscore that is not inside a word; and what GitHub makes an emoji or a link of.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@{}]|(?<![^\W_])_|_(?![^\W_])|:(?=[\w+-]+:|//)|(?<=www)\.", re.IGNORECASE)
_LIST_MARKER = re.compile(r"^(\d*)([-+=.)])")


def render(result: Analysis) -> str:
    head = [result.study.title, sentences.context(result.setup), *sentences.notes(result)]
    blocks = [f"**{escape(answer(result))}**", *(_paragraph(text) for text in head if text)]
    for table in tables.tables(result):
        if table.caption:
            blocks.append(f"{_paragraph(table.caption)}:")
        rule = ["---:" if kind == "number" else "---" for kind in table.kinds]
        header, *rows = ([escape(cell) for cell in row] for row in (table.header, *table.rows))
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
    blocks.append("\n".join(f"- {_paragraph(f'{arm}: {text}')}" for arm, text in sentences.findings(result)))
    blocks.append(_paragraph(" ".join(sentences.footnotes(result))))
    return "\n\n".join(filter(None, blocks)) + "\n"


def escape(text: str) -> str:
    """`text` on one line, with nothing that Markdown or HTML would act on."""
    line = " ".join(sentences.printable(text).split())
    return html.escape(_MARKUP.sub(r"\\\g<0>", line), quote=False)


def _paragraph(text: str) -> str:
    return _LIST_MARKER.sub(r"\1\\\2", escape(text))
