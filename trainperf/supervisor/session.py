"""Start, watch and record the trials of one command, however each of them ends."""

import contextlib
import math
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from trainperf._utils import machine, pauses
from trainperf._utils.files import write_atomically
from trainperf._utils.versions import untested
from trainperf.errors import ConfigError, OutOfTime, Unsupported
from trainperf.records import metrics
from trainperf.records.accuracy import on_one_scale
from trainperf.records.rules import check_rules, known_ranks
from trainperf.records.trial import OUTCOME_FILE, RESUME_FILE, STACKS_FILE, Options, Result, Trial
from trainperf.supervisor.cluster import MultiNodeLauncher, node_count
from trainperf.supervisor.devices import locks_for
from trainperf.supervisor.environment import expected_versions
from trainperf.supervisor.identity import Identities, git_tags
from trainperf.supervisor.launcher import Job, Launcher
from trainperf.supervisor.load import LoadWatch
from trainperf.tracking import store
from trainperf.tracking.secrets import secrets_in
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.trial_folder import (
    RUNS_FOLDER,
    TrialFolder,
    hide_asked,
    hide_messages,
    read_events,
    save_result,
    stored_result,
)
from trainperf.tracking.uploads import Uploads

_POLL_SECONDS = 0.5
# Logging takes CPU time from the trial that is being timed, so it is rare.
_DELIVERY_SECONDS = 30


class ProgressListener:
    """Receives messages and progress. This base class discards them."""

    def say(self, text: str) -> None: ...

    def progress(self, text: str, done: float = 0, total: float | None = None) -> None: ...


