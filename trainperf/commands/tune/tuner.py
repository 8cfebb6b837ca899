"""The course of `trainperf tune`: diagnose, search, vet the winner, and measure it again."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from trainperf._utils import pauses
from trainperf.analysis import space, stats
from trainperf.analysis.forecast import EVIDENT
from trainperf.analysis.tuning import Tuning
from trainperf.commands.diagnose import examine
from trainperf.commands.tune import confirming, fitting
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.commands.tune.plan import Plan, progress_file
from trainperf.commands.tune.quality import Gate
from trainperf.commands.tune.racing import race
from trainperf.commands.tune.summary import conclude
from trainperf.commands.tune.verify import Vetting
from trainperf.errors import ConfigError, OutOfTime, TrainperfError
from trainperf.records.trial import Trial, overrides
from trainperf.supervisor.session import Session

BUDGET = 600
_MB = 2**20
# The share of `memory_budget` that is used. The rest is for batches that are larger than those tried.
_USABLE = 0.95
_REPORT_SECONDS, _CONFIRM_SECONDS = 3, 30
_CHECK_STEPS = 60  # the equivalence check takes about as long as this many of the baseline's
# From then on, the first answer does not wait for the end of a close race.
_PATIENCE_SECONDS = 40
# Of the time after the diagnosis, for the search: once there is a winner to vet, one that needs seeds, or none.
_SEARCH_SHARE, _SEARCH_SHARE_BEFORE_SEEDS, _SEARCH_SHARE_EMPTY_HANDED = 0.62, 0.45, 0.85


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
        tuner = _Tuner(search, trial, started + session.waited)
        try:
            tuner.run()
        except KeyboardInterrupt:
            if not tuner.has_answer:
                raise
            session.stopped = True
            search.notes.append("Stopped early: these are the best settings so far.")
        finally:
            search.record()
    tuning = conclude(search, trial, tuner.vetting, tuner.confirmation, pauses.clock() - tuner.started)
    tuning.out_of_time = [*tuner.stages_left(), *tuner.cut_short]
    tuning.finished, tuning.first_answer_s = not tuning.out_of_time, tuner.first_answer_s
    for key in tuning.out_of_time:
        if key in space.SEARCHED and not search.has_tried(key):
            tuning.skipped[key] = "the budget left no time for it"
    if not tuning.finished:
        tuning.suggested_budget = tuner.suggested_budget()
    return tuning


@dataclass
class _Tuner:
    search: Search
    asked: Trial
    started: float
    has_answer: bool = False
    first_answer_s: float | None = None
    confirmation: confirming.Confirmation | None = None
    left_by_search: list[str] | None = None
    cut_short: list[str] = field(default_factory=list)  # what had too little time after the search

    def __post_init__(self) -> None:
        search = self.search
        self.session, self.budget = search.session, self.asked.options.budget or BUDGET
        self.end = self.started + self.budget - _REPORT_SECONDS
        self.plan = Plan(search, progress_file(search, self.asked, search.choices), self._tell)
        search.round_seconds = min(2, max(search.round_seconds, self.budget / 600))
        search.survey_seconds = min(4, max(search.survey_seconds, self.budget / 200))

    def run(self) -> None:
        search = self.search
        try:
            with self.session.until(self.end):
                self._start()
        except OutOfTime:
            raise TrainperfError(f"budget={self.budget:g} ended before any settings had worked. Raise it.") from None
        if not self._resume():
            self._diagnose()
        self._say(f"Plan for {self.budget:g} s: try {', '.join(self.plan.left()) or 'nothing more'}.")
        self._say("Then check the equivalence and the quality, and measure the winner again.")
        if self.asked.options.objective == "memory":
            with self._within(0.4):
                fitting.shrink(search)
            search.limit_mb = min(search.limit_mb, 1.02 * search.best.peak_mb)
            self._tell()
        self._search_began, search.on_lead = pauses.clock(), self._tell_leader
        self.plan.go_on(self._end_of_search)
        self.left_by_search = self.plan.left()  # the checks may yet change the best, and with it what could be tried
        if self.asked.options.objective == "memory":
            search.limit_mb = _USABLE * (self.asked.options.memory_budget or math.inf) / _MB
        self._vet()
        self._confirm()

    def stages_left(self) -> list[str]:
        return self.plan.left() if self.left_by_search is None else self.left_by_search

    def suggested_budget(self) -> int:
        """For a run with `resume=true`, in whole minutes."""
        after_search = 4 * confirming.seconds_wanted(self.search, stats.MIN_ROUNDS) + _CONFIRM_SECONDS
        needed = max(self.plan.seconds_needed() / _SEARCH_SHARE, after_search)
        if self.cut_short:
            needed = max(needed, 2 * self.budget)
        return 60 * math.ceil((self._start_seconds + needed) / 60)

    def _within(self, share: float) -> contextlib.AbstractContextManager[None]:
        return self.session.attempt(share * (self.end - pauses.clock()))

    def _say(self, text: str) -> None:
        self.session.watcher.say(f"[{pauses.clock() - self.started:3.0f} s] {text}")

    def _tell(self, before: Candidate | None = None) -> None:
        """Say how each new candidate did. `before` was the best when they were raced, if they were."""
        search = self.search
        for candidate in search.record():
            if candidate is search.baseline:
                continue
            outcome = candidate.outcome
            if not candidate.side.ok:
                outcome = f"{candidate.result.status}. {candidate.result.reason}"
            elif candidate.gain:
                outcome = f"{candidate.gain:.2f}x, {outcome}"
            elif not before:
                outcome = f"{candidate.peak_mb:,.1f} MB, {outcome}"
            self._say(f"{_difference(before.changes if before else {}, candidate.changes)}: {outcome}")
        if before and search.best is not before:
            self._give_first_answer(search.best)

    def _tell_leader(self, leader: Candidate) -> None:
        if pauses.clock() - self.started > _PATIENCE_SECONDS:
            self._give_first_answer(leader)

    def _give_first_answer(self, candidate: Candidate) -> None:
        if self.first_answer_s is None:
            self.first_answer_s = round(pauses.clock() - self.started, 1)
            self._say(f"A first answer, not yet checked: {candidate.side.label}")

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
        self.vetting = Vetting(
            search, Gate(self.session, self.asked.options.tolerance, search.baseline.result), self._say
        )
        self.has_answer, self._start_seconds = True, pauses.clock() - self.started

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
            winner = race(search, ways)
        search.adopt(winner)
        baseline.outcome = "too much memory"
        if not baseline.side.ok:
            search.baseline, winner.speedup = winner, 1
            search.notes.append(f"Your settings run out of memory, so the baseline here is {winner.side.label}.")
        self._tell()

    def _resume(self) -> bool:
        resumed = False
        if self.asked.options.resume:
            with self._within(0.5):
                resumed = self.plan.resume()
            found = f"Carrying on from {self.search.best.side.label}."
            self._say(found if resumed else "No search of this code, data and machine was found, so it starts afresh.")
        return resumed

    def _diagnose(self) -> None:
        search, baseline = self.search, self.search.baseline
        # A diagnosis takes about 3 s and twelve steps. It is skipped unless that is under a fifth of the time left.
        if 3 + 12 * baseline.step_seconds < 0.2 * (self.end - pauses.clock()):
            with self._within(0.25):
                search.facts = examine(self.session, baseline.side.trial, search.survey_seconds) or search.facts
        if run := baseline.survey:
            cost = search.cost(baseline)
            search.facts.epoch_share = run.pace.epoch * run.counts.epochs / (cost.steps + cost.chores)
            search.facts.validation_share = cost.chores / (cost.steps + cost.chores) - search.facts.epoch_share
            search.facts.epochs = run.counts.epochs if run.counts.is_known else None
        search.facts.affordable_seconds = 0.3 * (self.end - pauses.clock())
        if search.facts.bottleneck:
            self._say(f"The bottleneck is {search.facts.bottleneck}.")

    def _end_of_search(self) -> float:
        search, seconds = self.search, self.end - self._search_began
        if search.best is search.baseline:
            return self._search_began + _SEARCH_SHARE_EMPTY_HANDED * seconds
        share = _SEARCH_SHARE_BEFORE_SEEDS if "precision" in search.best.changes else _SEARCH_SHARE
        afterwards = _CHECK_STEPS * search.baseline.step_seconds + confirming.seconds_wanted(search, stats.MIN_ROUNDS)
        return min(self._search_began + share * seconds, self.end - afterwards)

    def _vet(self) -> None:
        left = self.end - pauses.clock()
        for_confirming = min(max(confirming.seconds_wanted(self.search, stats.MIN_ROUNDS), 20), 0.45 * left)
        with self.session.until(self.end - for_confirming):
            self.vetting.run()
        if self.vetting.lacked_time():
            self.cut_short.append("the checks of the winner")

    def _confirm(self) -> None:
        search, winner = self.search, self.search.best
        if winner is search.baseline:
            return
        self._say("Measuring the winner again on fresh processes")
        wanted = max(_CONFIRM_SECONDS, self.budget / 4, confirming.seconds_wanted(search, 10))
        self.confirmation = confirming.confirm(search, min(self.end, pauses.clock() + wanted), 0.05 * self.budget)
        if self.session.stopped:
            raise KeyboardInterrupt
        if self.asked.options.objective == "speed" and search.fits(search.baseline) and (why := self._why_not_shown()):
            search.notes.append(f"{winner.side.label} won the search, but {why}.")
            search.best, self.vetting.quality = search.baseline, self.vetting.unchecked(search.baseline)

    def _why_not_shown(self) -> str | None:
        assert self.confirmation
        row, forecast = self.confirmation.bench.rows[1], self.confirmation.forecast
        if row.status not in ("ok", "interrupted"):
            return f"it is {row.status}: {row.notes[0]}"
        if not forecast:
            self.cut_short.append("measuring the winner again")
            return None if self.search.best.speedup >= EVIDENT else "no time was left to measure it again"
        if forecast.is_shown:
            return None
        value, low, high = forecast.recurring
        if value > 1 + stats.MARGIN:
            self.cut_short.append("measuring the winner again")
        interval = f" ({low:.2f} to {high:.2f})" if low else ""
        return f"measured again it is {value:.2f}x{interval}, which shows no gain"


def _difference(before: space.Changes, after: space.Changes) -> str:
    added = overrides({key: value for key, value in after.items() if before.get(key) != value})
    removed = ", ".join(key for key in before if key not in after)
    return " ".join(filter(None, [added, removed and f"without {removed}"])) or overrides(after)
