"""Run the survey that predicts the time of a whole run."""

from dataclasses import replace
from pathlib import Path

from trainperf._utils.files import read_json
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import WHOLE_RUN_FILE
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.rounds import Side, pilot
from trainperf.supervisor.session import Session


def survey(session: Session, side: Side, folder: Path, seconds: float, saves: bool = True) -> WholeRun | None:
    """Leaves what a pilot would in `side.result`. None if the trial failed."""
    surveyed = Side(replace(side.trial, seconds=seconds), side.label)
    pilot(session, surveyed, folder, task="survey" if saves else "survey_without_saving")
    side.result, side.trial = surveyed.result, replace(surveyed.trial, seconds=None)
    content = read_json(folder / WHOLE_RUN_FILE) if side.ok else None
    return WholeRun.from_json(content) if content else None


def not_surveyed(reason: str | None) -> Note:
    text = f"Validation and the rest of the run were not timed, since short epochs failed: {reason}"
    return Note(text, NoteKind.NOT_MEASURED)
