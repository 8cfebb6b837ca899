"""Remove what the project printed or raised from a record, before it is uploaded or put in a report.

A project's output may hold anything, so it stays on the terminal and in the trial's private folder.
"""

import copy
import dataclasses
import re
from typing import Any, TypeVar

from trainperf.records.notes import Note
from trainperf.records.serialization import SCHEMA, Record

T = TypeVar("T")

# The fields, of any record, in which trainperf's own sentences may go on to quote the project.
_QUOTING_FIELDS = {
    *("reason", "cause", "notes", "no_effect", "switched_off", "left_out"),
    *("outcome", "skipped", "quality_reason", "not_helping", "why_not_fused", "channels_last_breaks"),
}
_WITHHELD = "(the rest is in the trial's folder)"
# A quote runs to the end of its text. Each alternative matches the last words before it.
_BEFORE_QUOTE = re.compile(
    r"""
      Its\ last\ line(?=:) | Traceback(?=\ \(most\ recent)
    | an\ error(?=\ \() | cannot\ be\ loaded(?=:) | DALI\ failed(?=:)
    | (?:[Ee]rror|Exception|Exit|Warning)(?=:\ |\()                          # an exception, known by its name,
    | \b[A-Z]\w+(?=\([fb]?['"{\[])                                           # by its repr,
    | (?:^|[:.]\ |\(|\bwith\ |\braised\ )(?:[A-Z][a-z\d]*){2,}(?=:\ )        # or by its place in the sentence
    | ^(?:Rank\ \d+:\ )?\w+(?=:\ )
    """,
    re.VERBOSE,
)


@dataclasses.dataclass(kw_only=True)
class Report(Record):
    """What a command concludes. People pass its JSON around, so that holds none of the project's output."""

    notes: list[str] = dataclasses.field(default_factory=list)
    # What was measured, and where.
    workload: dict[str, str] = dataclasses.field(default_factory=dict)
    hardware: str = ""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    report: str | None = None  # the path of its HTML page

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **without_project_output(super().to_json())}


def without_project_output(record: T, may_quote: bool = False) -> T:
    """A copy of a dataclass, or of its JSON, with no traceback and with each exception cut after its type."""
    value: Any = record
    if isinstance(value, str) and may_quote and (before := _BEFORE_QUOTE.search(value)):
        text = f"{value[: before.end()]} {_WITHHELD}"
        value = Note(text, value.kind) if isinstance(value, Note) else text
    elif isinstance(value, list):
        value = [without_project_output(item, may_quote) for item in value]
    elif isinstance(value, dict):
        value = {key: _field(key, item, may_quote) for key, item in value.items()}
    elif dataclasses.is_dataclass(value) and not value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        value = copy.copy(value)
        vars(value).update(without_project_output(vars(value), may_quote))
    return value


def _field(key: str, value: Any, may_quote: bool) -> Any:
    if key in ("config", "workload"):  # its keys are the user's, and not fields
        return value
    return None if key == "traceback" else without_project_output(value, may_quote or key in _QUOTING_FIELDS)
