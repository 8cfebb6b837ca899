"""The files through which a timed process and its supervisor talk during a race."""

import os
import struct
from pathlib import Path

from trainperf import pauses

# The process appends the time at which each step was done.
TICKS_FILE = "ticks.bin"
# A GPU works off its queue while its process is frozen. So the supervisor first creates one file, and the process gives
# it the other name once the device is idle. It then queues nothing more until that file is gone.
_DRAIN_FILE, _DRAINED_FILE = "drain", "drained"
# The shortest turn in a race for a process whose first steps in each turn are not timed.
LONG_TURN_SECONDS = 0.25
# The reading of `pauses.clock`, and the samples so far.
_TICK = struct.Struct("dd")


class Ticker:
    def __init__(self, folder: Path) -> None:
        self._fd = os.open(folder / TICKS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def tick(self, samples: float, when: float | None = None) -> None:
        os.write(self._fd, _TICK.pack(pauses.clock() if when is None else when, samples))


def count_ticks(folder: Path) -> int:
    try:
        return (folder / TICKS_FILE).stat().st_size // _TICK.size
    except FileNotFoundError:
        return 0


def read_ticks(folder: Path) -> list[tuple[float, float]]:
    count = count_ticks(folder)
    return list(_TICK.iter_unpack((folder / TICKS_FILE).read_bytes()[: count * _TICK.size])) if count else []


def ask_to_drain(folder: Path) -> None:
    (folder / _DRAIN_FILE).touch()


def is_asked_to_drain(folder: Path) -> bool:
    return (folder / _DRAIN_FILE).exists()


def report_drained(folder: Path) -> None:
    (folder / _DRAIN_FILE).rename(folder / _DRAINED_FILE)


def is_drained(folder: Path) -> bool:
    return (folder / _DRAINED_FILE).exists()


def let_queue(folder: Path) -> None:
    (folder / _DRAINED_FILE).unlink(missing_ok=True)
