"""The supervisor's end of each kind of fork server in `trainperf.worker.server`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from trainperf.bootstrap.channel import Channel
from trainperf.bootstrap.startup import Startup
from trainperf.sandbox.create import LAUNCH, environment_for
from trainperf.sandbox.state import Sandbox

# Its input ends when the supervisor dies. A server that notices first gets a second to end its trials itself.
_WATCHDOG = 'read _; sleep 1; kill -s KILL -- "-$1"'


class FunctionServer:
    """For recipes and build functions, and for the ranks of a command that cannot be forked."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        paths = [os.path.abspath(path) for path in (*sys.path, ".")]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        near_end, far_end = socket.socketpair()
        self.channel: Channel | None = Channel(near_end)
        with far_end:
            self.process = subprocess.Popen(
                # -P: a file in the user's folder must not hide a library.
                [*LAUNCH, sys.executable, "-P", "-u", "-m", "trainperf.worker.server", json.dumps(paths)],
                env=environment_for(sandbox),
                stdin=far_end.fileno(),
                stdout=self._errors,
                stderr=self._errors,
                start_new_session=True,  # Ctrl-C is for the supervisor, which then ends the trials in good order
            )

    def fileno(self) -> int:
        assert self.channel
        return self.channel.fileno()

    def last_line(self) -> str:
        self._errors.seek(0)
        return "".join(self._errors.read().decode(errors="replace").strip().splitlines()[-1:])

    def close(self) -> None:
        assert self.channel
        self.channel.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        self.process.wait()
        self._errors.close()


class CommandServer:
    """One start of a command. It has a channel once it is about to train, and then takes trials."""

    def __init__(self, sandbox: Sandbox, command: list[str], seed: int) -> None:
        self.sandbox = sandbox
        self.startup = Startup(command, seed, Path(sandbox.layers[0]), LAUNCH, environment_for(sandbox))
        self.process = self.startup.process
        # The script may hang before `fit`, or start programs of its own. None of them may outlive the supervisor.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, "trainperf-watchdog", str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.channel: Channel | None = None
        # What it says when it has parked.
        self.group: int | None = None
        self.forks = False
        self.memory = 0

    def fileno(self) -> int:
        return (self.channel or self.startup).fileno()

    def close(self) -> None:
        self._watchdog.kill()
        self._watchdog.communicate()
        # The outermost first: a shell script must not get to run what follows the training.
        for group in filter(None, (self.process.pid, self.group)):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
        self.process.wait()
        if self.channel:
            self.channel.close()
        self.startup.close()
