"""One rank of a launcher, or of a command that cannot be forked: start its command, and wait for it."""

import contextlib
import multiprocessing.util
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from trainperf._utils import machine
from trainperf._utils.files import write_json
from trainperf.bootstrap.startup import StartFailed, Startup
from trainperf.records.trial import LOG_FILE, Result
from trainperf.worker.rank import failure_file
from trainperf.worker.request import Request


def relaunch_rank(request: Request, command: list[str], launcher_seconds: float = 0) -> bool:
    """Whether the rank succeeded. The command stays in the trial's process group, and is killed with it."""
    rank, oom_kills = int(os.environ["RANK"]), machine.oom_kills()
    private = Path(tempfile.mkdtemp(dir=multiprocessing.util.get_temp_dir())).resolve()
    command = [word.replace("${local_rank}", os.environ["LOCAL_RANK"]) for word in command]  # as torchrun does
    try:
        startup = Startup(command, request.trial.options.seed, private, seconds_before=launcher_seconds)
        return _run_command(startup, request)
    except StartFailed as failure:
        result = Result(status="crashed", reason=f"Rank {rank}: {failure}", traceback=failure.output or None)
    except EOFError:
        with contextlib.suppress(subprocess.TimeoutExpired):  # a shell around the script may go on
            startup.process.wait(0.2)
        status, reason = machine.explain_exit(startup.process.returncode or -signal.SIGKILL, oom_kills)
        result = Result(status=status, reason=f"Rank {rank}: {reason}")
    write_json(failure_file(request.folder, rank), result.to_json() | {"time": time.time()})
    return False


def _run_command(startup: Startup, request: Request) -> bool:
    try:
        while not (channel := startup.poll(0.1)):
            pass
    finally:
        startup.take_output(request.folder / LOG_FILE)
    if "refusal" in (greeting := channel.receive_one()):
        raise StartFailed(greeting["refusal"], greeting["traceback"])
    channel.send(**request.to_json())
    return channel.receive_one()["succeeded"]
