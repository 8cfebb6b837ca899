"""A comparison as a terminal table, an HTML page, Markdown or CSV."""

import csv
import dataclasses
import io
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from trainperf.analysis.comparison import Comparison, Row
from trainperf.records import metrics
from trainperf.records.metrics import direction_sentence
from trainperf.records.project_output import without_project_output
from trainperf.report.html import write_page
from trainperf.report.terminal import figure, format_quality, quality_header, table

_NOT_IN_CSV = ("rates", "curves")


def _verdict(row: Row) -> str:
    if row.status != "ok":
        return row.status
    if not row.other_workload:
        return row.verdict
    return f"{row.changed[0]} differs" if row.changed[:1] in (["code"], ["data"]) else "other workload"


def _speedup(row: Row) -> str:
    if row.speedup is None:
        return "-"
    if row.speedup_low is None or row.speedup_high is None or row.verdict == "baseline":
        return f"{row.speedup:.2f}x"
    return f"{row.speedup:.2f}x ({row.speedup_low:.2f}-{min(row.speedup_high, 99):.2f})"


def _quality(row: Row, metric: str | None) -> str:
    text = format_quality(row.quality, metric)
    if row.quality_diff is None:
        return text
    scale, digits = (100, ".1f") if metric == metrics.VAL_ACCURACY else (1, ".2g")
    spread = "" if row.quality_high is None else f"±{scale * (row.quality_high - row.quality_diff):{digits}}"
    return f"{text} {scale * row.quality_diff:+{digits}}{spread}"


def cells(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    """The headers and rows, without the columns that are empty."""
    has_ratios = len(comparison.rows) == 1 or not all(row.other_workload for row in comparison.rows[1:])
    columns: dict[str, Callable[[Row], str]] = {
        "settings": lambda row: f"{row.label} †" if row.pareto and len(comparison.rows) > 1 else row.label,
        "n": lambda row: str(row.runs),
        "samples/s": lambda row: figure(row.samples_per_s),
        "speedup": _speedup if has_ratios else lambda row: "-",
        "verdict": _verdict,
        "p50/95/99 ms": lambda row: "/".join(map(figure, (row.latency_p50_ms, row.latency_p95_ms, row.latency_p99_ms))),
        "peak MB": lambda row: figure(row.peak_mb),
        # The space keeps a metric called `target` or `n` apart from that column.
        f"{quality_header(comparison.metric)} ": lambda row: _quality(row, comparison.metric),
        "target": lambda row: "-" if row.time_to_target_s is None else f"{figure(row.time_to_target_s)} s",
    }
    shown = {name: [cell(row) for row in comparison.rows] for name, cell in columns.items()}
    shown = {name.strip(): texts for name, texts in shown.items() if any(text.strip("-/") for text in texts)}
    return ["#", *shown], [[str(i), *row] for i, row in enumerate(zip(*shown.values(), strict=True), 1)]


def numbered_notes(notes_of_rows: list[list[str]]) -> list[str]:
    """Each note once, after the numbers of the rows that have it, unless all of them do."""
    rows = defaultdict(list)
    for number, notes in enumerate(notes_of_rows, 1):
        for note in notes:
            rows[note].append(f"#{number}")
    return [note if len(who) == len(notes_of_rows) else f"{', '.join(who)}: {note}" for note, who in rows.items()]


def footnotes(comparison: Comparison) -> list[str]:
    notes = numbered_notes([row.notes for row in comparison.rows])
    notes += comparison.notes
    if any(row.quality is not None for row in comparison.rows):
        notes.append(direction_sentence(comparison.metric, comparison.goal))
    return notes


def legend(comparison: Comparison) -> str:
    unit = "rounds of fresh processes" if comparison.kind == "bench" else "runs"
    text = f"n: {unit}. Intervals are 95% for all rows together; `same` is within {comparison.margin:.0%}."
    if len(comparison.rows) > 1 and any(row.pareto for row in comparison.rows):
        text += " †: no other row is as good on all of speed, memory and quality."
    if any(row.time_to_target_s for row in comparison.rows):
        text += f" target: training time until {comparison.metric} reaches {comparison.target:.4g}."
    return text


def print_comparison(out: Console, comparison: Comparison) -> None:
    out.print()
    out.print(table(*cells(comparison), text_columns=2))
    out.print()
    for text in (*footnotes(comparison), legend(comparison)):
        out.print(text, soft_wrap="\n" in text)
    if comparison.report:
        out.print(f"Report: {comparison.report}", soft_wrap=True)
    out.print()
    for failure in comparison.failures:
        out.print(f"Gate failed: {failure}", style="bold red")
    out.print(comparison.recommendation, style="bold")


def write_comparison(path: Path, comparison: Comparison) -> None:
    from trainperf.report.charts import charts  # matplotlib is slow to load

    shown = without_project_output(comparison)
    headers, rows = cells(shown)
    text = {"headers": headers, "rows": rows, "notes": footnotes(shown), "legend": legend(shown)}
    write_page(path, "comparison.html", comparison, charts=charts(shown), **text)


def as_markdown(comparison: Comparison) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))

    comparison = without_project_output(comparison)
    headers, rows = cells(comparison)
    lines = [f"| {' | '.join(map(plain, row))} |" for row in (headers, *rows)]
    lines.insert(1, "|--|:--|" + "--:|" * (len(headers) - 2))
    notes = [
        *(f"Gate failed: {failure}" for failure in comparison.failures),
        *footnotes(comparison),
        legend(comparison),
    ]
    return "\n".join([*lines, "", *(f"- {plain(note)}" for note in notes), "", plain(comparison.recommendation), ""])


def as_csv(comparison: Comparison) -> str:
    def cell(value: object) -> object:
        value = " ".join(value) if isinstance(value, list) else value
        # A spreadsheet would run it as a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value

    names = [field.name for field in dataclasses.fields(Row) if field.name not in _NOT_IN_CSV]
    text = io.StringIO()
    rows = without_project_output(comparison.rows)
    csv.writer(text).writerows([names, *([cell(getattr(row, name)) for name in names] for row in rows)])
    return text.getvalue()
