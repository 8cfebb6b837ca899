"""Whether settings keep the model's quality: they are trained against the baseline on paired seeds."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from trainperf import metrics
from trainperf.analysis import stats
from trainperf.analysis.search import Candidate
from trainperf.errors import OutOfTime
from trainperf.supervisor.session import Session
from trainperf.trial import Result, Trial

# The settings that can change the numbers that a step computes, the likeliest to do harm first.
ARITHMETIC = (
    "precision",
    "micro_batch_size",
    "loader",
    "cache",
    "attention",
    "compile",
    "channels_last",
    "fused_optimizer",
    "cudnn_benchmark",
    "strategy",
    "checkpointing",
)
_LEAST_SEEDS, _MOST_SEEDS = 3, 8
_LEAST_STEPS, _MOST_STEPS = 10, 1000
# A loss of this share of the quality, on every seed, needs no interval to be believed.
_GROSS = 0.1


@dataclass(kw_only=True)
class Check:
    """`verdict` is kept, worse, inconclusive or unchecked. `difference` and its interval are in the metric's units."""

    verdict: str
    reason: str
    label: str = ""
    steps: int = 0
    baseline: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None


def judge(values: Sequence[float], baseline: Sequence[float], goal: str | None, tolerance: float) -> str:
    """`tolerance` is a share of the baseline's quality. It may be asked again after every seed."""
    sign, scale = -1 if goal == "min" else 1, abs(statistics.fmean(baseline))
    gains = [sign * (own - theirs) for own, theirs in zip(values, baseline, strict=True)]
    mean, low, high = stats.mean_of(gains, stats.SEQUENTIAL_ALPHA)
    if low is None or high is None:
        return "inconclusive"
    if max(gains) < -max(_GROSS, tolerance) * scale or (high < 0 and mean < -tolerance * scale):
        return "worse"
    return "kept" if len(gains) >= _LEAST_SEEDS and low >= -tolerance * scale else "inconclusive"


@dataclass
class Gate:
    session: Session
    tolerance: float
    # The baseline after one step, which shows the metric, what a validation costs, and what learning nothing scores.
    first: Result | None = None
    obstacle: str | None = None
    checks: list[Check] = field(default_factory=list)
    _validation_seconds: float = 0.0
    _steps: int = 0
    _whole_run: bool = False
    _runs: dict[tuple[Candidate, int], tuple[Result, float]] = field(default_factory=dict)

    def prepare(self, baseline: Candidate) -> None:
        self.obstacle, start = "one validation takes too much of the budget", time.monotonic()
        trial = baseline.side.trial.with_options(max_steps=1, max_epochs=None)
        self.first = self._train(trial, "quality: baseline after one step")
        self._validation_seconds = max(0, time.monotonic() - start - baseline.seconds / 2)
        self.obstacle = None if self.first.quality is not None else "the module logs no validation metric"
        if self.first.status != "ok":
            self.obstacle = f"validation failed: {self.first.reason}"

    def plan(self, pair: tuple[Candidate, Candidate], seconds: float, run_steps: float | None) -> None:
        """As many steps as leave time for the fewest seeds that can tell, and for a second choice."""
        found = pair[0].result.metrics
        batch, epoch = found[metrics.SAMPLES_PER_STEP], found.get(metrics.STEPS_PER_EPOCH, _MOST_STEPS)
        fixed = sum(one.seconds / 2 + self._validation_seconds for one in pair)
        step = sum(batch / one.rate if one.rate else one.seconds / 4 for one in pair)
        affordable = (seconds / (_LEAST_SEEDS + 1) - fixed) / (step + 2 * self._validation_seconds / epoch)
        self._steps = int(min(max(_LEAST_STEPS, affordable), run_steps or _MOST_STEPS))
        self._whole_run = self._steps == run_steps

    def check(self, baseline: Candidate, candidate: Candidate) -> Check:
        """Add seeds until there is a verdict. A check that is cut short keeps what it has found."""
        check = Check(verdict="unchecked", reason="the budget left no time for it", label=candidate.side.label)
        self.checks.append(check)
        try:
            for seed in range(_MOST_SEEDS):
                if seed and self._cost(baseline, candidate, seed) > self.session.seconds_left():
                    break
                theirs, own = (self._run(one, seed) for one in (baseline, candidate))
                if theirs.quality is None:
                    check.verdict, check.reason = "unchecked", f"the baseline is {theirs.status}: {theirs.reason}"
                    break
                if own.quality is None:
                    check.verdict, check.reason = "worse", f"its training is {own.status}: {own.reason}"
                    break
                check.baseline.append(theirs.quality)
                check.values.append(own.quality)
                if self._conclude(check, theirs) != "inconclusive":
                    break
        except OutOfTime:
            pass
        if len(check.values) == 1 and judge(check.values * 2, check.baseline * 2, theirs.goal, 2 * _GROSS) == "worse":
            check.verdict = "worse"  # one seed proves nothing, but so large a loss is not worth the risk
        return check

    def _conclude(self, check: Check, run: Result) -> str:
        check.steps, seeds = self._steps, len(check.values)
        check.verdict = verdict = judge(check.values, check.baseline, run.goal, self.tolerance)
        differences = [own - theirs for own, theirs in zip(check.values, check.baseline, strict=True)]
        check.difference, low, high = stats.mean_of(differences, stats.SEQUENTIAL_ALPHA)
        check.difference_low, check.difference_high = low, high
        own, theirs = statistics.fmean(check.values), statistics.fmean(check.baseline)
        length = "the whole run" if self._whole_run else f"{self._steps:,} steps"
        check.reason = f"{run.metric} {own:.4g} against {theirs:.4g} after {length} on {seeds} seed{'s' * (seeds > 1)}"
        if low is not None:
            check.reason += f", difference {low:+.2g} to {high:+.2g}" if any(differences) else ", equal on each"
        untrained = (self.first and self.first.quality) or 0
        learned = (untrained - theirs if run.goal == "min" else theirs - untrained) > self.tolerance * abs(theirs)
        if verdict == "kept" and not learned and not self._whole_run:
            check.verdict, check.reason = "inconclusive", f"{check.reason}, but neither had learned anything yet"
        return verdict

    def _cost(self, baseline: Candidate, candidate: Candidate, seed: int) -> float:
        return sum(self._runs[one, seed - 1][1] for one in (baseline, candidate) if (one, seed) not in self._runs)

    def _run(self, candidate: Candidate, seed: int) -> Result:
        if (candidate, seed) not in self._runs:
            trial, start = candidate.side.trial, time.monotonic()
            trial = trial.with_options(seed=(trial.options.seed + seed) % 2**32)
            trial = trial if self._whole_run else trial.with_options(max_steps=self._steps, max_epochs=None)
            result = self._train(trial, f"quality: {candidate.side.label} seed={trial.options.seed}")
            self._runs[candidate, seed] = result, time.monotonic() - start
        return self._runs[candidate, seed][0]

    def _train(self, trial: Trial, label: str) -> Result:
        return self.session.run(replace(trial.with_options(save="none", resume=False), task="quality"), label)
