"""The course of `trainperf tune`: diagnose, search, check the winner, and measure it again."""

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

from trainperf import metrics, pauses
from trainperf.analysis import space, stats
from trainperf.analysis.comparison import Comparison
from trainperf.analysis.gate import ARITHMETIC, Check
from trainperf.analysis.tuning import Tuning
from trainperf.commands.bench import bench_sides
from trainperf.commands.diagnose import examine
from trainperf.commands.tune import fitting
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.commands.tune.quality import Gate
from trainperf.commands.tune.sameness import Sameness
from trainperf.commands.tune.summary import conclude
from trainperf.errors import ConfigError, OutOfTime, TrainperfError
from trainperf.supervisor.rounds import Side
from trainperf.supervisor.session import Session
from trainperf.trial import Trial, overrides

BUDGET = 600
_MB = 2**20
# The share of `memory_budget` that is used. The rest is for batches that are larger than those tried.
_USABLE = 0.95
_REPORT_SECONDS, _CONFIRM_SECONDS = 3, 60
# What a compile is taken to cost until one has been measured.
_COMPILE_SECONDS = 45
# The equivalence check takes about as long as this many pilots.
_CHECK_PILOTS = 4


def check_request(trial: Trial, choices: dict[str, list[Any]]) -> None:
    if trial.options.mode != "train":
        raise ConfigError("mode=inference is for `trainperf bench`.")
    for key, reason in space.LEFT_OUT.items():
        if len(choices.get(key, ())) > 1:
            raise ConfigError(f"tune takes one value for {key}, since {reason}. `trainperf bench` sweeps it.")


def tune_trial(session: Session, trial: Trial, choices: dict[str, list[Any]], started: float) -> Tuning:
    """`choices` holds the values that the user gave for each setting. `started` is when the budget began."""
    budget = trial.options.memory_budget
    # Peaks are judged here, so that a baseline that is over the budget can still be timed.
    unlimited = trial if trial.settings.micro_batch_size == "auto" else trial.with_options(memory_budget=None)
    search = Search(session, unlimited, choices, limit_mb=budget / _MB if budget else math.inf)
    with session.device(trial):
        tuner = _Tuner(search, Gate(session, trial.options.tolerance), trial, started + session.waited)
        try:
            tuner.run()
        except KeyboardInterrupt:
            if not tuner.has_answer:
                raise
            session.stopped = True
            tuner.notes.append("Stopped early: these are the best settings so far.")
        finally:
            search.record()
    seconds = pauses.clock() - tuner.started
    notes = [*tuner.notes, *tuner.sameness.notes]
    tuning = conclude(search, trial, tuner.quality, tuner.gate, tuner.bench, notes, seconds)
    return replace(tuning, equivalence=tuner.sameness.of(search.best))


def run_length(trial: Trial, measured: dict[str, float]) -> float | None:
    """The optimizer steps in the user's real run, if that is known. `measured` holds a pilot's metrics."""
    steps, epochs = trial.options.max_steps, trial.options.max_epochs
    if not steps and not epochs:
        if trial.recipe.command:
            return measured.get(metrics.PLANNED_STEPS)
        epochs = trial.recipe.trainer.get("max_epochs")
    limits = [steps or 0, (epochs or 0) * measured.get(metrics.STEPS_PER_EPOCH, 0)]
    return min((limit for limit in limits if limit > 0), default=None)


