"""Short trainings of a winner and the baseline on paired seeds, which can reject it for gross harm."""

import contextlib
import math
from dataclasses import dataclass, field, replace

from trainperf._utils import pauses
from trainperf.analysis.quality import Check, QualityCriterion
from trainperf.analysis.seeds import same_seed_notes
from trainperf.commands.tune.candidate import TuneCandidate
from trainperf.commands.tune.trials import Trials
from trainperf.errors import OutOfTime
from trainperf.records import metrics
from trainperf.records.notes import Note
from trainperf.records.trial import Result
from trainperf.supervisor.session import Session

NO_TIME = "the budget left no time for it"
_MAX_SEEDS = 8
_MIN_STEPS, _MAX_STEPS = 10, 1000
# A validation that would take more than this share of a run is cut short, equally in both runs of a pair.
_VALIDATION_SHARE = 0.25
_MIN_VALIDATION_BATCHES = 4


@dataclass
class QualityGate:
    session: Session
    tolerance: float
    baseline_survey: Result  # it names the metric
    checks: list[Check] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    _steps: int = 0
    _validation_batches: int | None = None
    _is_whole_run: bool = False
    # By candidate, seed and steps: the result, and the seconds that it took.
    _runs: dict[tuple[TuneCandidate, int, int], tuple[Result, float]] = field(default_factory=dict)

    def choose_length(
        self, trials: Trials, pair: tuple[TuneCandidate, TuneCandidate], seconds: float, run_steps: int | None
    ) -> float:
        """Make the runs as long as `seconds` allow for one pair of them. Returns what that will take."""
        run, paces = trials.model.survey, [trials.pace(candidate) for candidate in pair]
        validating = sum(pace.validation for pace in paces)
        validated_share = min(1, _VALIDATION_SHARE * seconds / validating) if validating else 1
        self._validation_batches = None
        if validated_share < 1:
            self._validation_batches = max(_MIN_VALIDATION_BATCHES, math.ceil(validated_share * run.validation_batches))

        fixed = validated_share * validating + sum(1 + trials.seconds_to_start(candidate) for candidate in pair)
        shortened = [replace(pace, validation=validated_share * pace.validation) for pace in paces]
        per_step = sum(pace.seconds(run.counts) for pace in shortened) / run.counts.steps

        steps = max(_MIN_STEPS, (seconds - fixed) / per_step)
        self._steps = int(min(steps, run_steps or _MAX_STEPS))
        self._is_whole_run = self._steps == run_steps
        return fixed + self._steps * per_step

    def check(self, reference: TuneCandidate, candidate: TuneCandidate) -> Check:
        """It goes on past the first seed only if that looks bad. It judges what it has in time."""
        check = Check(verdict="unchecked", reason=NO_TIME, label=candidate.label)
        survey = self.baseline_survey
        criterion = QualityCriterion(
            metric=survey.metric, goal=survey.goal, tolerance=self.tolerance, whole_run=self._is_whole_run
        )
        with contextlib.suppress(OutOfTime):
            for seed in range(_MAX_SEEDS):
                if seed and self._seconds_for_seed(reference, candidate, seed) > self.session.seconds_left():
                    break
                if self._add_seed(check, criterion, reference, candidate, seed):
                    break
                if not criterion.is_alarming(check):
                    return check
        criterion.finish(check)
        if check.rejected:
            self.checks.append(check)
        return check

    def _add_seed(
        self, check: Check, criterion: QualityCriterion, reference: TuneCandidate, candidate: TuneCandidate, seed: int
    ) -> bool:
        """Returns True if further seeds would be of no use."""
        references = [self._train(reference, each) for each in range(seed + 1)]
        latest = references[-1]
        if latest.status != "ok":
            check.verdict, check.reason = "unchecked", f"the baseline is {latest.status}: {latest.reason}"
            return True
        if notes := same_seed_notes(references):
            self.notes = notes
            return True
        if not seed:
            criterion.metric, criterion.goal = latest.metric, latest.goal
            criterion.first_loss = latest.metrics.get(metrics.FIRST_LOSS)
            check.loss = next((name for name in (metrics.VAL_LOSS, metrics.LATE_LOSS) if name in latest.metrics), None)
        if latest.quality is None and not check.loss:
            check.reason = "the module logs no validation metric, and returns no loss"
            return True

        results = [self._train(candidate, each) for each in range(seed + 1)]
        measures = [(criterion.metric, check.baseline, check.values), (check.loss, check.baseline_losses, check.losses)]
        logged = [(name, expected, found) for name, expected, found in measures if name and name in latest.metrics]
        result = results[-1]
        if result.status != "ok" or any(name not in result.metrics for name, *_ in logged):
            problem = f"{result.status}: {result.reason}" if result.status != "ok" else "without a finite metric"
            check.verdict, check.reason, check.rejected = "worse", f"its training is {problem}", True
            return True
        # A strict precision is meant to end at some point. Any other setting that ends has changed the training.
        for key in result.switched_off.keys() & candidate.changes.keys() - {"precision"}:
            check.verdict, check.rejected = "worse", True
            check.reason = f"the guard ended {key}, since {result.switched_off[key]}"
            return True
        # Earlier seeds are read again, since a later run can show that their accuracies were percentages.
        for name, expected, found in logged:
            expected[:] = [run.metrics[name] for run in references]
            found[:] = [run.metrics[name] for run in results]
        check.steps = self._steps
        return criterion.update(check)

    def _seconds_for_seed(self, reference: TuneCandidate, candidate: TuneCandidate, seed: int) -> float:
        """For the runs that this seed still lacks, going by the seed before."""
        missing = (each for each in (reference, candidate) if (each, seed, self._steps) not in self._runs)
        return sum(self._runs[each, seed - 1, self._steps][1] for each in missing)

    def _train(self, candidate: TuneCandidate, seed: int) -> Result:
        """Each run is made once."""
        if (key := (candidate, seed, self._steps)) not in self._runs:
            trial, start = candidate.trial, pauses.clock()
            trial = trial.with_options(seed=(trial.options.seed + seed) % 2**32, save="none", resume=False)
            trial = trial if self._is_whole_run else trial.with_options(max_steps=self._steps, max_epochs=None)
            trial = replace(trial, task="quality", validation_batches=self._validation_batches)
            result = self.session.run(trial, f"quality: {candidate.label} seed={trial.options.seed}")
            self._runs[key] = result, pauses.clock() - start
        return self._runs[key][0]
