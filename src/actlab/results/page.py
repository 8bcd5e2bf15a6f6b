"""A result as HTML: the whole report, and the tables alone for a notebook."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from actlab.results import plots, words
from actlab.results.result import Result
from actlab.results.rows import last_line, score_of

_TEMPLATES = Environment(
    loader=PackageLoader("actlab.results"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"words": words, "plots": plots, "last_line": last_line, "score_of": score_of}


def page(result: Result) -> str:
    template = _TEMPLATES.get_template("report.html")
    return template.render(result=result, numbers=words.Numbers(result))


def fragment(result: Result) -> str:
    return _TEMPLATES.get_template("summary.html").render(result=result)
