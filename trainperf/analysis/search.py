"""Try changes against the best settings so far, and keep those that shorten the user's run."""

import math
import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any

from trainperf import metrics
from trainperf.analysis import space
from trainperf.analysis.space import Changes, Facts
from trainperf.errors import OutOfTime
from trainperf.supervisor.rounds import Side, pilot, run_round, why_not_together
from trainperf.supervisor.session import Session
from trainperf.tracking.spool import Spool
from trainperf.trial import Result, Trial, overrides

# After each round, how far behind the leader is too far. One round alone can stray by 15%.
_TOO_FAR = (0.2, 0.07, 0.05, 0)
# The gain that a change must show to be worth having, and the difference that is worth naming.
_LEAST_GAIN, _NOISE = 1.02, 0.04
# The length that is assumed for a run when none is given.
LONG_RUN_SECONDS = 3600
# A real run compiles again for validation and for a short last batch, which a trial's first steps do not reach.
_COMPILES = 2


@dataclass(kw_only=True)
class Added:
    """What a change did when it was added to those before it. `gain` is a factor, from the search's short rounds."""

    settings: Changes
    gain: float | None = None
    memory: float | None = None  # the peak, as a factor


@dataclass(eq=False)
class Candidate:
    changes: Changes  # from the baseline
    side: Side
    spool: Spool | None
    seconds: float = 0.0  # that its first steps took, from the start of the process
    rate: float | None = None
    gain: float | None = None  # over the best of its time
    outcome: str = "not timed"
    added: list[Added] = field(default_factory=list)

    @property
    def result(self) -> Result:
        return self.side.result

    @property
    def peak_mb(self) -> float:
        return self.result.metrics.get(metrics.PEAK_MB, math.inf)

    @property
    def speedup(self) -> float:
        return math.prod(step.gain or 1 for step in self.added)

    @property
    def splits_batch_norm(self) -> bool:
        return any(note.startswith("BatchNorm") for note in self.result.notes)


