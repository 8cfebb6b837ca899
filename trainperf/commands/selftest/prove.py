"""Run the cases of cases.py and judge them. Nothing here is timed, so trials run in parallel where there is room."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainperf._utils import pauses
from trainperf.commands.selftest.cases import Case
from trainperf.commands.selftest.checks import (
    FAILED,
    PASSED,
    SKIPPED,
    CheckResult,
    CheckTrialError,
    Devices,
    project_trial,
    seen_in,
)
from trainperf.records.observations import Observations
from trainperf.records.trial import Result
from trainperf.supervisor.launcher import Job
from trainperf.supervisor.session import Session, seconds_running

# A GPU's kernels add in an order that changes from run to run.
_GPU_TOLERANCE = 1e-4


def prove_cases(session: Session, devices: Devices, cases: list[Case]) -> Iterator[CheckResult]:
    """Yields each verdict as its trial ends."""
    waiting = list(cases)
    running: dict[Job, Case] = {}
    while waiting or running:
        if waiting and (reason := _why_skipped(waiting[0], devices)):
            yield CheckResult(waiting.pop(0).name, SKIPPED, reason)
        elif waiting and _has_room(waiting[0], list(running.values()), devices):
            case = waiting.pop(0)
            settings = {"accelerator": devices.accelerator} | case.settings
            trial = project_trial(case.project, settings, "prove", case.args, **case.trainer)
            running[session.launcher.start(trial, Path(tempfile.mkdtemp(dir=session.launcher.scratch)))] = case
            session.watcher.progress(case.name)
        else:
            session.launcher.wait(0.5)
        for job in list(running):
            seconds = seconds_running(job, pauses.clock())
            if result := _outcome(session, job, seconds):
                case = running.pop(job)
                seen = seen_in(result) if result.status == "ok" else None
                status, detail = _judge(case, result, seen, devices)
                yield CheckResult(case.name, status, detail, round(seconds, 1), result.traceback, seen)


def _ranks(case: Case) -> int:
    return case.settings.get("devices", 1)


def _why_skipped(case: Case, devices: Devices) -> str | None:
    if devices.accelerator != "cuda":
        return "It needs an NVIDIA GPU." if case.needs_gpu else None
    return f"It needs {_ranks(case)} GPUs." if _ranks(case) > devices.gpus else None


def _has_room(case: Case, running: list[Case], devices: Devices) -> bool:
    """Only one distributed trial runs at a time, since two on the same GPUs could deadlock."""
    would_clash = _ranks(case) > 1 and any(_ranks(other) > 1 for other in running)
    return len(running) < devices.parallel_trials and not would_clash


def _outcome(session: Session, job: Job, seconds: float) -> Result | None:
    timeout = job.trial.options.timeout
    if not job.ended:
        return session.time_out(job, timeout) if timeout and seconds > timeout else None
    result = job.outcome()
    result.folder = str(job.folder)
    return result


def _judge(case: Case, result: Result, seen: Observations | None, devices: Devices) -> tuple[str, str]:
    """The status and the detail."""
    if case.optional and result.status == "unsupported":
        return SKIPPED, result.reason or ""
    if seen is None:
        return FAILED, str(CheckTrialError(result))
    if result.no_effect:
        key, reason = next(iter(result.no_effect.items()))
        return SKIPPED if case.optional else FAILED, f"{key} had no effect: {reason}."
    tolerance = max(case.tolerance, _GPU_TOLERANCE if devices.accelerator == "cuda" else 0)
    if not case.took_effect(seen, result):
        return FAILED, "The setting did not take effect."
    # Parity means something only if training moved the weights much further than the tolerance.
    is_same = seen.error <= tolerance and seen.moved > 10 * max(tolerance, 1e-3)
    if not is_same:
        gap = f"{seen.error:.2g} from plain Lightning's, which moved by {seen.moved:.2g}; the limit is {tolerance:g}"
        return FAILED, f"It took effect. But the weights are {gap}."
    return PASSED, f"It took effect. The weights are within {seen.error:.1g} of plain Lightning's."
