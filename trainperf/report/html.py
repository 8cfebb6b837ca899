"""One self-contained HTML page for a comparison or a diagnosis."""

import shlex
import time
from pathlib import Path
from typing import Any

from trainperf._utils.files import write_atomically
from trainperf.analysis.comparison import Comparison
from trainperf.records import metrics
from trainperf.records.project_output import without_project_output
from trainperf.report.comparison import cells, footnotes, legend
from trainperf.report.terminal import figure

REPORT_FILE = "report.html"


def write_page(path: Path, template: str, **context: Any) -> None:
    import jinja2

    pages = jinja2.Environment(loader=jinja2.PackageLoader("trainperf.report", "."), autoescape=True)
    pages.filters |= {"figure": figure, "shell": shlex.join}
    pages.globals["names"] = metrics
    write_atomically(path, pages.get_template(template).render(date=time.strftime("%Y-%m-%d %H:%M"), **context))


def write_comparison(path: Path, comparison: Comparison) -> None:
    from trainperf.report.charts import charts

    shown = without_project_output(comparison)
    headers, rows = cells(shown)
    text = {"headers": headers, "rows": rows, "notes": footnotes(shown), "legend": legend(shown)}
    write_page(path, "comparison.html", about=shown, charts=charts(shown), **text)
    comparison.report = str(path)
