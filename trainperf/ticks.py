"""A file to which a timed process appends the time of each step, and from which its supervisor reads."""

import os
import struct
import time
from pathlib import Path

TICKS_FILE = "ticks.bin"
# The shortest turn in a race for a process whose first steps in each turn are not timed.
LONG_TURN_SECONDS = 0.25
# The system-wide monotonic clock, and the samples so far.
_TICK = struct.Struct("dd")


class Ticker:
    def __init__(self, folder: Path) -> None:
        self._fd = os.open(folder / TICKS_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def tick(self, samples: float) -> None:
        os.write(self._fd, _TICK.pack(time.monotonic(), samples))


def count_ticks(folder: Path) -> int:
    try:
        return (folder / TICKS_FILE).stat().st_size // _TICK.size
    except FileNotFoundError:
        return 0


def read_ticks(folder: Path) -> list[tuple[float, float]]:
    count = count_ticks(folder)
    return list(_TICK.iter_unpack((folder / TICKS_FILE).read_bytes()[: count * _TICK.size])) if count else []
