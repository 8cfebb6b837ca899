"""One rank of a trial, as the tasks see it. A subclass for each way to train fills in the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
import torch.distributed as dist

from trainperf._utils import machine
from trainperf._utils.files import write_json
from trainperf._utils.patch import wrap
from trainperf._utils.world import World
from trainperf.core.monitor import Monitor
from trainperf.measure.memory import MB
from trainperf.measure.shapes import ShapeRecorder
from trainperf.measure.stopwatch import Stopwatch
from trainperf.records import metrics
from trainperf.records.trial import EVENTS_FILE, OUTCOME_FILE, Result, Trial
from trainperf.settings import Settings
from trainperf.worker.recorder import EventLog, Recorder, rounded
from trainperf.worker.replays.repeat import repeat_first_batches
from trainperf.worker.seed_digest import SeedDigest
from trainperf.worker.survey.prediction import Overhead

Returned = TypeVar("Returned")
# Nothing can call a script's own loop. So a task, and all that led to it, is a generator: where it yields, the process
# returns into the script, and a hook resumes it when the training is over. Under Lightning nothing ever yields.
Suspendable = Generator[None, None, Returned]

# The tasks that train as the real run does. A timing must not pay for the guard, nor a comparison hide behind it.
_GUARDED = ("train", "quality", "guarded_survey")


class Listeners(list[Callable[..., object]]):
    def __call__(self, *args: Any) -> None:
        for listener in self:
            listener(*args)


class Parked(ABC):
    """A command that waits where its training begins."""

    suspended: ClassVar[Suspendable[None]]  # all that led to the task, while the script's own loop runs
    is_forked = False
    seconds_to_start = seconds_to_exit = 0.0  # of the real command
    # If it is a launcher: the command of each rank.
    rank_command: list[str] | None = None

    @abstractmethod
    def why_not_forkable(self) -> str | None: ...

    @abstractmethod
    def layout(self, asked: Settings) -> tuple[int, int]:
        """The ranks to start on each node, and the nodes."""

    def worker(self, place: "Place") -> "Worker":
        raise NotImplementedError


@dataclass
class Place:
    trial: Trial
    folder: Path
    server: int  # the process that this one was forked from, and shares memory with
    rank: int = 0
    local_rank: int = 0
    ranks: int = 1


@dataclass
class Events:
    """Beside `Monitor.on_step`. Each validation event is given the loader's position among the validation loaders."""

    train_start: Listeners = field(default_factory=Listeners)
    loader_start: Listeners = field(default_factory=Listeners)  # the training loader's workers may start from now on
    epoch_start: Listeners = field(default_factory=Listeners)
    batch_start: Listeners = field(default_factory=Listeners)  # given the batch
    validation_start: Listeners = field(default_factory=Listeners)
    validation_batch_start: Listeners = field(default_factory=Listeners)
    validation_batch_end: Listeners = field(default_factory=Listeners)
    validation_end: Listeners = field(default_factory=Listeners)
    epoch_end: Listeners = field(default_factory=Listeners)  # after its validation, and between two steps
    script_end: Listeners = field(default_factory=Listeners)  # a script's own loop is over, with the settings in force


