"""A temporary folder that is removed however its owner ends, even by kill -9."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainperf._utils.files import writing

_PREFIX = "trainperf-"
# Locked for as long as the folder's owner lives.
_LOCK_FILE = "lock"
# An overlay leaves folders behind that even their owner cannot list.
_REMOVE = 'rm -rf -- "$1" || { chmod -R u+rwX -- "$1"; rm -rf -- "$1"; }'
# Its input ends when the owner dies. The trials that write to the folder are killed within the next second.
_WATCHDOG = f"read _; sleep 1.5; {_REMOVE}"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Only its owner can read it."""
    parent = Path(tempfile.gettempdir()).resolve()
    _remove_abandoned(parent)
    with writing(parent, "Set TMPDIR to a folder with room."):
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    watchdog = _shell(_WATCHDOG, folder, stdin=subprocess.PIPE)
    try:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, folder / _LOCK_FILE)  # only now, or another command could take it for abandoned
            yield folder
    finally:
        remove(folder)
        watchdog.kill()
        watchdog.communicate()


def remove(folder: Path) -> None:
    _shell(_REMOVE, folder, stdin=subprocess.DEVNULL).wait()


def _remove_abandoned(parent: Path) -> None:
    """A scheduler or a container's end kills the watchdog too."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (folder / _LOCK_FILE).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.lstat().st_uid == os.getuid():
                remove(folder)


def _shell(script: str, folder: Path, stdin: int) -> "subprocess.Popen[bytes]":
    command = ["sh", "-c", script, "trainperf-cleanup", str(folder)]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=stdin, stdout=quiet, stderr=quiet, start_new_session=True)
