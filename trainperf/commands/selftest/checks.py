"""What all checks share: the record of their outcome, and how to run one of the self-test's small projects."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainperf._utils.files import read_json
from trainperf.records.observations import OBSERVATIONS_FILE, Observations
from trainperf.records.trial import Options, Recipe, Result, Trial
from trainperf.settings import Settings
from trainperf.supervisor.session import Session

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_PROJECTS = "trainperf.worker.selftest.projects"
_TIMEOUT_SECONDS = 300


@dataclass
class CheckResult:
    name: str
    status: str
    detail: str
    seconds: float = 0.0
    traceback: str | None = None
    seen: Observations | None = None


@dataclass(frozen=True)
class Devices:
    accelerator: str
    gpus: int
    parallel_trials: int = 1  # for checks that time nothing


class CheckTrialError(Exception):
    def __init__(self, result: Result) -> None:
        super().__init__(f"Its trial is {result.status}: {result.reason}")
        self.result = result


class CommandFailed(Exception):
    def __init__(self, text: str, output: str) -> None:
        super().__init__(text)
        self.output = output


def project_trial(project: str, settings: dict[str, Any], task: str, args: dict[str, Any], **trainer: Any) -> Trial:
    recipe = Recipe(name="custom", target=f"{_PROJECTS}:{project}", args=args, trainer={"max_epochs": 2} | trainer)
    options = Options(timeout=_TIMEOUT_SECONDS, save="none", check=False)
    if project == "own_photos":  # its cases count the files that are opened, and the guard opens some too
        settings = {"guard": "none"} | settings
    return Trial(recipe=recipe, settings=Settings(**settings), options=options, task=task)


def run_or_raise(session: Session, trial: Trial, name: str) -> Result:
    if (result := session.run(trial, name)).status != "ok":
        raise CheckTrialError(result)
    return result


def seen_in(result: Result) -> Observations:
    return Observations(**read_json(Path(result.folder or "", OBSERVATIONS_FILE)))
