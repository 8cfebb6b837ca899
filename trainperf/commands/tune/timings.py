"""What the warm process has measured. The model's settings and the loaders' are timed apart, each once."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from trainperf._utils import pauses
from trainperf.analysis.space import Changes
from trainperf.records.replays import LoaderTiming, ReplayRequest, StepTiming
from trainperf.records.trial import Result
from trainperf.settings import INPUT_KEYS
from trainperf.supervisor.replays import WarmProcess

# Before any repeat shows otherwise, two timings of the same settings are taken to differ by this share.
_ASSUMED_NOISE = 0.06
_MOST_STEPS = 200
_STEP_TIMES = ("forward", "backward", "optimizer")


@dataclass(eq=False)
class Part:
    """The changes to the model or to the loaders, and their latest timing. There is none if they failed."""

    kind: str  # steps or loaders
    changes: Changes
    result: Result
    timing: Any = None  # a StepTiming or a LoaderTiming
    setup_seconds: float = 0.0  # for compiling, or for filling a cache
    first_took: float = 0.0  # seconds, with its checks but without compiling or filling a cache
    took: float = 0.0  # to time it again
    is_disturbed: bool = False  # whether other programs were busy during its latest timing

    @property
    def seconds(self) -> float:
        return self.timing.seconds if self.kind == "steps" else self.timing.train.wall


@dataclass
class Timings:
    process: WarmProcess
    seconds: float  # for which to time each part
    step_seconds: float = math.inf  # the baseline's
    times_validation: bool = False
    # The settings, each with its value, that a replay has compared with the original, and those that the guard watches.
    proved: list[tuple[str, Any]] = field(default_factory=list)
    guarded: list[tuple[str, Any]] = field(default_factory=list)
    _parts: list[Part] = field(default_factory=list)
    _drifts: list[float] = field(default_factory=lambda: [_ASSUMED_NOISE] * 2)

    @property
    def noise(self) -> float:
        """By how much two timings of the same steps differ."""
        recent = self._drifts[-8:]
        return math.sqrt(sum(drift**2 for drift in recent) / len(recent))

    def known(self, kind: str, changes: Changes) -> Part | None:
        changes = changes_to(kind, changes)
        return next((part for part in self._parts if (part.kind, part.changes) == (kind, changes)), None)

    def part(self, kind: str, changes: Changes, checks: Iterable[str] = ()) -> Part:
        """The first time it is also inspected, and those of its settings that are among `checks` are compared."""
        if part := self.known(kind, changes):
            return part
        changes = changes_to(kind, changes)
        part = Part(kind, changes, Result(status="ok"))
        checked = (*self.proved, *self.guarded)
        self._measure(
            part, inspects=True, checks=[key for key in checks if key in changes and (key, changes[key]) not in checked]
        )
        self._parts.append(part)
        effective = {key: value for key, value in changes.items() if key not in part.result.no_effect}
        if part.timing and kind == "steps":
            self.proved += [(key, effective[key]) for key in part.timing.proved if key in effective]
            self.guarded += [(key, effective[key]) for key in part.timing.guarded if key in effective]
        # A setting that was switched off on the way has had its share in the timing.
        if part.timing and not part.result.switched_off and not self.known(kind, effective):
            self._parts.append(replace(part, changes=effective, result=replace(part.result, no_effect={})))
        return part

    def time_again(self, parts: Iterable[Part]) -> None:
        for part in parts:
            first, before = part.timing, part.seconds
            self._measure(part)
            if part.timing and part.kind == "steps":
                self._drifts.append(math.log(part.seconds / before))
                part.timing = replace(first, **{name: getattr(part.timing, name) for name in _STEP_TIMES})
            elif part.timing:
                part.timing = replace(first, train=part.timing.train, validation=part.timing.validation)

    def seconds_for(self, kind: str, changes: Changes) -> float:
        """What `part` would take, going by those before."""
        if self.known(kind, changes):
            return 0
        earlier = [part.first_took for part in self._parts if part.kind == kind and part.timing][-2:]
        restart = 0 if self.process.is_running else self.process.restart_seconds
        return restart + max(earlier, default=2 * self.step_seconds)

    def _measure(self, part: Part, **options: Any) -> None:
        steps = min(_MOST_STEPS, max(1 if self.step_seconds > 1 else 2, round(self.seconds / self.step_seconds)))
        request = ReplayRequest(
            kind=part.kind,
            changes=part.changes,
            steps=steps,
            seconds=self.seconds,
            validation=self.times_validation,
            **options,
        )
        record: Any = StepTiming if part.kind == "steps" else LoaderTiming

        def measure() -> float:
            began = pauses.clock() + (0 if self.process.is_running else self.process.restart_seconds)
            result, part.timing = self.process.ask(request, record)
            part.result = result if request.inspects or not part.timing else part.result
            setup = part.timing.setup_seconds if part.timing else 0
            part.setup_seconds = max(part.setup_seconds, setup)  # a repeat finds the work done
            return max(0, pauses.clock() - began - setup)

        load = self.process.session.load
        spoiled, part.took = load.spoiled, load.when_quiet(measure)
        part.is_disturbed = load.spoiled > spoiled
        part.first_took = part.first_took or part.took


def changes_to(kind: str, changes: Changes) -> Changes:
    return {key: value for key, value in changes.items() if (key in INPUT_KEYS) == (kind == "loaders")}
