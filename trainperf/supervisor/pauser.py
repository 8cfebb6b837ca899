"""Suspend the trials while their supervisor is suspended.

Trials have sessions of their own, so the terminal's Ctrl-Z does not reach them, and SIGSTOP cannot be caught and passed
on. So a small process, which is this module run as a program, watches the supervisor from outside.
"""

import contextlib
import os
import select
import subprocess
import sys
import time

import psutil

from trainperf._utils import pauses

_POLL_SECONDS = 0.05


class Pauser:
    def __init__(self) -> None:
        pauses.share_with_children()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def include(self, pid: int) -> None:
        """Also suspend this process and its descendants."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n" % pid)

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()


def _is_suspended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _suspend(roots: list[psutil.Process]) -> list[psutil.Process]:
    """Returns the processes that were running. A benchmark's frozen processes must stay frozen after the pause."""
    seen: set[psutil.Process] = set()
    suspended = []
    new = set(roots)
    while new:  # a process may fork until it is suspended
        for process in new:
            with contextlib.suppress(psutil.Error):
                if not _is_suspended(process):
                    process.suspend()
                    suspended.append(process)
        seen |= new
        new = set()
        for root in roots:
            with contextlib.suppress(psutil.Error):
                new |= set(root.children(recursive=True)) - seen
    return suspended


def _pause(supervisor: psutil.Process, roots: list[psutil.Process]) -> None:
    pauses.stop_clock()
    # While the clock is stopped the supervisor signals no trial. It may have resumed just before that, so look again.
    suspended = _suspend(roots) if _is_suspended(supervisor) else []
    while _is_suspended(supervisor):
        time.sleep(_POLL_SECONDS)
    for process in suspended:
        with contextlib.suppress(psutil.Error):
            process.resume()
    pauses.start_clock()


def main() -> None:
    supervisor = psutil.Process(int(sys.argv[1]))
    roots: list[psutil.Process] = []
    while True:
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            if not (pids := os.read(0, 65536)):
                return
            roots = [root for root in roots if root.is_running()]
            for pid in pids.split():
                with contextlib.suppress(psutil.Error):
                    roots.append(psutil.Process(int(pid)))
        elif _is_suspended(supervisor):
            _pause(supervisor, roots)


if __name__ == "__main__":
    main()
