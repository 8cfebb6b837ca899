"""Run the checks on the devices that torch finds."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from trainperf._utils import machine, nvml, pauses
from trainperf.commands.selftest.cases import CASES
from trainperf.commands.selftest.checks import (
    FAILED,
    CheckResult,
    CheckTrialError,
    CommandFailed,
    Devices,
    project_trial,
    run_or_raise,
    seen_in,
)
from trainperf.commands.selftest.guard import GUARD_CHECKS, GuardChecks
from trainperf.commands.selftest.journeys import JOURNEYS, JourneyChecks
from trainperf.commands.selftest.measurements import MeasurementChecks
from trainperf.commands.selftest.prove import prove_cases
from trainperf.errors import ConfigError, did_you_mean
from trainperf.records.trial import Options
from trainperf.supervisor.scratch import scratch_folder
from trainperf.supervisor.session import ProgressListener, Session

# The first check runs the stopwatch right before and after the benchmark, whose result the second check reuses.
_MEASUREMENTS = {
    "bench agrees with a stopwatch": MeasurementChecks.bench_agrees_with_a_stopwatch,
    "bench finds a slowdown": MeasurementChecks.bench_finds_a_slowdown,
    "run agrees with a stopwatch": MeasurementChecks.run_agrees_with_a_stopwatch,
    "memory matches the allocator": MeasurementChecks.memory_matches_the_allocator,
    "memory counts CUDA graphs": MeasurementChecks.memory_counts_cuda_graphs,
}
_MAX_PARALLEL_TRIALS = 4
NAMES = [*(case.name for case in CASES), *GUARD_CHECKS, *JOURNEYS, *_MEASUREMENTS]


def chosen_names(words: list[str]) -> list[str]:
    """The checks with one of the words in their names. Without words, all of them."""
    for word in words:
        if not any(word in name for name in NAMES):
            raise ConfigError(f"No check has {word} in its name.{did_you_mean(word, NAMES)}")
    return [name for name in NAMES if not words or any(word in name for word in words)]


def run_checks(names: list[str], watcher: ProgressListener) -> Iterator[CheckResult]:
    """It leaves nothing behind: no MLflow run, no trial folder and no cached image."""
    with (
        scratch_folder() as scratch,
        mock.patch.dict("os.environ", TRAINPERF_CACHE=str(Path(scratch, "cache"))),
        Session(Options(), watcher, scratch=Path(scratch)) as session,
    ):
        try:
            devices = find_devices(session)
        except CheckTrialError as failure:
            yield CheckResult("a plain training", FAILED, str(failure), traceback=failure.result.traceback)
            return
        yield from verdicts(session, devices, names)


def find_devices(session: Session) -> Devices:
    """It takes a trial, since only worker processes load torch."""
    seen = seen_in(run_or_raise(session, project_trial("mlp", {}, "prove", {}), "looking for devices"))
    # Each process that uses CUDA takes some hundred MB of the device before it holds a tensor.
    can_share = seen.device == "cuda" and all(gpu.memory > 2**33 and not gpu.exclusive for gpu in nvml.gpus())
    parallel_trials = max(1, min(_MAX_PARALLEL_TRIALS, machine.cores() // 2)) if can_share else 1
    return Devices(seen.device, seen.gpus, parallel_trials)


def verdicts(session: Session, devices: Devices, names: list[str]) -> Iterator[CheckResult]:
    with session.device(project_trial("mlp", {"accelerator": devices.accelerator, "devices": 2}, "prove", {})):
        yield from prove_cases(session, devices, [case for case in CASES if case.name in names])
    yield from _run_each(GuardChecks(session, devices), GUARD_CHECKS, names)
    yield from _run_each(JourneyChecks(session, devices), JOURNEYS, names)
    yield from _run_each(MeasurementChecks(session, devices), _MEASUREMENTS, names)


def _run_each(checks: object, methods: Mapping[str, Any], names: list[str]) -> Iterator[CheckResult]:
    for name in (name for name in methods if name in names):
        began = pauses.clock()
        try:
            verdict = CheckResult(name, *methods[name](checks))
        except CheckTrialError as failure:
            verdict = CheckResult(name, FAILED, str(failure), traceback=failure.result.traceback)
        except CommandFailed as failure:
            verdict = CheckResult(name, FAILED, str(failure), traceback=failure.output)
        except KeyError as missing:
            verdict = CheckResult(name, FAILED, f"The trial did not measure {missing}.")
        verdict.seconds = round(pauses.clock() - began, 1)
        yield verdict
