"""A clock that stands still while a command is suspended, as by Ctrl-Z. The supervisor and its workers all read it.

Only `supervisor/pauser.py` stops and starts it. Where no command runs, it is the system's monotonic clock.
"""

import contextlib
import functools
import mmap
import os
import tempfile
import time
from typing import Any

_VARIABLE = "TRAINPERF_PAUSES"
_NAME = "trainperf-pauses"
_BYTES = 8


def clock() -> float:
    """Monotonic seconds, less those in pauses."""
    return _read()[0]


def seconds() -> float:
    """The time in pauses so far."""
    return _read()[1]


def wait_until_over() -> None:
    """The supervisor wakes a moment before its trials do."""
    deadline = time.monotonic() + 5  # the pauser may have been killed
    while _state()[0] < 0 and time.monotonic() < deadline:
        time.sleep(0.002)
    start_clock()


def stop_clock() -> None:
    _state()[0] = -clock()


def start_clock() -> None:
    if (state := _state()[0]) < 0:
        _state()[0] = time.monotonic() + state


@functools.cache
def share_with_children() -> None:
    """Give this process a clock of its own, which the processes that it starts from now on will read too."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create(_NAME)
    else:  # conda builds Python against a C library that lacks it
        descriptor, path = tempfile.mkstemp(prefix=_NAME)
        os.unlink(path)
    os.write(descriptor, bytes(_BYTES))
    os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor}"
    _state.cache_clear()


def keep_within_reach() -> None:
    """Call it before entering a sandbox, from which the supervisor's open files cannot be reached."""
    with contextlib.suppress(KeyError, OSError):
        os.set_inheritable(descriptor := os.open(os.environ[_VARIABLE], os.O_RDWR), True)
        os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor}"


def _read() -> tuple[float, float]:
    while True:
        state, now = _state()[0], time.monotonic()
        if state == _state()[0]:  # or a pause fell between the two readings
            return (-state, now + state) if state < 0 else (now - state, state)


@functools.cache
def _state() -> Any:
    """One number, so that it changes at a stroke: the seconds in pauses, or during one, minus the clock's reading."""
    path = os.environ.get(_VARIABLE, "")
    try:
        # On another machine, or after the supervisor's end, the path may lead to any other file.
        if _NAME in os.readlink(path):
            with open(path, "r+b") as file:
                return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("d")
    except OSError:
        pass
    return [0.0]
