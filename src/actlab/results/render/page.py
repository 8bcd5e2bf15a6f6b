"""A result as HTML: the whole report, and the tables alone for a notebook."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from actlab.results.render import plots, sentences, tables
from actlab.results.render.answer import answer
from actlab.results.render.numbers import Numbers, in_seconds
from actlab.results.statistics.analysis import Analysis
from actlab.results.statistics.summary import error_line, score_of

_TEMPLATES = Environment(
    loader=PackageLoader("actlab.results.render"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "answer": answer,
    "sentences": sentences,
    "tables": tables,
    "in_seconds": in_seconds,
    "plots": plots,
    "error_line": error_line,
    "score_of": score_of,
}


def render(result: Analysis) -> str:
    template = _TEMPLATES.get_template("report.html")
    return template.render(result=result, numbers=Numbers(result))


def fragment(result: Analysis) -> str:
    return _TEMPLATES.get_template("summary.html").render(result=result)
