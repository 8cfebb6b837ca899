"""The supervisor's end of the fork server in `trainperf.worker.server`."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from trainperf import machine
from trainperf.errors import TrainperfError
from trainperf.files import read_json
from trainperf.trial import OUTCOME_FILE, Result, Trial


@dataclass(eq=False)
class Job:
    """A trial's processes, which form one process group."""

    folder: Path
    oom_kills: int = field(default_factory=machine.oom_kills)
    pid: int | None = None
    started: float | None = None
    exit_code: int | None = None

    @property
    def ended(self) -> bool:
        return self.exit_code is not None

    def signal(self, number: int) -> None:
        if self.pid and not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def outcome(self) -> Result:
        """An exit status alone proves nothing: Lightning exits with 0 after SIGTERM."""
        if content := read_json(self.folder / OUTCOME_FILE):
            return Result.from_json(content)
        status, reason = machine.explain_exit(self.exit_code or 0, self.oom_kills)
        return Result(status=status, reason=reason)


class Launcher:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._count = 0
        self._spawn()

    def _spawn(self) -> None:
        paths = [os.path.abspath(path) for path in (*sys.path, ".")]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._pending = b""
        self._server = subprocess.Popen(
            # -P: a file in the user's folder must not hide a library.
            [sys.executable, "-P", "-u", "-m", "trainperf.worker.server", json.dumps(paths)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,  # Ctrl-C is for the supervisor, which then ends the trials in good order
        )

    def start(self, trial: Trial, folder: Path) -> Job:
        if self._server.poll() is not None:
            self.close()
            self._spawn()
        job = self._jobs[str(folder)] = Job(folder)
        self._count += 1
        assert self._server.stdin
        # Through a pipe, and not a file: a trial may hold credentials.
        request = {"trial": trial.to_json(), "folder": str(folder), "number": self._count}
        with contextlib.suppress(BrokenPipeError):
            self._server.stdin.write(json.dumps(request).encode() + b"\n")
            self._server.stdin.flush()
        return job

    def wait(self, seconds: float) -> None:
        """Return when there is news of a job, or after `seconds`."""
        assert self._server.stdout
        if not select.select([self._server.stdout], [], [], seconds)[0]:
            return
        received = os.read(self._server.stdout.fileno(), 65536)
        if not received:
            self._lost()
        *lines, self._pending = (self._pending + received).split(b"\n")
        for reply in map(json.loads, lines):
            if "pid" in reply:
                job = self._jobs[reply["folder"]]
                job.pid, job.started = reply["pid"], time.monotonic()
            else:
                self._jobs.pop(reply["folder"]).exit_code = reply["exit"]

    def kill(self, job: Job) -> None:
        if job.pid is None:  # the server is still loading torch
            self.close()
        while not job.ended:
            job.signal(signal.SIGKILL)
            self.wait(0.1)

    def _lost(self) -> None:
        code = self._server.wait()
        self._errors.seek(0)
        last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        never_started = any(job.pid is None for job in self._jobs.values())
        self.close()
        if code > 0 and never_started:
            raise TrainperfError(f"The training process could not start: {''.join(last_words)}")

    def close(self) -> None:
        for job in self._jobs.values():
            job.signal(signal.SIGKILL)
            job.exit_code = -signal.SIGKILL
        self._jobs.clear()
        self._server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError, ValueError):
            self._server.communicate(timeout=5)
        self._server.kill()
        self._server.wait()
        self._errors.close()