class Worker(ABC):
    """A task calls one `prepare_` method, adds its listeners, and then runs `yield from worker.train()`."""

    monitor: Monitor
    # Whether the step that has just ended came after an evaluation, whose time a clock outside would count as its own.
    was_interrupted = False

    def __init__(self, place: Place, parked: Parked | None) -> None:
        self.trial, self.folder, self.server = place.trial, place.folder, place.server
        self.rank, self.local_rank, self.ranks = place.rank, place.local_rank, place.ranks
        self.is_guarded = self.trial.task in _GUARDED
        self.start_s, self.exit_s = (parked.seconds_to_start, parked.seconds_to_exit) if parked else (0.0, 0.0)
        self.log = EventLog(self.folder / EVENTS_FILE if self.local_rank == 0 else None)
        self.recorder, self.on = Recorder(self.log), Events()
        self.attachment: Any = None  # the settings' outcome: `ledger`, `applied`, `no_effect` and `metrics`
        self.notes: list[str] = []
        self.samples_before = 0  # those of a checkpoint
        self._seed_digest, self.shapes = SeedDigest(), ShapeRecorder()

    # Running

    @abstractmethod
    def prepare_training(self, resumable: bool = False, validation_batches: int | None = None) -> None:
        """To train for the trial's length, and then validate."""

    @abstractmethod
    def prepare_timing(self, steps: int | None = None, validates: bool = False) -> None:
        """To train until `stop`, after `steps` if the task knows. Schedules stand still, and little is saved."""

    @abstractmethod
    def train(self) -> Suspendable[None]: ...

    @abstractmethod
    def stop(self) -> NoReturn:
        """From a listener: the task goes on after `train`, and no more of the project's code runs."""

    # The length

    @property
    @abstractmethod
    def steps_per_epoch(self) -> int | None: ...

    @abstractmethod
    def planned_steps(self, steps_per_epoch: int | None = None) -> int | None:
        """Of the whole training, known after its first steps. `steps_per_epoch` is for a stream without a length."""

    # For a survey

    @abstractmethod
    def shorten_validations(self, batches: Callable[[int, float], float]) -> None:
        """`batches` is given a validation loader's position and length, and returns how many batches to take."""

    @abstractmethod
    def end_epoch(self, needs_another: bool) -> bool:
        """After this step, if that can be done. Its validation follows."""

    def validation_workers(self, loader: int) -> int:
        return 0

    def callbacks(self) -> list[Any]:
        """Beside the model, the project's objects whose lists may grow."""
        return []

    def time_overhead(self, watch: Stopwatch) -> Overhead:
        """Call it at the start of training. Time that the answer does not claim counts as the loop's."""
        return Overhead()

    # The outcome

    @abstractmethod
    def add_quality(self, result: Result) -> None: ...

    @abstractmethod
    def save(self, path: Path) -> str | None:
        """Returns the reason if the weights cannot be saved."""

    @abstractmethod
    def add_check(self, result: Result) -> float:
        """After training, add what the equivalence check finds. Returns the FLOPs for one sample, or 0."""

    @abstractmethod
    def check(self) -> Suspendable[None]:
        """The task that runs the equivalence check alone."""

    def result(self, status: str, **fields: Any) -> Result:
        """With whatever has been applied and measured so far."""
        result = Result(status=status, hardware=machine.hardware(), versions=machine.versions(), **fields)
        result.seed_digest, result.shapes = self._seed_digest.digest, self.shapes.shapes()
        if not hasattr(attachment := self.attachment, "ledger"):
            return result
        result.applied, result.no_effect = attachment.applied, attachment.no_effect
        result.switched_off = dict(attachment.ledger.switched_off)
        result.notes = [*attachment.ledger.notes, *self.notes, *result.notes]
        measured = attachment.metrics
        if metrics.HOST_MB in measured:
            measured[metrics.HOST_MB] -= self._extra_bytes() / MB
        result.metrics = rounded(measured | result.metrics)
        return result

    def gather(self, value: Any) -> list[Any]:
        """The value that each rank passed. All of them must call this."""
        return World(self.ranks if dist.is_initialized() else 1).gather(value)

    def report(self, result: Result) -> None:
        if self.local_rank == 0:
            write_json(self.folder / OUTCOME_FILE, result.to_json())

    def _weights(self) -> Iterator[torch.Tensor]:
        yield from self.monitor.run.model.parameters()
        yield from self.monitor.run.model.buffers()

    def _extra_bytes(self) -> int:
        """The host memory in copies of the weights that a trial has, and the real run does not."""
        return 0

    def _observe(self, attachment: Any) -> None:
        """Before the run begins."""
        self.attachment, self.monitor = attachment, attachment.monitor
        monitor = self.monitor
        monitor.other_pids = [self.server] if self.local_rank == 0 else []
        self.recorder.attach(monitor)
        if self.trial.repeats_samples:
            repeat_first_batches(monitor)

        @wrap(None, monitor, "batch_start")
        def batch_start(original: Any, batch: Any, *args: Any) -> None:
            self._seed_digest.before_batch(monitor.run, batch, self._weights())
            self.shapes.record_batch(batch)
            self.on.batch_start(batch)
            original(batch, *args)

        def after_step() -> None:
            self._seed_digest.after_step()
            self.shapes.record_model(monitor.run.model)

        monitor.on_step.insert(0, after_step)
        self.on.train_start.append(lambda: setattr(self, "samples_before", monitor.samples))


def run_to_end(work: Suspendable[Returned]) -> Returned:
    """For a process that has no script to return into."""
    try:
        next(work)
    except StopIteration as end:
        return end.value
    raise RuntimeError("Only a command's own process can train in its loop.")


def steps_in(batches: float, accumulation: int) -> int | None:
    return math.ceil(batches / accumulation) if math.isfinite(batches) else None