@dataclass
class _Tuner:
    search: Search
    gate: Gate
    asked: Trial
    started: float
    has_answer: bool = False
    quality: Check = field(default_factory=lambda: Check(verdict="unchecked", reason="it was stopped before the check"))
    bench: Comparison | None = None
    notes: list[str] = field(default_factory=list)
    run_steps: float | None = None

    def __post_init__(self) -> None:
        self.session, self.budget = self.search.session, self.asked.options.budget or BUDGET
        self.end = self.started + self.budget - _REPORT_SECONDS
        self.sameness = Sameness(self.search, self._say)
        self.search.round_seconds = min(3, max(self.search.round_seconds, self.budget / 400))

    def run(self) -> None:
        search = self.search
        try:
            with self.session.until(self.end):
                self._start()
        except OutOfTime:
            raise TrainperfError(f"budget={self.budget:g} ended before any settings had worked. Raise it.") from None
        self._diagnose()
        with self._within(0.15):
            self.gate.prepare(search.baseline)
        if self.gate.first and self.gate.first.status == "unsupported":
            raise ConfigError(self.gate.first.reason)
        if self.asked.options.objective == "memory":
            with self._within(0.4):
                fitting.shrink(search)
            search.limit_mb = min(search.limit_mb, 1.02 * search.best.peak_mb)
            self._tell()
        self._search()
        self._check_quality()
        self._check_equivalence()
        self._confirm()

    def _within(self, share: float) -> contextlib.ExitStack:
        """A share of the time that is left. What is under way when it ends is given up."""
        stack = contextlib.ExitStack()
        stack.enter_context(contextlib.suppress(OutOfTime))
        stack.enter_context(self.session.until(pauses.clock() + share * (self.end - pauses.clock())))
        return stack

    def _say(self, text: str) -> None:
        self.session.watcher.say(f"[{pauses.clock() - self.started:3.0f} s] {text}")

    def _tell(self, before: Candidate | None = None) -> None:
        """Say how each new candidate did. `before` was the best when they were raced, if they were."""
        for candidate in self.search.record():
            if candidate is self.search.baseline:
                continue
            earlier = before.changes if before else {}
            changes = {key: value for key, value in candidate.changes.items() if earlier.get(key) != value}
            outcome = candidate.outcome
            if not candidate.side.ok:
                outcome = f"{candidate.result.status}. {candidate.result.reason}"
            elif candidate.gain:
                outcome = f"{candidate.gain:.2f}x, {outcome}"
            elif not before:
                outcome = f"{candidate.peak_mb:,.1f} MB, {outcome}"
            self._say(f"{overrides(changes) or candidate.side.label}: {outcome}")

    def _start(self) -> None:
        search = self.search
        search.best = search.baseline = baseline = search.candidate({})
        result, baseline.outcome = baseline.result, "baseline"
        if result.status not in ("ok", "oom") or not result.applied:
            kind = ConfigError if result.status == "unsupported" else TrainperfError
            raise kind(f"The baseline is {result.status}: {result.reason}\n{result.traceback or ''}".strip())
        fitted = search.fits(baseline)
        search.limit_mb = max(_USABLE * search.limit_mb, baseline.peak_mb if fitted else 0)
        if not fitted:
            self._fit()
        self.has_answer, measured = True, search.baseline.result.metrics
        self.run_steps = run_length(self.asked, measured)
        search.run_samples = self.run_steps and self.run_steps * measured[metrics.SAMPLES_PER_STEP]

    def _fit(self) -> None:
        search, baseline = self.search, self.search.baseline
        needs = f"needs {baseline.peak_mb:,.1f} MB, which is too much" if baseline.side.ok else "runs out of memory"
        self._say(f"The baseline {needs}. Looking for settings that fit.")
        if not (ways := fitting.ways_to_fit(search, baseline)):
            least = min(search.tried, key=lambda candidate: candidate.peak_mb)
            smallest = f" The smallest, {least.side.label}, needs {least.peak_mb:,.1f} MiB." if least.side.ok else ""
            raise TrainperfError(f"No settings fit the memory.{smallest} Try more devices, or a smaller model.")
        winner = ways[0]
        with self._within(0.3):
            winner = search.race(ways)
        search.adopt(winner)
        baseline.outcome = "too much memory"
        if not baseline.side.ok:
            search.baseline = winner
            self.notes.append(f"Your settings run out of memory, so the baseline here is {winner.side.label}.")
        self._tell()

    def _diagnose(self) -> None:
        search = self.search
        # A diagnosis takes about 5 s and three pilots. It is skipped unless that is under a fifth of the time left.
        if 5 + 3 * search.baseline.seconds < 0.2 * (self.end - pauses.clock()):
            with self._within(0.25):
                search.facts = examine(self.session, search.baseline.side.trial) or search.facts
        planned = [key for key in space.order(search.facts) if search.moves(key)]
        bottleneck = f"The bottleneck is {search.facts.bottleneck}. " if search.facts.bottleneck else ""
        self._say(f"{bottleneck}Plan for {self.budget:g} s: try {', '.join(planned) or 'nothing'}.")
        self._say("Then check the quality and the equivalence, and measure the winner again.")

    def _search(self) -> None:
        search = self.search
        *keys, last = space.order(search.facts)
        # What is not spent here is for the quality check, where there can be one.
        with self._within(0.8 if self.gate.obstacle else 0.6):
            seen: dict[str, Candidate] = {}
            # Minor settings must not take the time that compiling needs. Where the input limits, they are not minor.
            left = self.session.seconds_left()
            compiles = search.moves(last) and self._may_compile() and left > 3 * _COMPILE_SECONDS
            end = pauses.clock() + 0.4 * left if compiles else math.inf
            self._go_through(keys, seen, math.inf if search.facts.bottleneck == "input" else end)
            self._go_through(keys, seen, end)
            if search.moves(last) and self._may_compile():
                for move in search.moves(last):
                    if self._may_compile():  # by now, the mode before has shown what compiling costs
                        self._improve(last, [move])
            self._go_through(keys, seen, math.inf)
        for key in (*keys, last):
            if search.has_tried(key) or not search.moves(key):
                continue
            if key == last and self._too_short_to_compile():
                search.skipped[key] = "the run is too short to repay it"
            else:
                search.skipped[key] = "the budget left no time for it"
                search.out_of_time.add(key)

    def _go_through(self, keys: list[str], seen: dict[str, Candidate], end: float) -> None:
        """Try each key, but begin none after `end`. `seen` holds the best candidate after each key's last turn.

        One gain can uncover another, so a key is tried again once the others have gained 15%.
        """
        search = self.search
        for key in keys:
            gain = search.best.speedup / seen[key].speedup if key in seen else math.inf
            if pauses.clock() < end and gain > (1 if key in search.choices else 1.15):
                self._improve(key)
                seen[key] = search.best

    def _compile_seconds(self) -> float:
        return self.search.cold_compile_seconds or _COMPILE_SECONDS

    def _too_short_to_compile(self) -> bool:
        samples, rate = self.search.run_samples, self.search.best.rate
        return bool(samples and rate and samples / rate < 2 * self._compile_seconds())

    def _may_compile(self) -> bool:
        has_time = "compile" in self.search.choices or self.session.seconds_left() > self._compile_seconds()
        return has_time and not self._too_short_to_compile()

    def _improve(self, key: str, moves: list[space.Changes] | None = None) -> None:
        search, before = self.search, self.search.best
        # A cache that takes long to fill must not cost the settings after it their turn.
        seconds = self.session.seconds_left() / (2 if key == "cache" else 1)
        try:
            with contextlib.suppress(OutOfTime), self.session.until(pauses.clock() + seconds):
                search.improve(moves or search.moves(key))
        finally:
            self._tell(before)
        self.session.check_time()

    def _check_quality(self) -> None:
        search, gate = self.search, self.gate
        winner, baseline = search.best, search.baseline
        suspects = [key for key in ARITHMETIC if winner.changes.get(key) != baseline.changes.get(key)]
        if not suspects or gate.obstacle:
            self.quality = self._unchecked(winner)
            return
        rounds = stats.MIN_ROUNDS * (winner.seconds + baseline.seconds + 2)
        # What follows needs time too: the equivalence check, and the rounds that measure the winner again.
        deadline = self.end - min(rounds + _CHECK_PILOTS * winner.seconds, 0.5 * (self.end - pauses.clock()))
        gate.plan((baseline, winner), deadline - pauses.clock(), self.run_steps)
        with contextlib.suppress(OutOfTime), self.session.until(deadline):
            if self._passes(winner):
                return
        if self.asked.options.objective == "memory":
            search.limit_mb = _USABLE * (self.asked.options.memory_budget or math.inf) / _MB
        # Until something has passed, the answer is what is known to be safe.
        if search.fits(baseline):
            search.best, self.quality = baseline, self._unchecked(baseline)
        safe = None
        with contextlib.suppress(OutOfTime), self.session.until((deadline + self.end) / 2):
            safe = self._without(winner, suspects)
            if safe:
                search.best, self.quality = safe, self._unchecked(safe)
        if len(suspects) == 1:  # leaving it out gave `safe`
            return
        with contextlib.suppress(OutOfTime), self.session.until(deadline):
            for key in suspects:
                # With other settings, compiling would start afresh.
                if (other := self._without(winner, [key, "compile"])) and other is not safe:
                    before = search.best, self.quality
                    if self._passes(other) and self.quality.verdict != "unchecked":
                        return
                    search.best, self.quality = before

    def _check_equivalence(self) -> None:
        search, winner = self.search, self.search.best
        if self.asked.options.objective == "memory":
            search.limit_mb = _USABLE * (self.asked.options.memory_budget or math.inf) / _MB
        try:
            with self._within(0.6):
                self.sameness.settle(self._without)
        finally:
            if search.best is not winner:
                self.quality = self._unchecked(search.best)
        # Without a reason, nothing but time stands in the way of checking the quality of what is left.
        if search.best is not winner and not self.quality.reason:
            self.quality.reason = "the budget left no time for it"
            with self._within(0.5):
                if not self._passes(search.best) and search.fits(search.baseline):
                    search.best, self.quality = search.baseline, self._unchecked(search.baseline)

    def _unchecked(self, candidate: Candidate) -> Check:
        baseline = self.search.baseline
        if candidate is baseline:
            return Check(verdict="kept", reason="these are the baseline's own settings")
        same = all(candidate.changes.get(key) == baseline.changes.get(key) for key in ARITHMETIC)
        return Check(
            verdict="unchecked",
            reason="these settings leave the arithmetic alone" if same else self.gate.obstacle or "",
        )

    def _passes(self, candidate: Candidate) -> bool:
        self._say(f"Checking the quality of {candidate.side.label}")
        self.search.best, self.quality = candidate, self.gate.check(self.search.baseline, candidate)
        self._say(f"Quality {self.quality.verdict}: {self.quality.reason}")
        if self.quality.rejected:
            candidate.outcome = "worse quality" if self.quality.verdict == "worse" else "other quality"
            self.notes.append(f"{candidate.side.label} was rejected: {self.quality.reason}.")
        return not self.quality.rejected

    def _without(self, winner: Candidate, keys: list[str]) -> Candidate | None:
        search = self.search
        kept = search.baseline.changes | {key: value for key, value in winner.changes.items() if key not in keys}
        reduced = search.candidate(kept)
        if not search.fits(reduced) and reduced.result.status in ("ok", "oom"):
            reduced = next(iter(fitting.ways_to_fit(search, reduced, keys)), reduced)
        if reduced is not search.baseline:
            reduced.added = [step for step in winner.added if step.settings.items() <= reduced.changes.items()]
        return reduced if search.fits(reduced) else None

    def _confirm(self) -> None:
        """The figure that won the search is the luckiest of many, so it is not the one to report."""
        search = self.search
        winner, baseline = search.best, search.baseline
        if winner is baseline:
            return
        self._say("Measuring the winner again on fresh processes")
        now = pauses.clock()
        wanted = max(_CONFIRM_SECONDS, self.budget / 5, 8 * (winner.seconds + baseline.seconds + 4))
        seconds = min(self.end - now, wanted)
        sides = [
            Side(
                candidate.side.trial.with_options(budget=max(1, seconds)),
                name,
                replace(candidate.result, metrics={**candidate.result.metrics}),
            )
            for candidate, name in ((baseline, "baseline"), (winner, winner.side.label))
        ]
        # A first round that is under way at the deadline may take a little longer: without it there is no figure.
        with self.session.until(self.end + 0.05 * self.budget):
            self.bench = bench_sides(self.session, sides, now - self.session.waited)
        row = self.bench.rows[1]
        if self.session.stopped:
            raise KeyboardInterrupt
        wanted_speed = self.asked.options.objective == "speed" and search.fits(baseline)
        no_gain = row.speedup is not None and row.verdict != "faster" and row.speedup < 1 + stats.MARGIN
        if wanted_speed and (no_gain or row.status not in ("ok", "interrupted")):
            why = f"measured again it is {row.speedup:.2f}x" if no_gain else f"it is {row.status}: {row.notes[0]}"
            self.notes.append(f"{winner.side.label} won the search, but {why}.")
            search.best, self.quality = baseline, self._unchecked(baseline)
