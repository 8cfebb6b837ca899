"""Try changes against the best settings so far, and keep those that shorten the user's run."""

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

from trainperf import metrics, pauses
from trainperf.analysis import space
from trainperf.analysis.search import LEAST_GAIN, LONG_RUN_SECONDS, MARGINS, NOISE, Added, score, with_step
from trainperf.analysis.space import Changes, Facts
from trainperf.errors import OutOfTime
from trainperf.notes import NoteKind, has_note
from trainperf.settings import DEFAULTS
from trainperf.supervisor.rounds import Side, pilot, run_round, why_not_together
from trainperf.supervisor.session import Session
from trainperf.tracking.spool import Spool
from trainperf.trial import Result, Trial, overrides

# A real run compiles again for validation and for a short last batch, which a trial's first steps do not reach.
_COMPILES = 2


@dataclass(eq=False)
class Candidate:
    changes: Changes  # from the baseline
    side: Side
    spool: Spool | None
    seconds: float = 0.0  # that its first steps take from the start of the process, once the compiler's cache is warm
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
        return has_note(self.result.notes, NoteKind.BATCH_NORM)


@dataclass
class Search:
    session: Session
    trial: Trial
    choices: dict[str, list[Any]]
    facts: Facts = field(default_factory=Facts)
    limit_mb: float = math.inf
    run_samples: float | None = None  # in the user's real run, if its length is known
    round_seconds: float = 0.8
    cold_compile_seconds: float = 0.0  # the longest so far
    tried: list[Candidate] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    out_of_time: set[str] = field(default_factory=set)
    baseline: Candidate = field(init=False)
    best: Candidate = field(init=False)
    # Seconds that a setting cost the first time. Later trials find the caches warm.
    _one_off: dict[tuple[str, Any], float] = field(default_factory=dict)
    _beaten: set[Candidate] = field(default_factory=set)

    def candidate(self, changes: Changes) -> Candidate:
        """Its first steps are run once, and show whether it works and how much memory it takes."""
        changes = {key: value for key, value in changes.items() if value != self._starting_value(key)}
        if known := next((candidate for candidate in self.tried if candidate.changes == changes), None):
            return known
        self.session.check_time()
        trial, label = self.trial.with_settings(**changes), overrides(changes) or "baseline"
        spool = self.session.open(replace(trial, task="tune"), label)
        candidate = Candidate(changes, Side(trial, label), spool)
        self.tried.append(candidate)
        start = pauses.clock()
        try:
            pilot(self.session, candidate.side, spool.folder)
        except (OutOfTime, KeyboardInterrupt) as stop:
            candidate.side.interrupt(stop)
            raise
        candidate.seconds = pauses.clock() - start
        if candidate.side.ok and changes:
            self._note_setup(candidate)
        return candidate

    def _starting_value(self, key: str) -> Any:
        """The value at which a setting is no change: the one that the user gave, or else the project's own."""
        given = self.trial.settings.given()
        # A setting without a default, such as `threads`, may follow the others unless it is given.
        if key in given or DEFAULTS[key] is None or not self.tried:
            return given.get(key)
        return getattr(self.tried[0].result.ran, key)

    def _note_setup(self, candidate: Candidate) -> None:
        measured = candidate.result.metrics
        warming = measured.get(metrics.WARMUP_S, 0) - self.tried[0].result.metrics.get(metrics.WARMUP_S, 0)
        if candidate.changes.get("compile"):
            self.cold_compile_seconds = max(self.cold_compile_seconds, warming)
        for key, seconds in (("cache", measured.get(metrics.CACHE_FILL_S, 0)), ("compile", _COMPILES * warming)):
            setting = key, candidate.changes.get(key)
            self._one_off[setting] = max(seconds, self._one_off.get(setting, 0))

    def has_tried(self, key: str) -> bool:
        return any(key in candidate.changes for candidate in self.tried)

    def fits(self, candidate: Candidate) -> bool:
        if candidate.side.ok and candidate.peak_mb > self.limit_mb:
            candidate.outcome = "too much memory"
        return candidate.side.ok and candidate.peak_mb <= self.limit_mb

    def setup_seconds(self, candidate: Candidate) -> float:
        """What it costs before it gains: compiling, and filling a cache."""
        return sum(self._one_off.get(item, 0) for item in candidate.changes.items())

    def moves(self, key: str) -> list[Changes]:
        state = space.State(self.best.result.ran, self.facts, self.best.speedup)
        if isinstance(moves := space.moves(key, state, self.choices), str):
            self.skipped.setdefault(key, moves)
            return []
        self.skipped.pop(key, None)
        return moves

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
            if rival.result.ran == best.result.ran:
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
        sides = {
            entrant: replace(entrant.side, rates=[], timed_seconds=0) for entrant in (best, *rivals) if entrant.side.ok
        }
        alive, scores = [entrant for entrant in sides if self.fits(entrant)], {}
        together = not why_not_together(list(sides.values()))
        yardstick = next(iter(sides))
        try:
            for rounds in range(len(MARGINS)):
                running = [sides[entrant] for entrant in dict.fromkeys([yardstick, *alive])]
                self.session.watcher.progress(f"timing {running[-1].label}")
                run_round(self.session, running[:: -1 if rounds % 2 else 1], self.round_seconds, together)
                alive = [entrant for entrant in alive if sides[entrant].ok]
                if not sides[yardstick].ok or not alive:
                    break
                if references := sides[yardstick].rates:
                    scores = {
                        entrant: self._score(entrant, sides[entrant].rates, yardstick, references) for entrant in alive
                    }
                    lead, margin = max(scores.values()), self._margin(sides[yardstick])
                    if len(alive := [entrant for entrant in alive if scores[entrant] >= lead - margin]) == 1:
                        break
        except OutOfTime:
            if not scores:
                raise
        for entrant in rivals:
            entrant.side.result = sides[entrant].result
        for entrant in (entrant for entrant in sides if entrant.result.ran.compile != "none"):
            entrant.seconds = min(entrant.seconds, sides[entrant].ready_seconds)
        alive = (
            [entrant for entrant in alive if entrant in scores]
            or [entrant for entrant in sides if self.fits(entrant)]
            or [best]
        )
        winner = max(alive, key=lambda entrant: scores.get(entrant, 0))
        for rival in rivals:
            if rival is not winner:
                rival.outcome = self._why_beaten(rival, winner)
        self._beaten |= {*sides} - {winner}
        return winner

    def _margin(self, side: Side) -> float:
        """How far behind the leader a candidate may be, given how long `side` has been timed."""
        rounds = len(side.rates)
        if side.timed_seconds > 2 * self.round_seconds * rounds:  # slow steps made each round twice as long
            rounds *= 2
        return MARGINS[min(rounds, len(MARGINS)) - 1]

    def _why_beaten(self, loser: Candidate, winner: Candidate) -> str:
        gain = loser.gain or 1
        winning_gain = 1 if winner is self.best else winner.gain or 1
        if gain > winning_gain * (1 + NOISE) and self.setup_seconds(loser) > self.setup_seconds(winner):
            return "the run is too short to repay its set-up"
        if winner is not self.best and gain > LEAST_GAIN:
            return "another gained more"
        return "slower" if gain < 1 - NOISE else "no clear gain"

    def _score(self, candidate: Candidate, rates: list[float], yardstick: Candidate, references: list[float]) -> float:
        """`references` are the yardstick's rates in the same rounds."""
        yardstick_rate = statistics.geometric_mean(references)
        yardstick.rate = yardstick.rate or yardstick_rate
        if candidate is yardstick:
            return math.log(LEAST_GAIN) if candidate is self.best else 0
        gain = statistics.geometric_mean([rate / reference for rate, reference in zip(rates, references, strict=False)])
        candidate.rate = statistics.geometric_mean(rates)
        candidate.gain = gain if yardstick is self.best else None
        samples = self.run_samples or LONG_RUN_SECONDS * (self.baseline.rate or yardstick_rate)
        return score(samples / yardstick_rate, self.setup_seconds(yardstick), gain, self.setup_seconds(candidate))

    def adopt(self, winner: Candidate) -> None:
        best = self.best
        if winner is not best:
            memory = winner.peak_mb / best.peak_mb
            # A peak is infinite where it could not be measured.
            memory = memory if math.isfinite(memory) else 0
            winner.added = with_step(best.added, best.changes, winner.changes, winner.gain, memory)
            winner.outcome, self.best = "adopted", winner

    def record(self) -> list[Candidate]:
        """Close the MLflow runs of the candidates that are new, and return them."""
        new = []
        for candidate in self.tried:
            if spool := candidate.spool:
                timed = {metrics.SAMPLES_PER_S: candidate.rate, metrics.TUNE_GAIN: candidate.gain}
                candidate.result.metrics |= {key: float(f"{value:.5g}") for key, value in timed.items() if value}
                candidate.spool = None
                candidate.side.result = self.session.close_trial(spool, candidate.side.trial, candidate.result)
                new.append(candidate)
        return new
