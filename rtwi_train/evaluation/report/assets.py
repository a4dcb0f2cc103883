"""The templates, styles and scripts in page/."""

from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

TEMPLATES = Environment(loader=PackageLoader(__package__, "page"), autoescape=True, undefined=StrictUndefined)


def _read(*names: str) -> str:
    return "\n".join(files(__package__).joinpath(f"page/{name}").read_text("utf-8") for name in names)


STYLE = _read("page.css", "uplot/uPlot.min.css")
# Every page is a copy of uPlot, so it carries the licence.
CHART_SCRIPT = f"/*\n{_read('uplot/LICENSE')}\n*/\n{_read('uplot/uPlot.iife.min.js', 'charts.js')}"
SCRIPT = CHART_SCRIPT + _read("dom.js", "image.js", "turns.js", "vote.js", "pay.js", "question.js", "browser.js")
