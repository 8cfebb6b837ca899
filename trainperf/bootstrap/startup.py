"""A command that was started for trials, on its way to where its training begins."""

import errno
import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from trainperf._utils import pauses
from trainperf.bootstrap import plan
from trainperf.bootstrap.channel import Channel, connect, listen

# In the private folder. The hook creates the first as soon as Python starts.
HOOKED_FILE, OUTPUT_FILE = "hooked", "output.txt"
HOOK_SECONDS = 20.0
_SHOWN_LINES, _SHOWN_BYTES = 30, 8000


class StartFailed(Exception):
    """The command will not begin to train. `output` is the end of what it printed, and `quote` adds its last line."""

    def __init__(self, reason: str, output: str = "", quote: bool = False) -> None:
        super().__init__(f"{reason} Its last line: {output.splitlines()[-1][:300]}" if output and quote else reason)
        self.output = output


class Startup:
    """`folder` is private to this start.

    A server is started through `launch` under `environment`, and leads its own process group. A rank, which has
    neither, stays in its trial's sandbox and process group. `seconds_before` are those that its launcher took to start.
    """

    def __init__(
        self,
        command: list[str],
        seed: int,
        folder: Path,
        launch: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        seconds_before: float = 0,
    ) -> None:
        if not plan.is_found(command):
            code = errno.EACCES if "/" in command[0] and os.path.exists(command[0]) else errno.ENOENT
            raise StartFailed(plan.why_not_started(command, OSError(code, os.strerror(code))))
        self.command, self.folder, is_rank = command, folder, not launch
        self._deadline = pauses.clock() + HOOK_SECONDS
        self._listener = listen(folder)
        hooked = plan.environment_with(
            plan.TRIAL, folder=str(folder), seed=seed, is_rank=is_rank, local_rank=os.environ.get("LOCAL_RANK")
        )
        # `torch.cuda.is_available()` then leaves CUDA uninitialised, so that the process can still fork.
        environment = {**hooked, **(environment or {}), "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "PYTHONUNBUFFERED": "1"}
        environment[plan.STARTED_VARIABLE] = str(pauses.clock() - seconds_before)
        environment.setdefault("PYTHONHASHSEED", "0")  # ranks that each start the command give sets one order
        try:
            with (folder / OUTPUT_FILE).open("ab") as output:
                self.process = subprocess.Popen(
                    [*launch, *command],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=not is_rank,
                )
        except OSError as error:
            self._listener.close()
            raise StartFailed(plan.why_not_started(command, error)) from None

    def fileno(self) -> int:
        """Readable once the command is parked."""
        return self._listener.fileno()

    def poll(self, seconds: float = 0) -> Channel | None:
        """The channel to the process that has parked, or None while the command is on its way there."""
        if select.select([self._listener], [], [], seconds)[0]:
            return Channel(self._listener.accept()[0])
        status, hooked = self.process.poll(), (self.folder / HOOKED_FILE).exists()
        if status is not None:
            raise self._ended(status, hooked)
        if not hooked and pauses.clock() > self._deadline:
            raise StartFailed(
                f"{self.command[0]} started no Python that trainperf could reach within {HOOK_SECONDS:g} s, so it "
                "was ended. Give the Python command itself, as in -- python train.py",
                self._last_output(),
                quote=True,
            )
        return None

    def take_output(self, log: Path) -> None:
        """Add all that the command has printed to a trial's log."""
        with log.open("ab") as file:
            file.write((self.folder / OUTPUT_FILE).read_bytes())

    def close(self) -> None:
        self._listener.close()

    def _ended(self, status: int, hooked: bool) -> StartFailed:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if not hooked:
            reason = f"{self.command[0]} is not Python, and started no Python that trainperf could reach. It {how}."
        elif status:
            reason = f"The command failed before it began to train: it {how}."
        else:
            reason = "The command ended without training: it called no Trainer.fit, nor a model with an optimizer."
        return StartFailed(reason, self._last_output(), quote=True)

    def _last_output(self) -> str:
        with (self.folder / OUTPUT_FILE).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _SHOWN_BYTES))
            return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:])


def refuse(folder: Path, reason: str, traceback: str = "") -> None:
    """From inside the command: say why it can serve no trial, and wait to be killed. Raises EOFError if nobody will."""
    channel = connect(folder)
    channel.send(refusal=reason, traceback=traceback)
    channel.receive_one()


def end_command() -> NoReturn:
    """From inside. No `finally` or exit handler of the script's may run, nor the rest of a shell script around it."""
    os.killpg(0, signal.SIGKILL)
    os._exit(1)
