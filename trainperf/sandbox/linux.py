"""System calls that Python 3.11 has no function for."""

import ctypes
import os
import re
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
# Calls this recent have one number on every architecture.
_NUMBERS = {
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}


def call(name: str, *arguments: Any) -> int:
    """Text is passed as a path, and bytes as a structure. Raises OSError."""
    passed = [ctypes.c_long(value) if isinstance(value, int) else value and os.fsencode(value) for value in arguments]
    result = (
        _libc.syscall(ctypes.c_long(_NUMBERS[name]), *passed) if name in _NUMBERS else getattr(_libc, name)(*passed)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def mounts() -> list[tuple[str, str]]:
    """The mount point and the file system's type of each mount that this thread sees."""
    with open("/proc/thread-self/mountinfo", "rb") as table:
        rows = [line.split() for line in table]
    return [(_unescaped(row[4]), _unescaped(row[row.index(b"-") + 1])) for row in rows]


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), field))
