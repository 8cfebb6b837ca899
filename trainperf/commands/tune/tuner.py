"""The steps of `trainperf tune`: measure the baseline, search, verify the winner, and measure it again."""

import contextlib
import math
import statistics
from typing import Any

from trainperf._utils import pauses
from trainperf.analysis import space, stats
from trainperf.analysis.diagnose import evidence_of, facts_for_tuning
from trainperf.analysis.forecast import rounds_disagree
from trainperf.analysis.tuning import Tuning
from trainperf.commands.tune.confirmation import Confirmation, confirm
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
_REPORT_SECONDS, _CONFIRM_SECONDS = 3, 25
# The starts of two processes differ by this much for no reason.
_SETUP_NOISE_SECONDS = 1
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
            tuner.search.close()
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
        search.trials.round_seconds = min(2, max(search.trials.round_seconds, self.budget / 600))
        search.trials.survey_seconds = min(4, max(search.trials.survey_seconds, self.budget / 200))
        session.load.watch(is_patient=True)
        self.plan = SearchPlan(search, progress_file(search, requested))
        self.confirmation: Confirmation | None = None
        self._baseline_took = 0.0
        self._unfinished: list[str] | None = None  # None until the search has ended
        self._cut_short: list[str] = []  # the steps after the search that had too little time

    def measure_baseline(self) -> Verifier:
        """From then on there is an answer: the baseline, or settings that fit the memory if it does not."""
        search = self.search
        try:
            with self.session.until(self.deadline):
                baseline = search.measure_baseline()
                if (result := baseline.result).status not in ("ok", "oom") or not result.applied:
                    error = ConfigError if result.status == "unsupported" else TrainperfError
                    raise error(f"The baseline is {result.status}: {result.reason}\n{result.traceback or ''}".strip())
                fits = search.fits(baseline)
                search.limit_mb = max(_USABLE_MEMORY * self.memory_budget_mb, baseline.peak_mb if fits else 0)
                if baseline.ok:
                    with contextlib.suppress(*[OutOfTime] * fits):
                        self._time_baseline()
                if not fits:
                    self._fit_memory()
        except OutOfTime:
            raise TrainperfError(f"budget={self.budget:g} ended before any settings had worked. Raise it.") from None
        self._baseline_took = pauses.clock() - search.started
        return Verifier(search, self.requested.options.tolerance)

    def find_winner(self) -> None:
        search, minimizes_memory = self.search, self.requested.options.objective == "memory"
        if self.requested.options.resume:
            self._resume()
        search.say(f"Plan for {self.budget:g} s: try {self.plan.describe()}.")
        search.say("Then check that the winner trains the same, and measure it again.")
        if minimizes_memory:
            with self._within(0.4):
                minimize_memory(search)
            search.limit_mb = min(search.limit_mb, 1.02 * search.best.peak_mb)
            search.report_new_candidates()
        self.plan.run(self.deadline)
        self._unfinished = self.plan.unfinished()  # now, since the checks may change the best candidate
        if minimizes_memory:  # a fallback of the checks may use more than the winner does
            search.limit_mb = _USABLE_MEMORY * self.memory_budget_mb

    def verify_winner(self, verifier: Verifier) -> None:
        search = self.search
        one_round = search.trials.seconds_for_round([search.baseline, search.best])
        for_confirming = max(1.2 * one_round, min(_CONFIRM_SECONDS, 0.45 * self._seconds_left()))
        with self.session.until(self.deadline):
            verifier.run(spare_until=self.deadline - for_confirming)
        with self._within(0.4):
            verifier.settle()
        if verifier.ran_out_of_time and verifier.has_left_out:
            self._cut_short.append("the checks of the winner")

    def confirm_winner(self) -> None:
        """The answer goes back to the baseline if the winner is no faster on fresh processes."""
        search, winner = self.search, self.search.best
        if winner is search.baseline:
            return
        search.say("Measuring the winner again on fresh processes")
        seconds = max(_CONFIRM_SECONDS, self.budget / 4, 5 * search.trials.seconds_for_round([search.baseline, winner]))
        hard_deadline = self.deadline + 0.05 * self.budget
        self.confirmation = found = confirm(search, min(self.deadline, pauses.clock() + seconds), hard_deadline)
        if self.session.stopped:
            raise KeyboardInterrupt
        must_be_faster = self.requested.options.objective == "speed" and search.fits(search.baseline)
        if must_be_faster and (reason := self._why_not_confirmed(found)):
            search.notes.append(f"{winner.label} won the search, but {reason}.")
            search.best = search.baseline
        elif not (gains := found.round_gains):
            search.notes.append("No time was left to race the winner on fresh processes, so its figure is less sure.")
        elif rounds_disagree(gains) and found.forecast.training.low is None:
            search.notes.append(
                f"Its steps gained from {min(gains):.2f}x to {max(gains):.2f}x. The figure is from the low end."
            )

    def result(self, verifier: Verifier) -> Tuning:
        if self.session.load.spoiled:
            self.search.notes.append("Other programs kept this machine busy, so the figures are less sure.")
        unfinished = self.plan.unfinished() if self._unfinished is None else self._unfinished
        tuning = summarize(self.search, self.requested, verifier, self.confirmation)
        tuning.out_of_time = [*unfinished, *self._cut_short]
        tuning.skipped |= {
            key: NO_TIME for key in unfinished if key in space.SEARCHED and not self.search.has_tried(key)
        }
        tuning.finished = not tuning.out_of_time
        if not tuning.finished:
            tuning.suggested_budget = self._suggested_budget(unfinished)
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
            search.trials.start(winner)
            self._time_baseline()
            search.notes.append(f"Your settings run out of memory, so the baseline here is {winner.label}.")
        search.report_new_candidates()

    def _resume(self) -> None:
        resumed = False
        with self._within(0.5):
            resumed = self.plan.resume()
        if resumed:
            self.search.say(f"Resuming from {self.search.best.label}.")
        else:
            self.search.say("There is no earlier search of this code and data on this machine, so a new one starts.")

    def _time_baseline(self) -> None:
        search, baseline, trials = self.search, self.search.baseline, self.search.trials
        trials.time_baseline(baseline)
        search.facts = facts_for_tuning(
            evidence_of(trials.evidence, trials.model, baseline.result), trials.model, baseline.result
        )
        search.facts.affordable_seconds = 0.3 * self._seconds_left()
        search.facts.ruled_out |= trials.ruled_out()
        search.say(f"A step takes {trials.pace(baseline).step:.3g} s. The bottleneck is {search.facts.bottleneck}.")

    def _why_not_confirmed(self, confirmation: Confirmation) -> str | None:
        """Few rounds count together with the search, so that none of them alone overturns it."""
        forecast, gains = confirmation.forecast, confirmation.round_gains
        speedup, low, high = forecast.recurring
        if confirmation.failure:
            return confirmation.failure
        if low is None:
            typical = statistics.median(gains) if rounds_disagree(gains) else speedup
            is_shown = typical > 1 and statistics.geometric_mean([typical, self.search.best.speedup]) > 1 + stats.MARGIN
        else:
            is_shown = low > 1 or min(speedup, statistics.median(gains)) > 1 + stats.MARGIN
        if is_shown and (forecast.seconds or 0) > (forecast.baseline_seconds or 0) + _SETUP_NOISE_SECONDS:
            return "the run is too short to repay what its settings cost at the start"
        if is_shown:
            return None
        interval = f" ({low:.2f} to {high:.2f})" if low else ""
        return f"measured again it is {speedup:.2f}x{interval}, which shows no gain"

    def _suggested_budget(self, unfinished: list[str]) -> int | None:
        """For a run with `resume=true`, in whole minutes. None if that would cost more than it could save."""
        needed = self._baseline_took + max(self.plan.budget_needed(unfinished), self.budget * bool(self._cut_short))
        budget = 60 * math.ceil(needed / 60)
        is_asked_for = not self.search.choices.keys().isdisjoint(unfinished)
        saving = (
            sum(map(self.plan.saving, unfinished))
            + bool(self._cut_short) * self.search.cost(self.search.best).total / 2
        )
        return budget if is_asked_for or saving > budget else None
