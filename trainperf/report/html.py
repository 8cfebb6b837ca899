"""One self-contained HTML page for a comparison, a diagnosis or a tuning."""

import shlex
import time
from pathlib import Path
from typing import Any

from trainperf._utils.files import write_atomically
from trainperf.records import metrics
from trainperf.records.project_output import Report, without_project_output
from trainperf.report.terminal import duration, figure

REPORT_FILE = "report.html"


def write_page(path: Path, template: str, report: Report, **context: Any) -> None:
    """The template sees the report as `about`, without the project's output."""
    import jinja2

    pages = jinja2.Environment(loader=jinja2.PackageLoader("trainperf.report", "."), autoescape=True)
    pages.filters |= {"figure": figure, "shell": shlex.join}
    pages.globals |= {"names": metrics, "duration": duration, "date": time.strftime("%Y-%m-%d %H:%M")}
    write_atomically(path, pages.get_template(template).render(about=without_project_output(report), **context))
    report.report = str(path)