@dataclass
class Search:
    session: Session
    trial: Trial
    choices: dict[str, list[Any]]
    facts: Facts = field(default_factory=Facts)
    limit_mb: float = math.inf
    run_samples: float | None = None  # in the user's real run, if its length was given
    round_seconds: float = 0.8
    tried: list[Candidate] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    baseline: Candidate = field(init=False)
    best: Candidate = field(init=False)
    # Seconds that a setting cost the first time. Later trials find the caches warm.
    _one_off: dict[tuple[str, Any], float] = field(default_factory=dict)
    _beaten: set[Candidate] = field(default_factory=set)

    def candidate(self, changes: Changes) -> Candidate:
        """Its first steps are run once, and show whether it works and how much memory it takes."""
        changes = {key: value for key, value in changes.items() if value != getattr(self.trial.settings, key)}
        if known := next((one for one in self.tried if one.changes == changes), None):
            return known
        self.session.check_time()
        trial, label = self.trial.with_settings(**changes), overrides(changes) or "baseline"
        spool = self.session.open(replace(trial, task="tune"), label)
        self.tried.append(made := Candidate(changes, Side(trial, label), spool))
        start = time.monotonic()
        try:
            pilot(self.session, made.side, spool.folder)
        except (OutOfTime, KeyboardInterrupt) as stop:
            made.side.interrupt(stop)
            raise
        made.seconds, found = time.monotonic() - start, made.result.metrics
        if made.side.ok and changes:
            warming = found.get(metrics.WARMUP_S, 0) - self.tried[0].result.metrics.get(metrics.WARMUP_S, 0)
            for key, cost in (("cache", found.get(metrics.CACHE_FILL_S, 0)), ("compile", _COMPILES * warming)):
                self._one_off[key, changes.get(key)] = max(cost, self._one_off.get((key, changes.get(key)), 0))
        return made

    def fits(self, candidate: Candidate) -> bool:
        if candidate.side.ok and candidate.peak_mb > self.limit_mb:
            candidate.outcome = "too much memory"
        return candidate.side.ok and candidate.peak_mb <= self.limit_mb

    def setup_seconds(self, candidate: Candidate) -> float:
        """What it costs before it gains: compiling, and filling a cache."""
        return sum(self._one_off.get(item, 0) for item in candidate.changes.items())

    def moves(self, key: str) -> list[Changes]:
        state = space.State(self.best.result.applied, self.facts, self.best.speedup)
        if isinstance(found := space.moves(key, state, self.choices), str):
            self.skipped.setdefault(key, found)
            return []
        self.skipped.pop(key, None)
        return found

    def improve(self, moves: list[Changes]) -> None:
        """Race the best settings against themselves with each of these changes."""
        best, rivals = self.best, []
        for move in moves:
            rival = self.candidate(best.changes | move)
            for key, value in move.items():
                if rival.result.status == "unsupported" and key not in self.choices and (key, value) in space.STAND_INS:
                    rival = self.candidate(best.changes | {key: space.STAND_INS[key, value]})
            if rival is best or rival in self._beaten or not self.fits(rival):
                continue
            if rival.result.applied == best.result.applied:
                rival.outcome = "no effect"
            elif rival.splits_batch_norm and not best.splits_batch_norm and not move.keys() & self.choices.keys():
                rival.outcome = "it would change BatchNorm's statistics"
            else:
                rivals.append(rival)
        if rivals:
            self.adopt(self.race(rivals))

    def race(self, rivals: list[Candidate]) -> Candidate:
        """Round by round, drop whoever is too far behind. The best so far runs in each, as the yardstick."""
        best = self.best
        sides = {one: replace(one.side, rates=[], timed_seconds=0) for one in (best, *rivals) if one.side.ok}
        alive, scores = [one for one in sides if self.fits(one)], {}
        together = not why_not_together([one.result for one in sides])
        yardstick = next(iter(sides))
        try:
            for rounds in range(len(_TOO_FAR)):
                running = [sides[one] for one in dict.fromkeys([yardstick, *alive])]
                self.session.watcher.progress(f"timing {running[-1].label}")
                run_round(self.session, running[:: -1 if rounds % 2 else 1], self.round_seconds, together)
                alive = [one for one in alive if sides[one].ok]
                if not sides[yardstick].ok or not alive:
                    break
                if sides[yardstick].rates:
                    scores = {one: self._score(one, sides[one], yardstick, sides[yardstick]) for one in alive}
                    lead, reach = max(scores.values()), self._too_far(sides[yardstick])
                    if len(alive := [one for one in alive if scores[one] >= lead - reach]) == 1:
                        break
        except OutOfTime:
            if not scores:
                raise
        for one in rivals:
            one.side.result = sides[one].result
        alive = [one for one in alive if one in scores] or [one for one in sides if self.fits(one)] or [best]
        winner = max(alive, key=lambda one: scores.get(one, 0))
        for one in (one for one in rivals if one is not winner):
            one.outcome = self._why_beaten(one, winner)
        self._beaten |= {*sides} - {winner}
        return winner

    def _too_far(self, side: Side) -> float:
        """Slow steps make a round longer than was asked, and it then counts twice."""
        rounds = len(side.rates) * (2 if side.timed_seconds > 2 * self.round_seconds * len(side.rates) else 1)
        return _TOO_FAR[min(rounds, len(_TOO_FAR)) - 1]

    def _why_beaten(self, one: Candidate, winner: Candidate) -> str:
        gain, to_beat = one.gain or 1, 1 if winner is self.best else winner.gain or 1
        if gain > to_beat * (1 + _NOISE) and self.setup_seconds(one) > self.setup_seconds(winner):
            return "the run is too short to repay its set-up"
        if winner is not self.best and gain > _LEAST_GAIN:
            return "another gained more"
        return "slower" if gain < 1 - _NOISE else "no clear gain"

    def _score(self, one: Candidate, side: Side, yardstick: Candidate, against: Side) -> float:
        """The logarithm of how much shorter the user's run would be."""
        rate = statistics.geometric_mean(against.rates)
        yardstick.rate = yardstick.rate or rate
        if one is yardstick:
            return math.log(_LEAST_GAIN) if one is self.best else 0
        gain = statistics.geometric_mean([own / theirs for own, theirs in zip(side.rates, against.rates, strict=False)])
        one.rate, one.gain = statistics.geometric_mean(side.rates), gain if yardstick is self.best else None
        seconds = (self.run_samples or LONG_RUN_SECONDS * (self.baseline.rate or rate)) / rate
        return math.log((seconds + self.setup_seconds(yardstick)) / (seconds / gain + self.setup_seconds(one)))

    def adopt(self, winner: Candidate) -> None:
        best = self.best
        if winner is best:
            return
        moved = {key for key in best.changes | winner.changes if best.changes.get(key) != winner.changes.get(key)}
        # A setting that changes again takes over the credit for its earlier value.
        earlier = [step for step in best.added if moved & step.settings.keys()]
        moved = moved.union(*(step.settings for step in earlier))
        step = Added(
            settings={key: value for key, value in winner.changes.items() if key in moved},
            gain=winner.gain and winner.gain * math.prod(step.gain or 1 for step in earlier),
            memory=winner.peak_mb / best.peak_mb * math.prod(step.memory or 1 for step in earlier) or None,
        )
        winner.added = [other for other in best.added if other not in earlier] + [step] * bool(step.settings)
        winner.outcome, self.best = "adopted", winner

    def record(self) -> list[Candidate]:
        """Close the MLflow runs of the candidates that are new, and return them."""
        new = [one for one in self.tried if one.spool]
        for one in new:
            found = {metrics.SAMPLES_PER_S: one.rate, metrics.TUNE_GAIN: one.gain}
            one.result.metrics |= {key: float(f"{value:.5g}") for key, value in found.items() if value}
            spool, one.spool = one.spool, None
            assert spool
            one.side.result = self.session.close_trial(spool, one.side.trial, one.result)
        return new
