"""Run the survey: a few shortened epochs, from which the time of the whole run is predicted."""

from pathlib import Path

from trainperf._utils.files import read_json
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import WHOLE_RUN_FILE
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.candidate import Candidate, dry_run
from trainperf.supervisor.session import Session


def run_survey(
    session: Session, candidate: Candidate, folder: Path, seconds: float, times_checkpoint: bool = True
) -> WholeRun | None:
    """It also serves as the candidate's dry run. None if the trial failed."""
    dry_run(session, candidate, folder, "survey" if times_checkpoint else "survey_without_saving", seconds)
    content = read_json(folder / WHOLE_RUN_FILE) if candidate.ok else None
    return WholeRun.from_json(content) if content else None


def survey_failed_note(reason: str | None) -> Note:
    text = f"Validation and the rest of the run were not timed, since training with shortened epochs failed: {reason}"
    return Note(text, NoteKind.NOT_MEASURED)
