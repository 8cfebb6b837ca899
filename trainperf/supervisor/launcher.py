"""Start each trial on the right fork server, and learn when it ends."""

import contextlib
import functools
import os
import select
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainperf._utils import machine, pauses
from trainperf._utils.files import read_json
from trainperf.bootstrap import plan
from trainperf.bootstrap.startup import StartFailed
from trainperf.errors import ConfigError, TrainperfError
from trainperf.records.trial import LOG_FILE, OUTCOME_FILE, Result, Trial
from trainperf.sandbox.create import advice_on, create_sandbox
from trainperf.sandbox.layers import is_empty, new_layer, share_prepared
from trainperf.sandbox.state import Sandbox
from trainperf.supervisor import scratch
from trainperf.supervisor.compile_cache import remove_unfinished_kernels
from trainperf.supervisor.pauser import Pauser
from trainperf.supervisor.servers import CommandServer, FunctionServer
from trainperf.tracking.trial_folder import RUNS_FOLDER

Server = FunctionServer | CommandServer

# Commands that wait for further trials may hold this share of the memory that would be free without them.
_PARKED_SHARE = 0.25
_MOST_PARKED = 8
# A command that ends before `fit` closes no channel, so it is looked at this often.
_STARTUP_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class _Start:
    """Trials that agree in this can share a server. With a command, they are the same up to `fit`."""

    sandbox: str
    command: tuple[str, ...] = ()
    seed: int = 0
    cwd: str = ""


@dataclass(eq=False)
class Job:
    """A trial's processes, which form one process group."""

    folder: Path
    trial: Trial
    number: int
    oom_kills: int = field(default_factory=machine.oom_kills)
    requested: float = field(default_factory=time.time)
    pid: int | None = None
    started: float | None = None
    exit_code: int | None = None
    start_failure: StartFailed | None = None
    server: Server | None = None
    # The sandbox that it runs in, and the layer of its own that a forked trial has on top of its server's.
    sandbox: Sandbox | None = None
    layer: str | None = None

    @property
    def ended(self) -> bool:
        return self.exit_code is not None

    @property
    def is_forked(self) -> bool:
        """If not, each trial starts the command again."""
        return bool(self.server and _forks(self.server))

    def signal(self, number: int) -> None:
        pauses.wait_until_over()
        if self.pid and not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def outcome(self) -> Result:
        result = self._reported()
        if result.status == "crashed" and result.reason and self.sandbox:
            result.reason += advice_on(self.sandbox, f"{result.reason} {result.traceback}")
        return result

    def _reported(self) -> Result:
        """An exit status alone proves nothing: Lightning exits with 0 after SIGTERM."""
        if self.start_failure:
            return Result(status="crashed", reason=str(self.start_failure), traceback=self.start_failure.output or None)
        if content := read_json(self.folder / OUTCOME_FILE):
            return Result.from_json(content)
        status, reason = machine.explain_exit(self.exit_code or 0, self.oom_kills)
        return Result(status=status, reason=reason)


