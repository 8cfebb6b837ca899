"""The steps of `trainperf tune`: measure the baseline, diagnose, search, verify the winner, and measure it again."""

import contextlib
import math
from typing import Any

from trainperf._utils import pauses
from trainperf.analysis import space, stats
from trainperf.analysis.forecast import CLEAR_GAIN
from trainperf.analysis.tuning import Tuning
from trainperf.commands.diagnose import quick_diagnosis
from trainperf.commands.tune.confirmation import Confirmation, confirm, seconds_to_confirm
from trainperf.commands.tune.memory import candidates_that_fit, minimize_memory
from trainperf.commands.tune.plan import SearchPlan, progress_file
from trainperf.commands.tune.quality import NO_TIME
from trainperf.commands.tune.racing import race
from trainperf.commands.tune.search import Search
from trainperf.commands.tune.summary import summarize
from trainperf.commands.tune.verify import Verifier
from trainperf.errors import ConfigError, OutOfTime, TrainperfError
from trainperf.records.trial import Trial
from trainperf.supervisor.session import Session, check_is_training

_DEFAULT_BUDGET = 600
_REPORT_SECONDS, _CONFIRM_SECONDS = 3, 30
# The share of `memory_budget` that is used. The rest is for batches that are larger than those tried.
_USABLE_MEMORY = 0.95


def check_request(trial: Trial, choices: dict[str, list[Any]]) -> None:
    check_is_training(trial)
    for key, reason in space.LEFT_OUT.items():
        if len(choices.get(key, ())) > 1:
            raise ConfigError(f"tune takes one value for {key}, since {reason}. `trainperf bench` sweeps it.")


def tune_trial(session: Session, trial: Trial, choices: dict[str, list[Any]], started: float) -> Tuning:
    """`choices` holds the values that the user gave for each setting. `started` is when the budget began."""
    with session.device(trial):
        tuner = _Tuner(session, trial, choices, started + session.waited)
        try:
            verifier = tuner.measure_baseline()
            try:
                tuner.find_winner()
                tuner.verify_winner(verifier)
                tuner.confirm_winner()
            except KeyboardInterrupt:
                session.stopped = True
                tuner.search.notes.append("Stopped early: these are the best settings so far.")
                verifier.settle(may_try=False)
        finally:
            tuner.search.close_runs()
    return tuner.result(verifier)


