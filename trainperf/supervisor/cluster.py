"""Trials that span nodes. The first node decides which trial runs next, and the others follow its orders.

Only settings and a few options are sent. Each node trains the workload of its own command line, so nothing that comes
over the network names code to run, and no credential crosses it.
"""

import contextlib
import dataclasses
import select
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

from trainperf._utils import pauses, values
from trainperf.bootstrap.channel import Channel
from trainperf.bootstrap.startup import StartFailed
from trainperf.errors import ConfigError, TrainperfError
from trainperf.records import nodes
from trainperf.records.trial import Trial
from trainperf.settings import DEFAULTS, Settings
from trainperf.supervisor.launcher import Job, Launcher

# The options that a command changes from trial to trial.
_OPTIONS = ("seed", "max_steps", "max_epochs", "memory_budget", "save")
_TASK_FIELDS = ("task", "seconds", "validation_batches")
# After a failure on another node, the local ranks get this long to learn the cause and report it. If the failure came
# before the rendezvous they never will, and are killed.
_GRACE_SECONDS = 10


def node_count(trials: list[Trial]) -> int:
    return max(trial.settings.num_nodes for trial in trials)


def _workload(trial: Trial) -> dict[str, str]:
    return {key: value for key, value in nodes.fingerprints(trial).items() if key not in (*DEFAULTS, *_OPTIONS)}


class MultiNodeLauncher(Launcher):
    """The first node's launcher. It waits for the other nodes, whose command lines must give the same `trials`."""

    def __init__(self, trials: list[Trial], preload: bool) -> None:
        super().__init__(preload)
        self._followers: dict[int, Channel] = {}
        # The jobs that have failed on another node, each with the reason and the time at which to give up on it.
        self._failing: dict[Job, tuple[str, float]] = {}
        try:
            self._await_followers(trials)
        except BaseException:
            self.close()
            raise

    def start(self, trial: Trial, folder: Path, number: int | None = None) -> Job:
        job = super().start(trial, folder, number)
        options = {key: getattr(trial.options, key) for key in _OPTIONS}
        order = {"workload": _workload(trial), "settings": trial.settings.given(), "options": options}
        order |= {key: getattr(trial, key) for key in _TASK_FIELDS}
        if not job.ended:
            for follower in self._followers_of(job):
                follower.send(start=job.number, **order)
        return job

    def wait(self, seconds: float) -> None:
        super().wait(seconds)
        for node, follower in list(self._followers.items()):
            if select.select([follower], [], [], 0)[0]:
                self._receive_failures(node, follower)
        for job, (reason, deadline) in list(self._failing.items()):
            if job.ended:
                del self._failing[job]
            elif pauses.clock() > deadline:
                del self._failing[job]
                job.start_failure = StartFailed(reason)
                self.kill(job)

    def close(self) -> None:
        super().close()
        for follower in self._followers.values():
            follower.send(done=True)
            follower.close()

    def _finish(self, job: Job, exit_code: int) -> None:
        super()._finish(job, exit_code)
        for follower in self._followers_of(job):
            follower.send(end=job.number)

    def _followers_of(self, job: Job) -> list[Channel]:
        return [follower for node, follower in self._followers.items() if node < job.trial.settings.num_nodes]

    def _receive_failures(self, node: int, follower: Channel) -> None:
        try:
            messages = follower.receive()
        except EOFError:
            self._followers.pop(node).close()
            raise TrainperfError(f"trainperf on node {node} has ended or cannot be reached.") from None
        for message in messages:
            for job in (job for job in self._jobs.values() if job.number == message["failed"]):
                self._failing[job] = f"Node {node}: {message['reason']}", pauses.clock() + _GRACE_SECONDS

    def _await_followers(self, trials: list[Trial]) -> None:
        """The listener is closed afterwards, since each trial's rendezvous uses the same port."""
        count, expected = node_count(trials), [nodes.fingerprints(trial) for trial in trials]
        deadline, greetings = pauses.clock() + nodes.JOIN_SECONDS, {}
        with nodes.listen(*nodes.master_address(count)) as listener:
            while len(self._followers) < count - 1:
                if not select.select([listener], [], [], max(0, deadline - pauses.clock()))[0]:
                    joined = len(self._followers) + 1
                    raise TrainperfError(f"Only {joined} of {count} nodes joined within {nodes.JOIN_SECONDS} s.")
                channel = Channel(listener.accept()[0])
                greeting = _greeting(channel)
                if greeting.get("node") in range(1, count) and greeting["node"] not in self._followers:
                    self._followers[greeting["node"]], greetings[greeting["node"]] = channel, greeting["trials"]
                else:
                    channel.send(refusal=f"Each of the {count} nodes needs a NODE_RANK of its own, counted from 0.")
                    channel.close()
        for node, theirs in greetings.items():
            if theirs != expected:
                keys = {key for pair in zip(expected, theirs, strict=False) for key in nodes.differing(*pair)}
                refusal = nodes.disagreement(node, sorted(keys) or ["the sweep"])
                for follower in self._followers.values():
                    follower.send(refusal=refusal)
                raise ConfigError(refusal)


