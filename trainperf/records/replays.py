"""What the supervisor asks of a warm process, and what that measures. They pass as files in the trial's folder."""

from dataclasses import dataclass, field
from typing import Any

from trainperf.records.serialization import Record

REQUEST_FILE, ANSWER_FILE = "request.json", "answer.json"
NO_LOADER = "the batches come from no DataLoader"


@dataclass(kw_only=True)
class ReplayRequest(Record):
    """`kind` is steps, loaders, describe, profile or stop."""

    kind: str
    changes: dict[str, Any] = field(default_factory=dict)  # to the trial's settings
    steps: int = 1  # to time
    seconds: float = 0.0  # for which to time a loader
    inspects: bool = False  # also measure the memory
    checks: list[str] = field(default_factory=list)  # the settings that are yet to be compared with the original
    validation: bool = False  # time its loaders too


@dataclass(kw_only=True)
class StepTiming(Record):
    """Seconds for all batches of one optimizer step, without loading them and without the framework."""

    forward: float = 0.0
    backward: float = 0.0
    optimizer: float = 0.0
    batches: int = 1
    setup_seconds: float = 0.0  # for compiling
    page_faults: float = 0.0
    growth: float = 0.0  # the bytes that every step added to the memory
    peak_mb: float | None = None
    host_mb: float = 0.0  # what the process took beyond what it had
    # Of the request's `checks`: those under which the gradients and the update agree with the original's, and those
    # that the guard watches and has passed.
    proved: list[str] = field(default_factory=list)
    guarded: list[str] = field(default_factory=list)
    waste: dict[str, str] = field(default_factory=dict)  # as in the Ledger

    @property
    def seconds(self) -> float:
        return self.forward + self.backward + self.optimizer


@dataclass(kw_only=True)
class Loading:
    """Seconds for one batch, while nothing else runs."""

    wall: float = 0.0
    cpu: float = 0.0  # in all processes
    receive: float = 0.0  # in the training thread: all of it without workers
    copy: float = 0.0  # the part of `receive` that moves it to the device
    start: float = 0.0  # what the first of each pass takes beyond that
    workers: int = 0


@dataclass(kw_only=True)
class LoaderTiming(Record):
    train: Loading = field(default_factory=Loading)
    validation: Loading | None = None
    setup_seconds: float = 0.0  # for filling a cache
    host_mb: float = 0.0  # in workers, queues and caches