class Launcher:
    def __init__(self, preload: bool = True, root: Path = Path(RUNS_FOLDER)) -> None:
        """`preload` starts the server for build functions at once. A command has no use for it.

        Each trial's folder must be below `root`, or below `scratch`.
        """
        self._jobs: dict[str, Job] = {}
        self._count = 0
        self._cleanup = contextlib.ExitStack()
        # For the folders of trials that are not kept.
        self.scratch = self._cleanup.enter_context(scratch.scratch_folder())
        self._sandbox = functools.cache(functools.partial(create_sandbox, folder=self.scratch, trials=root.resolve()))
        # The layer of the data that trials have prepared. None once a script has failed on finding its own files there.
        self._shared: str | None = new_layer(self.scratch)
        self._pauser = Pauser()
        # Each server with the start that it stands for. The last used comes last.
        self._servers: dict[Server, _Start] = {}
        self._failed_starts: dict[_Start, StartFailed] = {}
        # The devices and nodes of the commands whose ranks must each start them again.
        self._layouts: dict[Any, list[int]] = {}
        with contextlib.suppress(ConfigError):  # a trial will say so, unless it asks for another sandbox
            if preload:
                self._new_server(_Start(sandbox="auto"))

    def start(self, trial: Trial, folder: Path, number: int | None = None) -> Job:
        """`number` is the first node's for this trial, on a node that follows it."""
        if trial.recipe.command:
            plan.check_starts_no_ranks(trial.recipe.command)
            plan.check_keeps_hook(trial.recipe.command)
        self._sandbox(trial.options.sandbox)  # raises if there is none
        self.wait(0)  # a server may have died while idle
        self._count = number or self._count + 1
        job = self._jobs[str(folder.absolute())] = Job(folder.absolute(), trial, self._count)
        self._assign(job)
        return job

    def wait(self, seconds: float) -> None:
        """Return when there is news of a job, or after `seconds` at the latest."""
        starting = [server for server in self._servers if isinstance(server, CommandServer) and not server.channel]
        patience = min(seconds, _STARTUP_POLL_SECONDS) if starting else seconds
        for server in select.select(list(self._servers), [], [], patience)[0]:
            if server.channel and server in self._servers:
                self._hear(server)
        for server in starting:
            try:
                server.channel = server.startup.poll()
            except StartFailed as failure:
                self._retry_or_fail_start(server, failure)

    def kill(self, job: Job) -> None:
        server = job.server
        if server and not job.ended and (job.pid is None or not _forks(server)):
            self._close(server)  # it is still starting, or is itself the trial
        while not job.ended:
            job.signal(signal.SIGKILL)
            self.wait(0.1)

    def pids(self) -> list[int]:
        """Every trial descends from one of these processes."""
        return [server.process.pid for server in self._servers]

    def close(self) -> None:
        pauses.wait_until_over()
        for server in list(self._servers):
            self._close(server)
        self._pauser.close()
        self._cleanup.close()

    def _assign(self, job: Job) -> None:
        trial, start = job.trial, _Start(job.trial.options.sandbox)
        if trial.recipe.command and _layout_of(trial) not in self._layouts:
            start = _Start(start.sandbox, tuple(trial.recipe.command), trial.options.seed, os.getcwd())
        job.sandbox = self._sandbox(start.sandbox)
        usable = (s for s in self._servers if self._servers[s] == start and (_forks(s) or not self._jobs_on(s)))
        try:
            job.server = server = next(usable, None) or self._new_server(start)
        except StartFailed as failure:
            job.start_failure = failure
            self._finish(job, 1)
            return
        self._servers[server] = self._servers.pop(server)
        if _forks(server):
            self._send(job, server)

    def _new_server(self, start: _Start) -> Server:
        if start in self._failed_starts:  # the rest of a sweep would only wait for the same failure
            raise self._failed_starts[start]
        sandbox = self._sandbox(start.sandbox)
        sandbox = (sandbox.with_layer(self._shared) if self._shared else sandbox).with_layer(new_layer(self.scratch))
        server: Server
        if start.command:
            self._make_room_for_a_command()
            server = CommandServer(sandbox, list(start.command), start.seed)
        else:
            server = FunctionServer(sandbox)
        self._pauser.include(server.process.pid)
        self._servers[server] = start
        return server

    def _make_room_for_a_command(self) -> None:
        idle = [server for server in self._servers if not self._jobs_on(server)]
        parked = [server for server in idle if isinstance(server, CommandServer)]
        room = _PARKED_SHARE * (machine.free_memory() + sum(server.memory for server in parked))
        while len(parked) >= _MOST_PARKED or sum(server.memory for server in parked) > max(room, 0):
            self._close(parked.pop(0))

    def _send(self, job: Job, server: Server) -> None:
        assert server.channel
        if isinstance(server, CommandServer):
            server.startup.take_output(job.folder / LOG_FILE)
        layout = self._layouts.get(_layout_of(job.trial))
        job.layer = new_layer(self.scratch) if _forks(server) else None
        server.channel.send(
            trial=job.trial.to_json(), folder=str(job.folder), number=job.number, layout=layout, layer=job.layer
        )

    def _hear(self, server: Server) -> None:
        assert server.channel
        try:
            messages = server.channel.receive()
        except EOFError:
            self._lose(server)
            return
        for message in messages:
            if "folder" in message:
                self._hear_of_job(self._jobs[message["folder"]], server, message)
            elif isinstance(server, CommandServer) and "refusal" in message:
                self._retry_or_fail_start(server, StartFailed(message["refusal"], message["traceback"]))
            elif isinstance(server, CommandServer):
                server.group, server.forks, server.memory = message["group"], message["forks"], message["memory"]
                if server.forks:  # or it is about to train in its layer
                    self._share(server.sandbox.layers[0])
                for job in self._jobs_on(server):
                    self._send(job, server)

    def _hear_of_job(self, job: Job, server: Server, message: dict[str, Any]) -> None:
        if "pid" in message:
            job.pid, job.started = message["pid"], pauses.clock()
        elif "layout" in message:
            self._layouts[_layout_of(job.trial)], job.server = message["layout"], None
            self._close(server)
            self._assign(job)
        elif _forks(server):
            self._finish(job, message["exit"])
        else:
            self._close(server, message["exit"])

    def _retry_or_fail_start(self, server: CommandServer, failure: StartFailed) -> None:
        if len(server.sandbox.layers) > 1 and not is_empty(server.sandbox.layers[1]):
            # Some scripts refuse an output folder that exists, as it does once an earlier start's files are shared.
            jobs, self._shared = self._jobs_on(server), None
            for job in jobs:
                job.server = None
            self._close(server)
            for job in jobs:
                self._assign(job)
            return
        self._failed_starts[self._servers[server]] = failure
        for job in self._jobs_on(server):
            job.start_failure = failure
        self._close(server)

    def _lose(self, server: Server) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # a shell around the script may go on
            server.process.wait(0.2 if isinstance(server, CommandServer) else 5)
        code = server.process.returncode or -signal.SIGKILL
        never_started = any(job.pid is None for job in self._jobs_on(server))
        last_line = server.last_line() if isinstance(server, FunctionServer) else None
        self._close(server, -signal.SIGKILL if _forks(server) else code)
        if code > 0 and never_started and last_line is not None:
            raise TrainperfError(f"The training process could not start: {last_line}")

    def _close(self, server: Server, exit_code: int = -signal.SIGKILL) -> None:
        jobs = self._jobs_on(server)
        for job in jobs:
            job.signal(signal.SIGKILL)
            if job.pid is None and isinstance(server, CommandServer) and not server.forks:
                with contextlib.suppress(OSError):  # a timed trial's folder may be gone already
                    server.startup.take_output(job.folder / LOG_FILE)
        del self._servers[server]
        server.close()
        self._discard(server.sandbox.layers[0])
        for job in jobs:
            self._finish(job, exit_code)

    def _finish(self, job: Job, exit_code: int) -> None:
        del self._jobs[str(job.folder)]
        job.exit_code = exit_code
        remove_unfinished_kernels(job.requested)
        if job.layer:
            self._discard(job.layer)

    def _share(self, layer: str) -> None:
        if self._shared:
            share_prepared(layer, self._shared)

    def _discard(self, layer: str) -> None:
        self._share(layer)
        scratch.remove(Path(layer))

    def _jobs_on(self, server: Server) -> list[Job]:
        return [job for job in self._jobs.values() if job.server is server]


def _forks(server: Server) -> bool:
    return isinstance(server, FunctionServer) or server.forks


def _layout_of(trial: Trial) -> Any:
    """Trials that agree in this have the same ranks."""
    if not trial.recipe.command:
        return None
    given = trial.settings.given()
    return os.getcwd(), *trial.recipe.command, *(given.get(key) for key in ("accelerator", "devices", "num_nodes"))
