"""The files through which a timed process reports its steps to the supervisor, and is told to let its GPU go idle."""

import os
import resource
import struct
from pathlib import Path
from typing import NamedTuple

from trainperf._utils import pauses

# The process appends the time at which each step was done.
STEP_LOG_FILE = "ticks.bin"
# A GPU keeps working through its queue while its process is stopped. So the supervisor first creates `drain`, and the
# process renames it to `drained` once the GPU is idle. The process launches no more work until that file is deleted.
_DRAIN_FILE, _DRAINED_FILE = "drain", "drained"
# The shortest turn in a race for a process whose first steps in each turn are not timed.
LONG_TURN_SECONDS = 0.25
_TICK = struct.Struct("ddd")


class LoggedStep(NamedTuple):
    when: float  # by `pauses.clock`
    samples: float  # so far
    faults: float  # the process's page faults so far


class StepLogWriter:
    def __init__(self, folder: Path) -> None:
        self._fd = os.open(folder / STEP_LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def tick(self, samples: float, when: float | None = None) -> None:
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        os.write(self._fd, _TICK.pack(pauses.clock() if when is None else when, samples, faults))


def count_steps(folder: Path) -> int:
    try:
        return (folder / STEP_LOG_FILE).stat().st_size // _TICK.size
    except FileNotFoundError:
        return 0


def read_steps(folder: Path) -> list[LoggedStep]:
    count = count_steps(folder)
    whole_ticks = (folder / STEP_LOG_FILE).read_bytes()[: count * _TICK.size] if count else b""
    return [LoggedStep(*fields) for fields in _TICK.iter_unpack(whole_ticks)]


def ask_to_drain(folder: Path) -> None:
    (folder / _DRAIN_FILE).touch()


def is_asked_to_drain(folder: Path) -> bool:
    return (folder / _DRAIN_FILE).exists()


def report_drained(folder: Path) -> None:
    (folder / _DRAIN_FILE).rename(folder / _DRAINED_FILE)


def is_drained(folder: Path) -> bool:
    return (folder / _DRAINED_FILE).exists()


def end_drain(folder: Path) -> None:
    (folder / _DRAINED_FILE).unlink(missing_ok=True)