class Session(contextlib.ExitStack):
    def __init__(
        self,
        options: Options,
        watcher: ProgressListener | None = None,
        first_node: bool = True,
        preload: bool = True,
        scratch: Path | None = None,
    ) -> None:
        """With `scratch`, the trials' folders go there, and nothing goes to MLflow."""
        super().__init__()
        self._preload = preload
        # The trials on the command line, if other nodes run variants of them in step with this one.
        self._multi_node_trials: list[Trial] = []
        self.options, self.watcher, self.first_node = options, watcher or ProgressListener(), first_node
        self.root, self._is_tracked = (scratch or Path(RUNS_FOLDER)).resolve(), first_node and not scratch
        self.results: list[Result] = []
        self.tracker: Tracker | None = None
        self.uploads = Uploads()
        self.stopped = False
        self.waited = 0.0  # seconds spent waiting for other commands, or for other nodes
        self.deadline = math.inf  # by `pauses.clock`
        self._identities = Identities()
        self._git_tags: dict[str, dict[str, str]] = {}

    @classmethod
    def like(cls, trial: Trial, watcher: ProgressListener | None = None, first_node: bool = True) -> "Session":
        """For trials with this one's options and kind of workload."""
        return cls(trial.options, watcher, first_node, preload=not trial.recipe.command)

    @classmethod
    def leading(cls, trials: list[Trial], watcher: ProgressListener) -> "Session":
        """For a command that chooses variants of these trials as it goes. Any other nodes run what it chooses."""
        session = cls.like(trials[0], watcher)
        session._multi_node_trials = trials if node_count(trials) > 1 else []
        return session

    def __enter__(self) -> "Session":
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self.watcher.progress("waiting for the other nodes" if self._multi_node_trials else "starting")
            # The launcher comes first, so that its server imports torch while this process imports MLflow.
            began = pauses.clock()
            if self._multi_node_trials:
                self.launcher: Launcher = MultiNodeLauncher(self._multi_node_trials, self._preload)
            else:
                self.launcher = Launcher(self._preload, self.root)
            self.waited += pauses.clock() - began
            self.callback(self.launcher.close)
            self.load = LoadWatch(self.launcher.pids, self.seconds_left)
            if self._is_tracked:
                self.enter_context(store.mlflow_environment())
                self.tracker = Tracker(store.resolve_uri(self.options.tracking_uri), warn=self.watcher.say)
                self.uploads = Uploads(self.tracker)
                self.callback(lambda: self.uploads.close(self.results))
                self.uploads.recover(self.root, self.options.experiment)
            on_error.pop_all()
        return self

    def run(self, trial: Trial, label: str) -> Result:
        """Ctrl-C is passed on, after the trial has been ended and recorded."""
        check_is_training(trial)
        index_file = self._index_file(trial)
        earlier = None
        if trial.options.resume and index_file and index_file.exists():
            earlier = self.root / index_file.read_text()
        # Any other failure may have had a cause outside the trial, such as a missing package or a full memory.
        if earlier and (result := stored_result(earlier)) and result.status in ("ok", "diverged"):
            self.watcher.say(f"{label}: finished earlier, skipped.")
            self._add_result(result)
            return result
        with self.device(trial):
            folder = self.open(trial, label)
            job = None
            try:
                if earlier and (earlier / RESUME_FILE).exists():
                    self.watcher.say(f"{label}: continuing from its last checkpoint.")
                    (earlier / RESUME_FILE).rename(folder.path / RESUME_FILE)
                if index_file:
                    write_atomically(index_file, folder.path.name)
                self.uploads.deliver(folder)
                resumes = (folder.path / RESUME_FILE).exists()
                check_before_launch(trial)
                job = self.launcher.start(trial, folder.path)
                outcome = self.watch(job, label, folder)
                if resumes:  # a schedule may have changed the batches, or unfrozen layers, by then
                    outcome.shapes = None
            except Unsupported as refusal:
                outcome = Result(status="unsupported", reason=str(refusal))
            except BaseException as error:
                if job:
                    self.launcher.kill(job)
                stopped = isinstance(error, KeyboardInterrupt | OutOfTime)
                reason = "The command was stopped." if isinstance(error, KeyboardInterrupt) else str(error)
                outcome = folder.outcome_or_failure("interrupted" if stopped else "crashed", reason)
                self.close_trial(folder, trial, outcome)
                raise
            return self.close_trial(folder, trial, outcome)

    def open(self, trial: Trial, label: str, **tags: str) -> TrialFolder:
        secrets, target = self.secrets(trial), trial.recipe.target
        if target not in self._git_tags:
            self._git_tags[target] = git_tags(trial.recipe)
        versions = expected_versions(trial.recipe)
        tags |= {"hardware": machine.hardware()} | {f"version.{name}": v for name, v in versions.items()}
        asked: dict[str, Any] = {"label": label, "settings": trial.settings.as_dict(), "config": trial.config()}
        asked["given"] = list(trial.settings.given())
        # Each trial imports a function's code anew, so an edit during a sweep takes effect.
        asked["inputs"] = self._identities.inputs(trial, reread_code=not trial.recipe.command)
        folder = TrialFolder.create(
            self.root,
            store=self.tracker.name if self.tracker else "",
            experiment=trial.options.experiment,
            asked=hide_asked(asked, secrets) | {"hardware": machine.hardware(), "versions": versions},
            tags={"trainperf.task": trial.task} | tags | self._git_tags[target],
        )
        self.uploads.pending.append(folder)
        return folder

    def close_trial(self, folder: TrialFolder, trial: Trial, outcome: Result) -> Result:
        result = folder.finish(outcome, self.secrets(trial))
        self._add_result(result)
        self.uploads.deliver_finished(self.results)
        result.run_id = folder.run_id
        return result

    def watch(
        self, job: Job, label: str, folder: TrialFolder | None = None, enough: Callable[[], bool] = bool
    ) -> Result:
        """Wait for a job to end, or to have reported `enough`, and end it at its timeout."""
        offset, timeout = 0, job.trial.options.timeout
        requested = delivered = pauses.clock()
        self.watcher.progress(label)
        while not job.ended and not enough():
            self.check_time()
            self.launcher.wait(_POLL_SECONDS if enough is bool else _POLL_SECONDS / 10)
            for event, offset in read_events(job.folder, offset):  # noqa: B007, B020
                if "step" in event:
                    self.watcher.progress(label, event["step"], event["total"])
                elif "say" in event:
                    self.watcher.say(f"{label}: {event['say']}")
                elif "phase" in event:
                    self.watcher.progress(f"{label}: {event['phase']}")
            if timeout and seconds_running(job, requested) > timeout and not job.ended:
                return self.time_out(job, timeout)
            if folder and pauses.clock() - delivered > _DELIVERY_SECONDS and not job.ended:
                self.uploads.deliver(folder)
                delivered = pauses.clock()
        return self.outcome(job)

    def outcome(self, job: Job) -> Result:
        """What an ended job reported, without the trial's credentials."""
        return hide_messages(job.outcome(), self.secrets(job.trial))

    @contextlib.contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Whatever is running at the deadline is ended, and OutOfTime is raised."""
        before, self.deadline = self.deadline, min(deadline, self.deadline)
        try:
            yield
        finally:
            self.deadline = before

    @contextlib.contextmanager
    def attempt(self, seconds: float) -> Iterator[None]:
        """Abandon the block after that many seconds, without raising."""
        with contextlib.suppress(OutOfTime), self.until(pauses.clock() + seconds):
            yield

    def seconds_left(self) -> float:
        return self.deadline - pauses.clock()

    def check_time(self) -> None:
        if self.seconds_left() <= 0:
            raise OutOfTime("Its part of the budget ran out.")

    def time_out(self, job: Job, timeout: float) -> Result:
        if job.pid is None:
            self.launcher.kill(job)
            return Result(status="timeout", reason=f"The command had not begun to train after timeout={timeout:g} s.")
        job.signal(signal.SIGCONT)
        job.signal(signal.SIGUSR1)  # each process writes its stacks
        self.launcher.wait(0.5)
        self.launcher.kill(job)
        if (job.folder / OUTCOME_FILE).exists():  # the training had finished, and only the equivalence check had not
            return job.outcome()
        reason = f"Still running after timeout={timeout:g} s. Its stack traces are in {job.folder / STACKS_FILE}."
        return Result(status="timeout", reason=reason)

    @contextlib.contextmanager
    def device(self, *trials: Trial) -> Iterator[None]:
        """Wait for other commands' timed trials on the same devices: sharing would spoil the figures of both."""
        with contextlib.ExitStack() as held:
            for lock in locks_for(list(trials)) if self.first_node else ():
                try:
                    held.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    self.watcher.say("waiting for another trainperf command's trial to end")
                    start = pauses.clock()
                    held.enter_context(lock.acquire(poll_interval=0.02))
                    self.waited += pauses.clock() - start
            yield

    def secrets(self, trial: Trial) -> list[str]:
        return secrets_in(trial.config() | {"tracking_uri": trial.options.tracking_uri})

    def add_metrics(self, result: Result, figures: dict[str, float]) -> None:
        """For figures that are known only once other trials have run."""
        result.metrics |= figures
        save_result(result)
        if result.run_id:
            self.uploads.attempt(lambda tracker: tracker.add_metrics(result, figures))

    def key_of(self, trial: Trial) -> str:
        """A digest that is equal only for trials with the same config, code, data, machine, store and experiment."""
        return self._identities.key(trial, self.tracker.name if self.tracker else "")

    def _add_result(self, result: Result) -> None:
        if (line := untested(result.versions)) and all(each.versions != result.versions for each in self.results):
            self.watcher.say(line)
        self.results.append(result)
        for rescaled in on_one_scale(self.results):
            self.add_metrics(rescaled, {metrics.VAL_ACCURACY: rescaled.metrics[metrics.VAL_ACCURACY]})

    def _index_file(self, trial: Trial) -> Path | None:
        """The file that names the folder of this trial's latest attempt, for `resume=true`."""
        # Nodes must all run the same trials, and only the first would know which to skip.
        if not self.tracker or trial.settings.num_nodes > 1:
            return None
        return self.root / ".index" / self.key_of(trial)


def check_before_launch(trial: Trial) -> None:
    """Refuse settings that cannot combine. Only the worker can tell how many devices a command chooses for itself."""
    chooses_devices = trial.recipe.command and trial.settings.devices is None
    ranks = None if chooses_devices else known_ranks(trial.settings)
    check_rules(trial.settings, ranks, training=trial.options.mode == "train")


def seconds_running(job: Job, requested: float) -> float:
    """The time that counts towards `timeout`. For a command it includes start-up, which can hang before `fit`."""
    started = requested if job.trial.recipe.command else job.started
    return pauses.clock() - started if started else 0.0


def check_is_training(trial: Trial) -> None:
    if trial.options.mode != "train":
        raise ConfigError("mode=inference is for `trainperf bench`.")
