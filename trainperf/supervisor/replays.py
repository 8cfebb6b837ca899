"""The supervisor's end of a warm process: a trial that has been surveyed, and then times settings on request."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from trainperf._utils import pauses
from trainperf._utils.files import read_json, write_json
from trainperf.records.replays import ANSWER_FILE, REQUEST_FILE, ReplayRequest
from trainperf.records.serialization import Record
from trainperf.records.trial import OUTCOME_FILE, Result, Trial
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.candidate import launched, surveyed_run
from trainperf.supervisor.launcher import Job
from trainperf.supervisor.session import Session
from trainperf.tracking.trial_folder import hide_messages

Measured = TypeVar("Measured", bound=Record)
_POLL_SECONDS = 0.01
# A process that ends by itself leaves its logs, and tells its server what to import for the next.
_STOP_SECONDS = 2


@dataclass
class WarmProcess:
    """If a request kills it, or is cut short, the next request starts it again."""

    session: Session
    trial: Trial
    restart_seconds: float = 0.0  # to its first request
    launch_seconds: float = 0.0  # the part of that before a trial runs: none if the command can be forked
    _job: Job | None = None
    _stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def is_running(self) -> bool:
        return self._job is not None

    def start(self, folder: Path | None = None) -> tuple[Result, WholeRun | None]:
        """Returns what its survey found."""
        requested = pauses.clock()
        job = self._job = self._stack.enter_context(launched(self.session, replace(self.trial, task="replays"), folder))
        with self._killed_on_error():
            outcome = job.folder / OUTCOME_FILE
            result = self.session.watch(job, "the first steps", enough=outcome.exists)
        run, started = surveyed_run(job.folder) if result.status == "ok" else None, job.started or requested
        self.launch_seconds = 0 if job.is_forked else started - requested
        self.restart_seconds = self.launch_seconds + pauses.clock() - started
        if run:
            outcome.unlink()  # so that a later death is not taken for success
        else:
            self._kill()
        return result, run

    def ask(self, request: ReplayRequest, kind: type[Measured]) -> tuple[Result, Measured | None]:
        """The result tells what came of the settings. There is no measurement unless it is ok."""
        self.session.check_time()
        if not self._job and (result := self.start()[0]).status != "ok":
            return result, None
        job, timeout = self._job, self.trial.options.timeout or math.inf
        assert job
        write_json(job.folder / REQUEST_FILE, request.to_json())
        began, path = pauses.clock(), job.folder / ANSWER_FILE
        with self._killed_on_error():
            while not (answer := read_json(path)):
                self.session.check_time()
                if job.ended or pauses.clock() - began > timeout:
                    result = self.session.outcome(job) if job.ended else self.session.time_out(job, timeout)
                    self._kill()
                    return result, None
                self.session.launcher.wait(_POLL_SECONDS)
        path.unlink()
        result = hide_messages(Result.from_json(answer[0]), self.session.secrets(self.trial))
        return result, answer[1] and kind.from_json(answer[1])

    def stop(self) -> None:
        if job := self._job:
            with self._killed_on_error():
                write_json(job.folder / REQUEST_FILE, ReplayRequest(kind="stop").to_json())
                deadline = pauses.clock() + _STOP_SECONDS
                while not job.ended and pauses.clock() < deadline:
                    self.session.launcher.wait(_POLL_SECONDS)
            self._kill()

    def _kill(self) -> None:
        if job := self._job:
            self._job = None
            self._stack.close()
            for name in (OUTCOME_FILE, REQUEST_FILE, ANSWER_FILE):
                (job.folder / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _killed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._kill()
            raise