class _Tuner:
    def __init__(self, session: Session, requested: Trial, choices: dict[str, list[Any]], started: float) -> None:
        self.session, self.requested = session, requested
        self.budget = requested.options.budget or _DEFAULT_BUDGET
        self.deadline = started + self.budget - _REPORT_SECONDS
        self.memory_budget_mb = (requested.options.memory_budget or math.inf) / 2**20
        # The search applies the memory budget itself, so that a baseline that is over it can still be timed.
        needs_budget = requested.settings.micro_batch_size == "auto"
        trial = requested if needs_budget else requested.with_options(memory_budget=None)
        if requested.settings.guard == "none":  # nothing would watch a lower precision
            choices = {"precision": [None], **choices}
        self.search = search = Search(session, trial, choices, started, limit_mb=self.memory_budget_mb)
        search.round_seconds = min(2, max(search.round_seconds, self.budget / 600))
        search.survey_seconds = min(4, max(search.survey_seconds, self.budget / 200))
        self.plan = SearchPlan(search, progress_file(search, requested))
        self.confirmation: Confirmation | None = None
        self._baseline_took = 0.0
        self._stages_left: list[str] | None = None  # None until the search has ended
        self._cut_short: list[str] = []  # the steps after the search that had too little time

    def measure_baseline(self) -> Verifier:
        """From then on there is an answer: the baseline, or settings that fit the memory if it does not."""
        search = self.search
        try:
            with self.session.until(self.deadline):
                search.best = search.baseline = baseline = search.candidate({})
                result, baseline.outcome = baseline.result, "baseline"
                if result.status not in ("ok", "oom") or not result.applied:
                    error = ConfigError if result.status == "unsupported" else TrainperfError
                    raise error(f"The baseline is {result.status}: {result.reason}\n{result.traceback or ''}".strip())
                fits = search.fits(baseline)
                search.limit_mb = max(_USABLE_MEMORY * self.memory_budget_mb, baseline.peak_mb if fits else 0)
                if not fits:
                    self._fit_memory()
        except OutOfTime:
            raise TrainperfError(f"budget={self.budget:g} ended before any settings had worked. Raise it.") from None
        self._baseline_took = pauses.clock() - search.started
        return Verifier(search, self.requested.options.tolerance)

    def find_winner(self) -> None:
        search, minimizes_memory = self.search, self.requested.options.objective == "memory"
        if not (self.requested.options.resume and self._resume()):
            self._diagnose()
        search.say(f"Plan for {self.budget:g} s: try {', '.join(self.plan.stages_left()) or 'nothing more'}.")
        search.say("Then check that the winner trains the same, and measure it again.")
        if minimizes_memory:
            with self._within(0.4):
                minimize_memory(search)
            search.limit_mb = min(search.limit_mb, 1.02 * search.best.peak_mb)
            search.report_new_candidates()
        self.plan.run(self.deadline)
        self._stages_left = self.plan.stages_left()  # now, since the checks may change the best candidate
        if minimizes_memory:  # a fallback of the checks may use more than the winner does
            search.limit_mb = _USABLE_MEMORY * self.memory_budget_mb

    def verify_winner(self, verifier: Verifier) -> None:
        for_confirming = min(max(seconds_to_confirm(self.search), 20), 0.45 * self._seconds_left())
        with self.session.until(self.deadline - for_confirming):
            verifier.run()
        with self._within(0.4):
            verifier.settle()
        if verifier.ran_out_of_time:
            self._cut_short.append("the checks of the winner")

    def confirm_winner(self) -> None:
        """The answer goes back to the baseline unless the winner is faster again."""
        search, winner = self.search, self.search.best
        if winner is search.baseline:
            return
        search.say("Measuring the winner again on fresh processes")
        seconds = max(_CONFIRM_SECONDS, self.budget / 4, seconds_to_confirm(search, rounds=10))
        self.confirmation = confirm(search, min(self.deadline, pauses.clock() + seconds), grace=0.05 * self.budget)
        if self.session.stopped:
            raise KeyboardInterrupt
        must_be_faster = self.requested.options.objective == "speed" and search.fits(search.baseline)
        if must_be_faster and (reason := self._why_not_confirmed(self.confirmation)):
            search.notes.append(f"{winner.label} won the search, but {reason}.")
            search.best = search.baseline

    def result(self, verifier: Verifier) -> Tuning:
        tuning = summarize(self.search, self.requested, verifier, self.confirmation)
        stages_left = self.plan.stages_left() if self._stages_left is None else self._stages_left
        tuning.out_of_time = [*stages_left, *self._cut_short]
        tuning.skipped |= {
            key: NO_TIME for key in stages_left if key in space.SEARCHED and not self.search.has_tried(key)
        }
        tuning.finished = not tuning.out_of_time
        if not tuning.finished:
            tuning.suggested_budget = self._suggested_budget()
        return tuning

    def _seconds_left(self) -> float:
        return self.deadline - pauses.clock()

    def _within(self, share: float) -> contextlib.AbstractContextManager[None]:
        """The block is abandoned after this share of the remaining time."""
        return self.session.attempt(share * self._seconds_left())

    def _fit_memory(self) -> None:
        search, baseline = self.search, self.search.baseline
        problem = f"needs {baseline.peak_mb:,.1f} MB, which is too much" if baseline.ok else "runs out of memory"
        search.say(f"The baseline {problem}. Looking for settings that fit.")
        if not (fitting := candidates_that_fit(search, baseline)):
            smallest = min(search.tried, key=lambda candidate: candidate.peak_mb)
            closest = f" The smallest, {smallest.label}, needs {smallest.peak_mb:,.1f} MiB." if smallest.ok else ""
            raise TrainperfError(f"No settings fit the memory.{closest} Try more devices, or a smaller model.")
        winner = fitting[0]
        with self._within(0.3):
            winner = race(search, fitting)
        search.adopt(winner)
        baseline.outcome = "too much memory"
        if not baseline.ok:
            search.baseline, winner.speedup = winner, 1
            search.notes.append(f"Your settings run out of memory, so the baseline here is {winner.label}.")
        search.report_new_candidates()

    def _resume(self) -> bool:
        resumed = False
        with self._within(0.5):
            resumed = self.plan.resume()
        if resumed:
            self.search.say(f"Resuming from {self.search.best.label}.")
        else:
            self.search.say("There is no earlier search of this code and data on this machine, so a new one starts.")
        return resumed

    def _diagnose(self) -> None:
        search, baseline = self.search, self.search.baseline
        # A diagnosis takes about 3 s and twelve steps. It is skipped unless that is under a fifth of the time left.
        if 3 + 12 * baseline.step_seconds < 0.2 * self._seconds_left():
            with self._within(0.25):
                search.facts = quick_diagnosis(self.session, baseline.trial, search.survey_seconds) or search.facts
        facts = search.facts
        if run := baseline.survey:
            cost = search.cost(baseline)
            facts.epoch_share = run.pace.epoch * run.counts.epochs / (cost.steps + cost.between_steps)
            facts.validation_share = cost.between_steps / (cost.steps + cost.between_steps) - facts.epoch_share
            facts.epochs = run.counts.epochs if run.counts.is_known else None
        facts.affordable_seconds = 0.3 * self._seconds_left()
        if facts.bottleneck:
            search.say(f"The bottleneck is {facts.bottleneck}.")

    def _why_not_confirmed(self, confirmation: Confirmation) -> str | None:
        row, forecast = confirmation.bench.rows[1], confirmation.forecast
        if row.status not in ("ok", "interrupted"):
            return f"it is {row.status}: {row.notes[0]}"
        if not forecast:
            self._cut_short.append("measuring the winner again")
            return None if self.search.best.speedup >= CLEAR_GAIN else "no time was left to measure it again"
        if forecast.is_shown:
            return None
        speedup, low, high = forecast.recurring
        if speedup > 1 + stats.MARGIN:  # more rounds may yet show it
            self._cut_short.append("measuring the winner again")
        interval = f" ({low:.2f} to {high:.2f})" if low else ""
        return f"measured again it is {speedup:.2f}x{interval}, which shows no gain"

    def _suggested_budget(self) -> int:
        """For a run with `resume=true`, rounded up to whole minutes."""
        needed = max(self.plan.budget_needed(), 4 * seconds_to_confirm(self.search) + _CONFIRM_SECONDS)
        if self._cut_short:
            needed = max(needed, 2 * self.budget)
        return 60 * math.ceil((self._baseline_took + needed) / 60)
