"""Schedule the stages of the search within the budget, and save the progress for `resume=true`."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from trainperf._utils import pauses
from trainperf._utils.files import read_json, write_json
from trainperf._utils.fingerprint import digest
from trainperf.analysis import space
from trainperf.analysis.search import Contribution
from trainperf.analysis.space import Changes, WorkloadProfile
from trainperf.commands.tune import stages
from trainperf.commands.tune.confirmation import seconds_to_confirm
from trainperf.commands.tune.search import Search
from trainperf.errors import OutOfTime, TrainperfError
from trainperf.records.trial import Trial

# A stage is one of these two, or the name of a setting. Users see these names, and the progress file stores them.
_SUGGESTED, _ABLATION = "the suggested settings together", "taking each away"
_COMPILE = "compile"
_FILE_VERSION = 1
# What compiling is assumed to cost until it has been measured.
_COMPILE_SECONDS = 40
# The search's share of the time. The rest is for checking the winner, so it is larger while there is none.
_SEARCH_SHARE, _SEARCH_SHARE_WITHOUT_WINNER = 0.62, 0.85
# A stage's share of the search's remaining time, if others follow it. Its race then ends with the rounds that it has.
_STAGE_SHARE = 0.55
# The equivalence check takes about as long as this many of the baseline's steps.
_CHECK_STEPS = 60


@dataclass
class SearchPlan:
    search: Search
    file: Path
    done: list[str] = field(default_factory=list)
    suggested: Changes = field(default_factory=dict)  # what the first stage tried together

    def stages_left(self) -> list[str]:
        stages_in_order = _SUGGESTED, _ABLATION, *space.order(self.search.facts)
        return [stage for stage in stages_in_order if stage not in self.done and self._has_work(stage)]

    def run(self, deadline: float) -> None:
        """`deadline` is that of the whole command. A stage that does not fit is skipped for a cheaper one."""
        began = pauses.clock()
        visited: set[str] = set()
        while stage := next((stage for stage in self.stages_left() if stage not in visited), None):
            visited.add(stage)
            left, needed = self._end_of_search(began, deadline) - pauses.clock(), self._min_seconds(stage)
            if needed > left:
                continue
            others_follow = stage != _SUGGESTED and set(self.stages_left()) - visited - {_COMPILE}
            seconds = min(left, max(_STAGE_SHARE * left, 4 * needed)) if others_follow else left
            # An ablation that is cut off during its surveys would show nothing.
            if stage == _ABLATION and len(self.suggested) * self.search.best.survey_took > seconds:
                continue
            with self.search.session.attempt(seconds):
                self._run_stage(stage)

    def budget_needed(self) -> float:
        """Seconds that would do for the stages that are left, and for the checks after them."""
        return sum(3 * self._min_seconds(stage) for stage in self.stages_left()) / _SEARCH_SHARE

    def _end_of_search(self, began: float, deadline: float) -> float:
        search, seconds = self.search, deadline - began
        if search.best is search.baseline:
            return began + _SEARCH_SHARE_WITHOUT_WINNER * seconds
        checking = _CHECK_STEPS * search.baseline.step_seconds + seconds_to_confirm(search)
        return min(began + _SEARCH_SHARE * seconds, deadline - checking)

    def _has_work(self, stage: str) -> bool:
        search = self.search
        if stage == _SUGGESTED:
            return True
        if stage == _ABLATION:
            return _SUGGESTED not in self.done or bool(self.suggested)
        if stage == _COMPILE and stage not in search.choices and self._is_too_short_to_compile():
            search.skipped[stage] = "the run is too short to repay it"
            return False
        if _SUGGESTED not in self.done:
            return stage not in space.suggested(search.state(), search.choices) and bool(search.moves(stage))
        return bool(self._untried_moves(stage))

    def _untried_moves(self, key: str) -> list[Changes]:
        """Those that were not among the suggested settings, and have not lost a race."""
        search, lost = self.search, [candidate.changes for candidate in self.search.losers]
        moves = [move for move in search.moves(key) if not move.items() <= self.suggested.items()]
        return [move for move in moves if search.real_changes(search.best.changes | move) not in lost]

    def _min_seconds(self, stage: str) -> float:
        best = self.search.best
        if stage == _COMPILE and stage not in self.search.choices:
            return 1.5 * self._compile_seconds()
        return self.search.survey_seconds + 3 * best.startup_seconds + 10 * best.step_seconds

    def _compile_seconds(self) -> float:
        measured = [seconds for override, seconds in self.search.setup_costs.items() if override.startswith("compile=")]
        return max(measured, default=_COMPILE_SECONDS)

    def _is_too_short_to_compile(self) -> bool:
        """Whether compiling would not repay its time even if it halved the run."""
        cost = self.search.cost(self.search.best)
        return bool(self.search.run_steps) and cost.steps + cost.between_steps < 2 * self._compile_seconds()

    def _run_stage(self, stage: str) -> None:
        search, best_before = self.search, self.search.best
        try:
            if stage == _SUGGESTED:
                self.suggested = stages.try_suggested(search)
            elif stage == _ABLATION:
                stages.ablate(search, self.suggested)
            elif stage == _COMPILE:
                self._try_compiling()
            else:
                stages.try_moves(search, self._untried_moves(stage))
            self.done.append(stage)
        finally:
            search.report_new_candidates(raced_against=best_before)
            self._save()

    def _try_compiling(self) -> None:
        """One mode at a time, the cheapest first, since each shows what the next will cost."""
        search = self.search
        for move in self._untried_moves(_COMPILE):
            if search.has_tried(_COMPILE) and _COMPILE not in search.choices:
                if self._is_too_short_to_compile():
                    return
                if search.session.seconds_left() < self._compile_seconds():
                    raise OutOfTime("No time is left to compile again.")
            stages.try_moves(search, [move])

    def _save(self) -> None:
        search, best = self.search, self.search.best
        added = list(map(dataclasses.asdict, best.added))
        content = {
            "version": _FILE_VERSION,
            "done": self.done,
            "together": self.suggested,
            "facts": dataclasses.asdict(search.facts),
            "one_off": search.setup_costs,
            "best": {"changes": best.changes, "speedup": best.speedup, "added": added},
        }
        with contextlib.suppress(OSError, TrainperfError):  # only a later `resume=true` would miss it
            write_json(self.file, content)

    def resume(self) -> bool:
        """Load the saved progress. False if there is none, or if its best settings no longer work."""
        content, search = read_json(self.file), self.search
        if not content or content["version"] != _FILE_VERSION:
            return False
        best = search.candidate(content["best"]["changes"])
        if not search.fits(best):
            return False
        search.facts, search.setup_costs = WorkloadProfile(**content["facts"]), content["one_off"]
        self.done, self.suggested = content["done"], content["together"]
        if best is not search.baseline:
            best.speedup, best.added = (
                content["best"]["speedup"],
                [Contribution(**step) for step in content["best"]["added"]],
            )
            best.outcome, search.best = "adopted earlier", best
        return True


def progress_file(search: Search, requested: Trial) -> Path:
    """Its name depends on the project, code, data, machine and request, but not on the budget."""
    key = search.session.key_of(dataclasses.replace(requested, task="tune"))
    return search.session.root / ".index" / f"tune-{digest([key, search.choices, requested.options.objective])}.json"
