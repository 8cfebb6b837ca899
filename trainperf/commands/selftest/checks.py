"""A check's outcome, and the check of one setting."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainperf.commands.selftest.cases import Case
from trainperf.files import read_json
from trainperf.seen import SEEN_FILE, Seen
from trainperf.settings import Settings
from trainperf.supervisor.session import Session
from trainperf.trial import Options, Recipe, Result, Trial

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_PROJECTS = "trainperf.worker.selftest.projects"
_TIMEOUT_SECONDS = 300
# A GPU's kernels add in an order that changes from run to run.
_GPU_TOLERANCE = 1e-4


@dataclass
class Verdict:
    name: str
    status: str
    detail: str
    seconds: float = 0.0
    traceback: str | None = None


@dataclass(frozen=True)
class Devices:
    accelerator: str
    count: int  # on a CPU, ranks share the cores


class TrialFailed(Exception):
    def __init__(self, result: Result) -> None:
        super().__init__(f"Its trial is {result.status}: {result.reason}")
        self.result = result


def project_trial(project: str, settings: dict[str, Any], task: str, args: dict[str, Any], **trainer: Any) -> Trial:
    recipe = Recipe(name="custom", target=f"{_PROJECTS}:{project}", args=args, trainer={"max_epochs": 2} | trainer)
    options = Options(timeout=_TIMEOUT_SECONDS, save="none", check=False)
    return Trial(recipe=recipe, settings=Settings(**settings), options=options, task=task)


def finished(session: Session, trial: Trial, name: str) -> Result:
    if (result := session.run(trial, name)).status != "ok":
        raise TrialFailed(result)
    return result


def seen_in(result: Result) -> Seen:
    return Seen(**read_json(Path(result.folder or "", SEEN_FILE)))


def check_setting(session: Session, devices: Devices, case: Case) -> tuple[str, str]:
    """The status and the detail."""
    on_gpu, ranks = devices.accelerator == "cuda", case.settings.get("devices", 1)
    if case.needs_gpu and not on_gpu:
        return SKIPPED, "It needs an NVIDIA GPU."
    if on_gpu and ranks > devices.count:
        return SKIPPED, f"It needs {ranks} GPUs."
    settings = {"accelerator": devices.accelerator} | case.settings
    try:
        result = finished(session, project_trial(case.project, settings, "prove", case.args, **case.trainer), case.name)
    except TrialFailed as failure:
        if case.optional and failure.result.status == "unsupported":
            return SKIPPED, failure.result.reason or ""
        raise
    for key, reason in result.no_effect.items():
        return SKIPPED if case.optional else FAILED, f"{key} had no effect: {reason}."
    seen, tolerance = seen_in(result), max(case.tolerance, _GPU_TOLERANCE if on_gpu else 0)
    if not case.took_effect(seen, result):
        return FAILED, f"The setting did not take effect. {seen}"
    parity = f"differ from plain Lightning's by {seen.error:.1g} (at most {tolerance:g}), and moved by {seen.moved:.1g}"
    # Parity means something only if training moved the weights much further than the tolerance.
    is_same = seen.error <= tolerance and seen.moved > 10 * max(tolerance, 1e-3)
    return PASSED if is_same else FAILED, f"It took effect. The weights {parity}."
