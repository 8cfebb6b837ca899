"""A configuration that `bench`, `diagnose` or `tune` tries, and the short untimed trial that it gets first."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from trainperf._utils.files import read_json
from trainperf.errors import OutOfTime, Unsupported
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import OUTCOME_FILE, WHOLE_RUN_FILE, Result, Trial
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.launcher import Job
from trainperf.supervisor.session import Session, check_before_launch


@dataclass(eq=False)
class Candidate:
    trial: Trial
    label: str
    result: Result = field(default_factory=lambda: Result(status="ok"))
    steps_only: bool = False  # leave the start of each epoch out of the rates

    # One entry for each timed round.
    rates: list[float] = field(default_factory=list)  # samples per second
    drifts: list[float] = field(default_factory=list)  # log(the first half's rate / the second half's)
    faults: list[float] = field(default_factory=list)  # page faults per step

    latencies: list[float] = field(default_factory=list)  # seconds of each timed batch, in inference
    timed_seconds: float = 0.0
    warmup_seconds: float = math.inf  # the shortest time that a process took to start and warm up

    @property
    def ok(self) -> bool:
        return self.result.status == "ok"

    @property
    def is_inference(self) -> bool:
        return self.trial.options.mode == "inference"

    def speedups_over(self, baseline: "Candidate") -> list[float]:
        """One for each round in which both were timed."""
        return [rate / reference for rate, reference in zip(self.rates, baseline.rates, strict=False)]

    def check_settings(self) -> bool:
        """False, with the refusal as its result, if its settings cannot be combined."""
        try:
            check_before_launch(self.trial)
        except Unsupported as refusal:
            self.result = Result(status="unsupported", reason=str(refusal))
            return False
        return True

    def set_first_result(self, result: Result) -> None:
        """Later trials reuse the size that `micro_batch_size=auto` found, and do not search for it again."""
        self.result = result
        if self.ok and self.trial.settings.micro_batch_size == "auto" and not self.is_inference:
            self.trial = self.trial.with_settings(micro_batch_size=result.ran.micro_batch_size)

    def fail(self, outcome: Result) -> None:
        """Keeps the metrics and applied settings of its earlier trials."""
        self.result = replace(self.result, status=outcome.status, reason=outcome.reason, traceback=outcome.traceback)

    def interrupt(self, stop: BaseException) -> None:
        self.fail(Result(status="interrupted", reason=str(stop) or "The command was stopped."))

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks it as interrupted if Ctrl-C or the deadline ends the block."""
        try:
            yield
        except (KeyboardInterrupt, OutOfTime) as stop:
            self.interrupt(stop)
            raise


@contextlib.contextmanager
def launched(session: Session, trial: Trial, folder: Path | None = None) -> Iterator[Job]:
    """The trial's processes are killed at the end of the block. Without a `folder`, its files are thrown away."""
    with _or_temporary(session, folder) as folder:
        job = session.launcher.start(trial, folder)
        try:
            yield job
        finally:
            session.launcher.kill(job)


def dry_run(
    session: Session,
    candidate: Candidate,
    folder: Path | None = None,
    task: str | None = None,
    seconds: float | None = None,
) -> None:
    """Run a few untimed steps, which show whether the candidate works, which settings apply, and its peak memory."""
    if candidate.check_settings():
        task = task or ("inference_pilot" if candidate.is_inference else "pilot")
        with launched(session, replace(candidate.trial, task=task, seconds=seconds), folder) as job:
            candidate.set_first_result(session.watch(job, f"{candidate.label}: first steps"))


def run_survey(
    session: Session, candidate: Candidate, seconds: float, folder: Path | None = None, task: str = "survey"
) -> WholeRun | None:
    """A dry run of a few shortened epochs, which predicts the time of the whole run. None if the trial failed."""
    with _or_temporary(session, folder) as folder:
        (folder / OUTCOME_FILE).unlink(missing_ok=True)
        dry_run(session, candidate, folder, task, seconds)
        return surveyed_run(folder) if candidate.ok else None


def surveyed_run(folder: Path) -> WholeRun | None:
    content = read_json(folder / WHOLE_RUN_FILE)
    return WholeRun.from_json(content) if content else None


def survey_failed_note(reason: str | None) -> Note:
    text = f"Validation and the rest of the run were not timed, since training with shortened epochs failed: {reason}"
    return Note(text, NoteKind.NOT_MEASURED)


@contextlib.contextmanager
def _or_temporary(session: Session, folder: Path | None) -> Iterator[Path]:
    with contextlib.nullcontext(folder) if folder else TemporaryDirectory(dir=session.launcher.scratch) as name:
        yield Path(name)
