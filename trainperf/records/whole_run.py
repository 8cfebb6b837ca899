"""The predicted time of a user's whole run, from a short survey of its parts. docs/diagnose.md has the method."""

import dataclasses
from dataclasses import dataclass, field

from trainperf.records.serialization import Record

# The length that is assumed for a run when it is unknown.
LONG_RUN_SECONDS = 3600


@dataclass(kw_only=True)
class RunCounts:
    """How often each thing happens in the run."""

    steps: int
    epochs: int
    validations: int
    checkpoints: float
    is_known: bool  # if not, the counts are those of a run of LONG_RUN_SECONDS


@dataclass(kw_only=True)
class Durations:
    """Seconds for each step, for each epoch beyond its steps, and for each whole validation."""

    step: float = 0.0
    epoch: float = 0.0
    validation: float = 0.0

    def seconds(self, counts: RunCounts) -> float:
        return self.step * counts.steps + self.between_steps(counts)

    def between_steps(self, counts: RunCounts) -> float:
        return self.epoch * counts.epochs + self.validation * counts.validations


@dataclass(kw_only=True)
class HookCost:
    """A hook of a callback or of the module, such as `Plotter.on_validation_end`."""

    name: str
    line: str | None
    pace: Durations
    is_progress_bar: bool = False


@dataclass(kw_only=True)
class WholeRun(Record):
    counts: RunCounts
    start_s: float  # from the start of the command to `fit`
    setup_s: float  # once, within `fit`: loaders, caches, the sanity check, compiling and warming up
    exit_s: float = 0.0  # for a command: Python's own exit
    guard_s: float = 0.0  # the guard's checks after its first, in a survey that was guarded
    loop: Durations  # without the hooks and the loggers
    logging: Durations = field(default_factory=Durations)
    hooks: list[HookCost] = field(default_factory=list)
    checkpoint_s: float = 0.0
    checkpoint_mb: float = 0.0
    data_wait: float | None = None  # the share of a step
    # What an epoch's first step spends on copying pages, after workers were forked. It is part of `loop.epoch`.
    fork_s: float = 0.0
    # Details that the advice mentions.
    steps_per_epoch: int | None = None
    validation_batches: int = 0
    is_validation_whole: bool = True  # False for a stream that was cut short, whose cost is then too low
    log_every_n_steps: int = 0
    reloads_loaders: bool = False
    unmeasured_loggers: list[str] = field(default_factory=list)
    # Memory that the end of an epoch does not free: the lists and dicts that kept growing, and the bytes per step.
    kept_containers: list[str] = field(default_factory=list)
    kept_bytes: float = 0.0

    @property
    def pace(self) -> Durations:
        paces = [self.loop, self.logging, *(hook.pace for hook in self.hooks)]
        return Durations(
            **{part.name: sum(getattr(pace, part.name) for pace in paces) for part in dataclasses.fields(Durations)}
        )

    def parts(self) -> dict[str, float]:
        """Seconds in the whole run."""
        counts = self.counts
        return {
            "start": self.start_s + self.setup_s + self.exit_s,
            "steps": self.loop.step * counts.steps + self.guard_s,
            "epoch start": self.loop.epoch * counts.epochs,
            "validation": self.loop.validation * counts.validations,
            "checkpoints": self.checkpoint_s * counts.checkpoints,
            "logging": self.logging.seconds(counts),
            "callbacks": sum(hook.pace.seconds(counts) for hook in self.hooks),
        }

    @property
    def seconds(self) -> float:
        return sum(self.parts().values())
