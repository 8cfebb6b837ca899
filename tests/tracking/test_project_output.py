"""What the project prints or raises stays in its trial's folder, which only its owner can open."""

import json

import pytest

from trainperf.analysis.grouping import compare_runs
from trainperf.records.notes import Note, NoteKind, has_note
from trainperf.records.project_output import without_project_output
from trainperf.records.trial import Result
from trainperf.report.comparison import as_csv, as_markdown, write_comparison
from trainperf.tracking import history

QUOTES = [
    "ValueError: said {}",
    "Rank 1: LoginFailed: said {}",
    "gaierror: said {}",
    "The command failed before it began to train: it exited with status 1. Its last line: said {}",
    "reading a few samples to check it raised Refused('said {}')",
    "a short run failed (BadLogin: said {})",
    "workers=2 won the search, but it is crashed: OSError: said {}",
    'Traceback (most recent call last):\n  File "t.py"\n    login("{}")',
]


@pytest.mark.parametrize("text", QUOTES)
def test_a_quote_is_cut_from_every_field(text):
    said = text.format("swordfish")
    result = Result(status="crashed", reason=said, traceback=said, no_effect={"cache": said})
    result.notes = [Note(said, NoteKind.DATA)]
    shared = without_project_output(result)
    assert "swordfish" not in json.dumps(shared.to_json()) and shared.reason.startswith(text[:8])
    assert has_note(shared.notes, NoteKind.DATA) and without_project_output(shared) == shared and result.reason == said


@pytest.mark.parametrize(
    "text",
    [
        "The command failed before it began to train: it exited with status 1.",
        "Gradients differ. At fault: compile. Likely cause: a hook.",
        "Synthetic data: there is no accuracy.",
        "BatchNorm sees only part of each batch. Try Trainer(log_every_n_steps=50).",
    ],
)
def test_our_own_sentences_stay_whole(text):
    assert without_project_output(Result(status="ok", notes=[text])).notes == [text]


def test_reports_and_files_of_a_crashed_run(tmp_path):
    ok = Result(status="ok", config={"seed": 0}, metrics={"speed/samples_per_s": 1})
    crashed = Result(status="crashed", config={"seed": 1}, reason="KeyError: swordfish", traceback="swordfish")
    comparison = compare_runs([("", [ok, crashed])])
    write_comparison(page := tmp_path / "report.html", comparison)
    for text in (page.read_text(), as_csv(comparison), as_markdown(comparison), json.dumps(comparison.to_json())):
        assert "KeyError" in text and "swordfish" not in text
    history.write_results(file := tmp_path / "out.json", [ok, crashed])
    assert "swordfish" in file.read_text() and not file.stat().st_mode & 0o077
    history.write_results(file, [ok])
    assert file.stat().st_mode == page.stat().st_mode
