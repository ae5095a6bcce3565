"""`evaluate`'s report as one HTML page that needs no other file."""

import base64
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from rlle.data.preprocessing import Preprocessing
from rlle.reports.documents import Document
from rlle.reports.evaluation import Judged
from rlle.reports.figures import Plot
from rlle.reports.formats import printable
from rlle.reports.page.galleries import galleries
from rlle.reports.page.plots import plots_of
from rlle.runtime.files import write_output

__all__ = ["plots_of", "render_page", "write_page"]


def render_page(
    report: Document, plots: list[Plot], known: Judged, ood: Mapping[str, Judged], preprocessing: Preprocessing
) -> str:
    environment = Environment(
        loader=PackageLoader("rlle.reports", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _percent, "data_uri": _data_uri, "text": printable}
    return environment.get_template("report.html").render(
        **{"ambiguous": None, "corruptions": None, "gates": [], **report},
        plots={plot.name: (plot, plot.save("svg")) for plot in plots},
        galleries=galleries(known, ood, report["model"]["classes"], preprocessing),
    )


def write_page(page: str, path: Path) -> None:
    write_output(path, page.encode(errors="backslashreplace"))


def _percent(share: float | None) -> str:
    return "\N{EN DASH}" if share is None else f"{share:.1%}"


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
