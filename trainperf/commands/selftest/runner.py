"""Run the checks on the devices that torch finds."""

from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from trainperf._utils import machine, nvml, pauses
from trainperf.commands.selftest.cases import CASES
from trainperf.commands.selftest.checks import (
    FAILED,
    Devices,
    TrialFailed,
    Verdict,
    finished,
    project_trial,
    seen_in,
)
from trainperf.commands.selftest.measuring import Measuring
from trainperf.commands.selftest.proving import prove_cases
from trainperf.errors import ConfigError, did_you_mean
from trainperf.records.trial import Options
from trainperf.supervisor.scratch import scratch_folder
from trainperf.supervisor.session import Session, Watcher

# The stopwatch comes first, so that it is read right before and after the bench that the next check shares.
_MEASURING = {
    "bench agrees with a stopwatch": Measuring.bench_agrees_with_a_stopwatch,
    "bench finds a slowdown": Measuring.bench_finds_a_slowdown,
    "run agrees with a stopwatch": Measuring.run_agrees_with_a_stopwatch,
    "memory matches the allocator": Measuring.memory_matches_the_allocator,
    "memory counts CUDA graphs": Measuring.memory_counts_cuda_graphs,
}
_MOST_AT_ONCE = 4
NAMES = [*(case.name for case in CASES), *_MEASURING]


def chosen_names(words: list[str]) -> list[str]:
    """The checks whose names hold any of the words, or with no words all."""
    for word in words:
        if not any(word in name for name in NAMES):
            raise ConfigError(f"No check has {word} in its name.{did_you_mean(word, NAMES)}")
    return [name for name in NAMES if not words or any(word in name for word in words)]


def run_checks(names: list[str], watcher: Watcher) -> Iterator[Verdict]:
    """It leaves nothing behind: no MLflow run, no trial folder and no cached image."""
    with (
        scratch_folder() as scratch,
        mock.patch.dict("os.environ", TRAINPERF_CACHE=str(Path(scratch, "cache"))),
        Session(Options(), watcher, scratch=Path(scratch)) as session,
    ):
        try:
            devices = find_devices(session)
        except TrialFailed as failure:
            yield Verdict("a plain training", FAILED, str(failure), traceback=failure.result.traceback)
            return
        yield from verdicts(session, devices, names)


def find_devices(session: Session) -> Devices:
    """Only torch can tell, and it lives in the workers."""
    seen = seen_in(finished(session, project_trial("mlp", {}, "prove", {}), "looking for devices"))
    # Each process that uses CUDA takes some hundred MB of the device before it holds a tensor.
    is_roomy = seen.device == "cuda" and all(gpu.memory > 2**33 and not gpu.exclusive for gpu in nvml.gpus())
    return Devices(seen.device, seen.gpus, max(1, min(_MOST_AT_ONCE, machine.cores() // 2)) if is_roomy else 1)


def verdicts(session: Session, devices: Devices, names: list[str]) -> Iterator[Verdict]:
    with session.device(project_trial("mlp", {"accelerator": devices.accelerator, "devices": 2}, "prove", {})):
        yield from prove_cases(session, devices, [case for case in CASES if case.name in names])
    measuring = Measuring(session, devices)
    for name in (name for name in _MEASURING if name in names):
        began = pauses.clock()
        try:
            verdict = Verdict(name, *_MEASURING[name](measuring))
        except TrialFailed as failure:
            verdict = Verdict(name, FAILED, str(failure), traceback=failure.result.traceback)
        except KeyError as missing:
            verdict = Verdict(name, FAILED, f"The trial did not measure {missing}.")
        verdict.seconds = round(pauses.clock() - began, 1)
        yield verdict
