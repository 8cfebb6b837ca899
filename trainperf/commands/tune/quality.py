"""The quality check: train a candidate and the baseline on paired seeds until there is a verdict."""

import contextlib
from dataclasses import dataclass, field, replace

from trainperf import metrics, pauses
from trainperf.analysis.gate import LEAST_SEEDS, Check, Criterion
from trainperf.analysis.seeds import same_seed_notes
from trainperf.commands.tune.candidates import Candidate
from trainperf.errors import OutOfTime
from trainperf.notes import Note
from trainperf.supervisor.session import Session
from trainperf.trial import Result, Trial

_MOST_SEEDS = 8
_LEAST_STEPS, _MOST_STEPS = 10, 1000


@dataclass
class Gate:
    session: Session
    tolerance: float
    # The baseline after one step, which shows the metric, what a validation costs, and what learning nothing scores.
    first: Result | None = None
    obstacle: str | None = None
    checks: list[Check] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    _validation_seconds: float = 0.0
    _steps: int = 0
    _whole_run: bool = False
    _runs: dict[tuple[Candidate, int], tuple[Result, float]] = field(default_factory=dict)

    def prepare(self, baseline: Candidate) -> None:
        self.obstacle, start = "one validation takes too much of the budget", pauses.clock()
        trial = baseline.side.trial.with_options(max_steps=1, max_epochs=None)
        self.first = self._train(trial, "quality: baseline after one step")
        self._validation_seconds = max(0, pauses.clock() - start - baseline.seconds / 2)
        self.obstacle = None if self.first.quality is not None else "the module logs no validation metric"
        if self.first.status != "ok":
            self.obstacle = f"validation failed: {self.first.reason}"

    def plan(self, pair: tuple[Candidate, Candidate], seconds: float, run_steps: float | None) -> None:
        """Choose the runs' length so that `seconds` pay for the fewest seeds that can tell, and for one more pair."""
        measured = pair[0].result.metrics
        batch, epoch_steps = measured[metrics.SAMPLES_PER_STEP], measured.get(metrics.STEPS_PER_EPOCH, _MOST_STEPS)
        # A pilot spends about half of its time on starting, and a quarter of it on a step.
        fixed_seconds = sum(side.seconds / 2 + self._validation_seconds for side in pair)
        step_seconds = sum(batch / side.rate if side.rate else side.seconds / 4 for side in pair)
        step_seconds += 2 * self._validation_seconds / epoch_steps
        affordable = (seconds / (LEAST_SEEDS + 1) - fixed_seconds) / step_seconds
        self._steps = int(min(max(_LEAST_STEPS, affordable), run_steps or _MOST_STEPS))
        self._whole_run = self._steps == run_steps

    def check(self, baseline: Candidate, candidate: Candidate) -> Check:
        """A check that is cut short keeps what it has found."""
        assert self.first
        check = Check(verdict="unchecked", reason="the budget left no time for it", label=candidate.side.label)
        self.checks.append(check)
        criterion = Criterion(
            metric=self.first.metric,
            goal=self.first.goal,
            tolerance=self.tolerance,
            untrained=self.first.quality or 0,
            whole_run=self._whole_run,
        )
        with contextlib.suppress(OutOfTime):
            self._add_seeds(check, criterion, baseline, candidate)
        criterion.finish(check)
        return check

    def _add_seeds(self, check: Check, criterion: Criterion, baseline: Candidate, candidate: Candidate) -> None:
        references = []
        for seed in range(_MOST_SEEDS):
            if seed and self._cost(baseline, candidate, seed) > self.session.seconds_left():
                return
            reference = self._run(baseline, seed)
            if reference.quality is None:
                check.verdict, check.reason = "unchecked", f"the baseline is {reference.status}: {reference.reason}"
                return
            references.append(reference)
            if repeated := same_seed_notes(references):
                self.notes = repeated
                return
            result = self._run(candidate, seed)
            if result.quality is None:
                check.verdict, check.reason = "worse", f"its training is {result.status}: {result.reason}"
                check.rejected = True
                return
            check.steps = self._steps
            check.baseline.append(reference.quality)
            check.values.append(result.quality)
            if criterion.update(check):
                return

    def _cost(self, baseline: Candidate, candidate: Candidate, seed: int) -> float:
        """The seconds that this seed's missing runs will take, going by the seed before."""
        return sum(self._runs[side, seed - 1][1] for side in (baseline, candidate) if (side, seed) not in self._runs)

    def _run(self, candidate: Candidate, seed: int) -> Result:
        if (candidate, seed) not in self._runs:
            trial, start = candidate.side.trial, pauses.clock()
            trial = trial.with_options(seed=(trial.options.seed + seed) % 2**32)
            trial = trial if self._whole_run else trial.with_options(max_steps=self._steps, max_epochs=None)
            result = self._train(trial, f"quality: {candidate.side.label} seed={trial.options.seed}")
            self._runs[candidate, seed] = result, pauses.clock() - start
        return self._runs[candidate, seed][0]

    def _train(self, trial: Trial, label: str) -> Result:
        return self.session.run(replace(trial.with_options(save="none", resume=False), task="quality"), label)