def _greeting(channel: Channel) -> dict[str, Any]:
    """A node's first message. Empty if something else has connected, such as a health check."""
    with contextlib.suppress(EOFError, ValueError):
        while select.select([channel], [], [], 5)[0]:
            if messages := channel.receive():
                return messages[0] if isinstance(messages[0], dict) and "trials" in messages[0] else {}
    return {}


def follow(trials: list[Trial]) -> None:
    """Take part in the first node's trials, until it is done."""
    with contextlib.ExitStack() as stack:
        launcher = Launcher(preload=not trials[0].recipe.command)
        stack.callback(launcher.close)
        leader = stack.enter_context(contextlib.closing(_connect(*nodes.master_address(node_count(trials)))))
        leader.send(node=nodes.node_rank(), trials=[nodes.fingerprints(trial) for trial in trials])
        jobs: dict[int, Job] = {}
        while True:
            for message in _receive_orders(leader):
                if "done" in message:
                    return
                if "refusal" in message:
                    raise ConfigError(message["refusal"])
                if "start" in message:
                    folder = Path(tempfile.mkdtemp(dir=launcher.scratch))
                    jobs[message["start"]] = launcher.start(
                        _trial_from_order(trials, message), folder, message["start"]
                    )
                elif job := jobs.pop(message["end"], None):
                    launcher.kill(job)
            launcher.wait(0)
            for number in [number for number, job in jobs.items() if job.ended]:
                if (outcome := jobs.pop(number).outcome()).status != "ok":
                    leader.send(failed=number, reason=outcome.reason)


def _receive_orders(leader: Channel) -> list[dict[str, Any]]:
    try:
        return leader.receive() if select.select([leader], [], [], 0.05)[0] else []
    except EOFError:
        raise TrainperfError("trainperf on the first node has ended or cannot be reached.") from None


def _trial_from_order(trials: list[Trial], message: dict[str, Any]) -> Trial:
    own = next(trial for trial in trials if _workload(trial) == message["workload"])
    options = {key: message["options"][key] for key in _OPTIONS}
    options["memory_budget"] = options["memory_budget"] and values.Bytes(options["memory_budget"])
    task = {key: message[key] for key in _TASK_FIELDS}
    return dataclasses.replace(own.with_options(**options), settings=Settings(**message["settings"]), **task)


def _connect(host: str, port: int) -> Channel:
    deadline = pauses.clock() + nodes.JOIN_SECONDS
    while pauses.clock() < deadline:
        with contextlib.suppress(OSError):
            connection = socket.create_connection((host, port), 5)
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            return Channel(connection)
        time.sleep(0.2)
    raise TrainperfError(f"The first node did not answer at {host}:{port} within {nodes.JOIN_SECONDS} s.")
