"""The quality check: train a candidate and a reference on paired seeds until there is a verdict."""

import contextlib
import math
from dataclasses import dataclass, field, replace

from trainperf._utils import pauses
from trainperf.analysis.gate import LEAST_SEEDS, LEAST_STEPS, Check, Criterion
from trainperf.analysis.seeds import same_seed_notes
from trainperf.commands.tune.candidates import Candidate
from trainperf.errors import OutOfTime
from trainperf.records import metrics
from trainperf.records.notes import Note
from trainperf.records.trial import Result
from trainperf.supervisor.session import Session

NO_TIME = "the budget left no time for it"
_MOST_SEEDS = 8
_FEWEST_STEPS, _MOST_STEPS = 10, 1000
# Of a run's seconds, for its last validation. A longer one is cut short, alike on both sides.
_VALIDATION_SHARE, _FEWEST_BATCHES = 0.25, 4


@dataclass
class Gate:
    session: Session
    tolerance: float
    # The baseline's survey, which shows the metric and what learning nothing scores.
    first: Result
    checks: list[Check] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    _steps: int = 0
    _batches: int | None = None
    _whole_run: bool = False
    _runs: dict[tuple[Candidate, int, int], tuple[Result, float]] = field(default_factory=dict)

    def plan(
        self, pair: tuple[Candidate, Candidate], seconds: float, run_steps: int | None, seeds: int = LEAST_SEEDS + 1
    ) -> float:
        """Choose the runs' length so that `seconds` pay for `seeds`. Returns what one pair of runs will take."""
        surveys = [side.survey for side in pair if side.survey]
        # A command starts again for each seed but the first.
        starting = surveys[0].start_s * (seeds - 1) / seeds if surveys else 0
        validating = sum(run.pace.validation for run in surveys)
        share = min(1, _VALIDATION_SHARE * seconds / seeds / validating) if validating else 1
        self._batches = None
        if share < 1:
            self._batches = max(_FEWEST_BATCHES, math.ceil(share * surveys[0].validation_batches))
        fixed = starting + share * validating + sum(1 + side.seconds for side in pair)
        per_step = sum(side.step_seconds for side in pair)
        for run in surveys:
            per_step += (run.pace.epoch * run.counts.epochs) / run.counts.steps
            per_step += share * run.pace.validation * run.counts.validations / run.counts.steps
        affordable = (seconds / seeds - fixed) / per_step
        # Fewer seeds of a length that can tell are worth more than many that cannot.
        fewest = LEAST_STEPS if fixed + LEAST_STEPS * per_step < seconds / min(seeds, LEAST_SEEDS) else _FEWEST_STEPS
        self._steps = int(min(max(fewest, affordable), run_steps or _MOST_STEPS))
        self._whole_run = self._steps == run_steps
        return fixed + self._steps * per_step

    def check(self, reference: Candidate, candidate: Candidate, if_alarming: bool = False) -> Check:
        """`if_alarming` goes on past one seed only if that looks bad. A check that is cut short keeps what it has."""
        check = Check(verdict="unchecked", reason=NO_TIME, label=candidate.side.label)
        criterion = Criterion(
            metric=self.first.metric,
            goal=self.first.goal,
            tolerance=self.tolerance,
            whole_run=self._whole_run,
        )
        with contextlib.suppress(OutOfTime):
            for seed in range(_MOST_SEEDS):
                if seed and self._cost(reference, candidate, seed) > self.session.seconds_left():
                    break
                if self._add_seed(check, criterion, reference, candidate, seed):
                    break
                if if_alarming and not criterion.is_alarming(check):
                    return check
        criterion.finish(check)
        if check.rejected or not if_alarming:
            self.checks.append(check)
        return check

    def _add_seed(self, check: Check, criterion: Criterion, first: Candidate, second: Candidate, seed: int) -> bool:
        """True if no further seed is of use."""
        reference = self._run(first, seed)
        if reference.status != "ok":
            check.verdict, check.reason = "unchecked", f"the baseline is {reference.status}: {reference.reason}"
            return True
        if repeated := same_seed_notes([self._run(first, earlier) for earlier in range(seed + 1)]):
            self.notes = repeated
            return True
        if not seed:
            criterion.metric, criterion.goal = reference.metric, reference.goal
            criterion.first_loss = reference.metrics.get(metrics.FIRST_LOSS)
            check.loss = next(
                (name for name in (metrics.VAL_LOSS, metrics.LATE_LOSS) if name in reference.metrics), None
            )
        if reference.quality is None and not check.loss:
            check.reason = "the module logs no validation metric, and returns no loss"
            return True
        result = self._run(second, seed)
        measures = [(criterion.metric, check.baseline, check.values), (check.loss, check.baseline_losses, check.losses)]
        measures = [measure for measure in measures if measure[0] in reference.metrics]
        if result.status != "ok" or any(name not in result.metrics for name, *_ in measures):
            why = f"{result.status}: {result.reason}" if result.status != "ok" else "without a finite metric"
            check.verdict, check.reason, check.rejected = "worse", f"its training is {why}", True
            return True
        check.steps = self._steps
        # All are read afresh: a later run can show that the earlier accuracies were percentages.
        for name, references, values in measures:
            references[:] = [self._run(first, earlier).metrics[name or ""] for earlier in range(seed + 1)]
            values[:] = [self._run(second, earlier).metrics[name or ""] for earlier in range(seed + 1)]
        criterion.untrained = self.first.curve[0][2] if self.first.curve else None
        return criterion.update(check)

    def _cost(self, reference: Candidate, candidate: Candidate, seed: int) -> float:
        """The seconds that this seed's missing runs will take, going by the seed before."""
        missing = (side for side in (reference, candidate) if (side, seed, self._steps) not in self._runs)
        return sum(self._runs[side, seed - 1, self._steps][1] for side in missing)

    def _run(self, candidate: Candidate, seed: int) -> Result:
        if (key := (candidate, seed, self._steps)) not in self._runs:
            trial, start = candidate.side.trial, pauses.clock()
            trial = trial.with_options(seed=(trial.options.seed + seed) % 2**32, save="none", resume=False)
            trial = trial if self._whole_run else trial.with_options(max_steps=self._steps, max_epochs=None)
            trial = replace(trial, task="quality", validation_batches=self._batches)
            result = self.session.run(trial, f"quality: {candidate.side.label} seed={trial.options.seed}")
            self._runs[key] = result, pauses.clock() - start
        return self._runs[key][0]
