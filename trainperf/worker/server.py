"""A process that has torch loaded and forks each trial, which then starts in a fraction of a second.

For build functions it is this module, run as a program. For a command it is the script's own process, parked where
its training begins. However the supervisor ends, the server then kills every trial. It must never touch CUDA or keep a
thread pool: neither survives a fork.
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
import socket
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from trainperf._utils.files import read_json
from trainperf.bootstrap.channel import Channel
from trainperf.records.trial import LOG_FILE, STACKS_FILE
from trainperf.sandbox.process import enter_trial
from trainperf.sandbox.state import Sandbox
from trainperf.worker.request import IMPORTS_FILE, Request

if TYPE_CHECKING:
    from trainperf.worker.context import Parked, Suspendable

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_NO_PRELOADING = "--no-preloading"


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def serve(channel: Channel, parked: "Parked | None" = None, preloads: bool = True) -> "Suspendable[bool]":
    """Returns False when the supervisor has gone, and True when preloading has started CUDA, which forbids forking."""
    from trainperf._utils.forking import has_started_cuda

    _prctl(_SET_CHILD_SUBREAPER, 1)  # a dead rank's loader workers become ours to collect
    running: dict[int, Request] = {}
    try:
        while True:
            messages = channel.receive() if select.select([channel], [], [], 0.02 if running else None)[0] else []
            for request in map(Request.from_json, messages):
                pid = yield from _fork(request, channel, parked)
                running[pid] = request
                channel.send(folder=str(request.folder), pid=pid)
            for pid, code in _ended_children():
                if not (ended := running.pop(pid, None)):
                    continue
                _end_group(pid)
                imports = read_json(Path(ended.layer or "", IMPORTS_FILE)) or []
                if imports and preloads and not running:
                    _preload(imports)
                channel.send(folder=str(ended.folder), exit=code)
                if imports and not running and has_started_cuda():  # as transformers does where torchao is installed
                    return True
    except EOFError:
        return False
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in running:
            _end_group(pid)


def _ended_children() -> list[tuple[int, int]]:
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended


def _end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError, ChildProcessError):
        os.killpg(leader, signal.SIGKILL)
        while True:
            os.waitpid(-leader, 0)


def _preload(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _fork(request: Request, channel: Channel, parked: "Parked | None") -> "Suspendable[int]":
    from trainperf._utils.forking import flush_output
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
        channel.close()
        become_trial(request)
        yield from run_trial(request, server, parked)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)


def become_trial(request: Request) -> None:
    """From now on, this process writes to the trial's layer, and its output and stack traces to the trial's folder."""
    enter_trial(request.folder, request.layer)
    # A trial is killed, so multiprocessing never gets to remove a folder of its own.
    multiprocessing.current_process()._config["tempdir"] = Sandbox.current().folder  # type: ignore[attr-defined]
    with contextlib.suppress(ValueError):  # a script may call `fit` from another thread
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log, stacks = (
        os.open(request.folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for name in (LOG_FILE, STACKS_FILE)
    )
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)


def main() -> None:
    arguments, sys.argv[1:] = sys.argv[1:], []
    sys.path[:] = json.loads(arguments[0])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)  # the channel is not watched during the long imports
    channel = Channel(socket.socket(fileno=0))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    must_restart = False
    with contextlib.suppress(SystemExit):
        from trainperf.worker.context import run_to_end

        importlib.import_module("trainperf.worker.elastic")
        importlib.import_module("trainperf.worker.lightning.worker")
        multiprocessing.set_start_method("fork", force=True)
        must_restart = run_to_end(serve(channel, preloads=_NO_PRELOADING not in arguments))
    if must_restart:  # the new program keeps this one's process id and channel
        os.execv(sys.executable, [*sys.orig_argv, _NO_PRELOADING])
    os._exit(0)


if __name__ == "__main__":
    main()
