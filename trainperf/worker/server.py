"""A process that has torch loaded and forks each trial, which then starts in a fraction of a second.

It reads one trial a line from stdin and answers on stdout. However the supervisor ends, the server then kills every
trial. It must never touch CUDA or start a thread pool: neither survives a fork.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import select
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from trainperf.files import read_json
from trainperf.trial import LOG_FILE, STACKS_FILE, Trial

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def serve(scratch: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    _prctl(_SET_CHILD_SUBREAPER, 1)  # a dead rank's loader workers become ours to collect
    from trainperf.worker import elastic, rank  # noqa: F401

    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.current_process()._config["tempdir"] = scratch  # type: ignore[attr-defined]
    running: dict[int, Path] = {}
    pending = b""
    try:
        while True:
            if select.select([0], [], [], 0.02 if running else None)[0]:
                if not (received := os.read(0, 65536)):
                    return
                *lines, pending = (pending + received).split(b"\n")
                for request in map(json.loads, lines):
                    pid = _fork(
                        Trial.from_json(request["trial"]), Path(request["folder"]), request["number"], replies.fileno()
                    )
                    running[pid] = Path(request["folder"])
                    print(json.dumps({"folder": request["folder"], "pid": pid}), file=replies)
            for pid, code in _ended():
                if folder := running.pop(pid, None):
                    _end_group(pid)
                    imports = read_json(folder / rank.IMPORTS_FILE) or []
                    (folder / rank.IMPORTS_FILE).unlink(missing_ok=True)
                    if not running:
                        _preload(imports)
                    print(json.dumps({"folder": str(folder), "exit": code}), file=replies)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in running:
            _end_group(pid)


def _ended() -> list[tuple[int, int]]:
    found = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            found.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return found


def _end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError, ChildProcessError):
        os.killpg(leader, signal.SIGKILL)
        while True:
            os.waitpid(-leader, 0)


def _preload(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _fork(trial: Trial, folder: Path, number: int, replies: int) -> int:
    from trainperf.worker.elastic import run_trial

    server = os.getpid()
    gc.freeze()  # or each trial's first collection would copy every page
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    code = 1
    try:
        os.setpgid(0, 0)  # one signal then reaches the ranks and their loader workers
        # The kernel passes the server's death down from each process to the ones it forked.
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        os.register_at_fork(after_in_child=lambda: _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.close(replies)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log, stacks = (
            os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) for name in (LOG_FILE, STACKS_FILE)
        )
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        run_trial(trial, folder, server, number)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


def main() -> None:
    sys.path[:] = json.loads(sys.argv.pop())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)  # stdin is not watched during the long imports
    with tempfile.TemporaryDirectory(prefix="trainperf-") as scratch, contextlib.suppress(BrokenPipeError, SystemExit):
        serve(scratch)
    os._exit(0)


if __name__ == "__main__":
    main()
