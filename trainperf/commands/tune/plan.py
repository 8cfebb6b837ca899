"""Choose the stages that promise most for their cost, within the budget, and save the progress for `resume=true`."""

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
from trainperf.commands.tune.confirmation import seconds_to_finish
from trainperf.commands.tune.search import Search
from trainperf.errors import TrainperfError
from trainperf.records.serialization import decode
from trainperf.records.trial import Trial, overrides
from trainperf.settings import INPUT_KEYS

# A stage is one of these two, or the name of a setting. Users see these names, and the progress file stores them.
_SUGGESTED, _ABLATION = "the suggested settings together", "taking each away"
_COMPILE = "compile"
_FILE_VERSION = 1
# What compiling is assumed to cost until it has been measured.
_COMPILE_SECONDS = 40
# The share of the model's time that these two may save.
_PROMISE = {_SUGGESTED: 0.5, _ABLATION: 0.05}
# The search gets between these shares of the time. The rest is for checking the winner and measuring it again.
_LEAST_SHARE, _MOST_SHARE, _SHARE_WITHOUT_WINNER = 0.35, 0.7, 0.8
# A stage is left out if it could save under this share of the run, or less than it costs unless that is little.
_LEAST_SAVING, _CHEAP_SECONDS = 0.01, 15
# Close candidates are timed again, which takes a stage this many times as long.
_WITH_REPEATS = 1.3


@dataclass
class SearchPlan:
    search: Search
    file: Path
    done: list[str] = field(default_factory=list)
    suggested: Changes = field(default_factory=dict)  # what the first stage tried together

    def stages_left(self) -> list[str]:
        stages_in_order = _SUGGESTED, _ABLATION, *space.order(self.search.facts)
        return [stage for stage in stages_in_order if stage not in self.done and self._has_work(stage)]

    def describe(self) -> str:
        left = self.stages_left()
        together = space.suggested(self.search.state(), self.search.choices) if _SUGGESTED in left else {}
        others = ", ".join(stage for stage in left if stage not in (_SUGGESTED, _ABLATION))
        parts = [f"{', '.join(together)} together, and without each" if together else "", others]
        return "; then ".join(filter(None, parts)) or "nothing more"

    def run(self, deadline: float) -> None:
        """`deadline` is that of the whole command. The plan is made anew after each stage, from what that has shown."""
        search, began = self.search, pauses.clock()
        visited: set[str] = set()
        while True:
            seconds = deadline - began
            share = min(_MOST_SHARE, max(_LEAST_SHARE, 1 - seconds_to_finish(search) / max(1, seconds)))
            share = _SHARE_WITHOUT_WINNER if search.best is search.baseline else share
            left = began + share * seconds - pauses.clock()
            if not (costs := self._affordable([stage for stage in self.stages_left() if stage not in visited], left)):
                return
            # Compiling slows each later trial.
            visited.add(stage := min(costs, key=lambda stage: stage == _COMPILE))
            spare = max(0, left - sum(costs.values()))
            search.racing_until = pauses.clock() + costs[stage] + spare * (1 if len(costs) == 1 else 0.6)
            # A trial that is cut short shows nothing, so it may run on into the time for the last measurement.
            overtime = (deadline - pauses.clock() - left) * (1 if stage == _SUGGESTED else 0.3)
            with search.session.attempt(left + overtime):
                self._run_stage(stage)

    def unfinished(self) -> list[str]:
        """The stages that there was no time for. One that could not repay its own time is skipped for good."""
        wanted = []
        for stage in self.stages_left():
            cost, saving = self._cost(stage), self.saving(stage)
            if saving > cost or stage == _SUGGESTED or stage in self.search.choices:
                wanted.append(stage)
            elif stage != _ABLATION:
                self.search.skipped[stage] = f"trying it takes about {cost:,.0f} s, and might save {saving:,.0f} s"
        return wanted

    def budget_needed(self, unfinished: list[str]) -> float:
        """Seconds that would do for these stages, and for the checks after them."""
        searching = _WITH_REPEATS * sum(map(self._cost, unfinished))
        return max(searching / _MOST_SHARE, searching + seconds_to_finish(self.search))

    def saving(self, stage: str) -> float:
        """The seconds of the user's run that it may save."""
        search = self.search
        best = search.best if search.best.parts else search.baseline
        ran, model = best.result.ran, search.trials.model
        factor = 1 - (_PROMISE.get(stage) or space.promise(stage, ran))
        step, loader = (part.timing for part in best.parts) if best.parts else (model.step, model.loader)
        factors = (1 if stage in INPUT_KEYS else factor), (factor if stage in (*INPUT_KEYS, _SUGGESTED) else 1)
        now, faster = (model.pace_if_faster(ran, step, loader, *each) for each in ((1, 1), factors))
        return now.seconds(model.survey.counts) - faster.seconds(model.survey.counts)

    def _affordable(self, wanted: list[str], seconds: float) -> dict[str, float]:
        """The cost of each stage that is to run, in their order. The user's own values come before any guess."""
        costs = {stage: self._cost(stage) for stage in wanted}

        def urgency(stage: str) -> tuple[bool, bool, float]:
            return stage == _SUGGESTED, stage in self.search.choices, self.saving(stage) / max(0.1, costs[stage])

        chosen: dict[str, float] = {}
        for stage in sorted(wanted, key=urgency, reverse=True):
            # A long shot would take the time in which close candidates, and the winner, are measured again.
            is_worth_it = stage in (_ABLATION, *self.search.choices) or costs[stage] <= max(
                self.saving(stage), _CHEAP_SECONDS
            )
            if stage == _SUGGESTED or (is_worth_it and sum(chosen.values()) + costs[stage] <= seconds):
                chosen[stage] = costs[stage]
        return chosen

    def _has_work(self, stage: str) -> bool:
        search = self.search
        if stage == _SUGGESTED:
            return True
        if stage == _ABLATION:
            return _SUGGESTED not in self.done or bool(self.suggested)
        if stage == _COMPILE and stage not in search.choices and self._is_too_short_to_compile():
            search.skipped.setdefault(stage, "the run is too short to repay compiling")
            return False
        if not self._untried_moves(stage):
            return False
        if stage not in search.choices and self.saving(stage) < _LEAST_SAVING * search.cost(search.best).total:
            search.skipped[stage] = f"it could save under {_LEAST_SAVING:.0%} of the run"
            return False
        return True

    def _untried_moves(self, key: str) -> list[Changes]:
        """A setting that was among the suggested ones has had its turn."""
        search = self.search
        together = self.suggested if _SUGGESTED in self.done else space.suggested(search.state(), search.choices)
        moves = [move for move in search.moves(key) if not move.items() <= together.items()]
        return [move for move in moves if not search.has_lost(space.moved(search.best.changes, move, search.choices))]

    def _cost(self, stage: str) -> float:
        """Seconds to try each of its candidates once."""
        search, best = self.search, self.search.best
        if stage == _SUGGESTED:
            changes = best.changes | space.suggested(search.state(), search.choices)
            tried = [changes, *(changes | move for move in search.moves("precision")[:1])]
        elif stage == _ABLATION:
            tried = [best.changes_without(key) for key in self.suggested]
        else:
            tried = [space.moved(best.changes, move, search.choices) for move in self._untried_moves(stage)]
        if stage == _COMPILE:  # each mode shows what the next will cost
            return max(map(search.seconds_to_try, tried), default=0) + self._compile_seconds()
        if stage == _ABLATION:  # it takes as many away as it has time for
            return max(map(search.seconds_to_try, tried), default=0)
        fills = any("cache" in changes for changes in tried) and not search.has_tried("cache")
        return search.seconds_to_try(*tried) + fills * search.facts.fill_seconds

    def _compile_seconds(self) -> float:
        measured = [seconds for override, seconds in self.search.setup_costs.items() if override.startswith("compile=")]
        return max(measured, default=_COMPILE_SECONDS)

    def _is_too_short_to_compile(self) -> bool:
        return bool(self.search.run_steps) and self.saving(_COMPILE) < 1.5 * self._compile_seconds()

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
                if pauses.clock() + self._compile_seconds() > search.racing_until:
                    search.note(f"No time was left to try {overrides(move)} too.")
                    return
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
        search.facts, search.setup_costs = decode(WorkloadProfile, content["facts"]), content["one_off"]
        self.done, self.suggested = content["done"], content["together"]
        if best is not search.baseline:
            best.added = [Contribution(**step) for step in content["best"]["added"]]
            best.outcome, search.best = "adopted earlier", best
        return True


def progress_file(search: Search, requested: Trial) -> Path:
    """Its name depends on the project, code, data, machine and request, but not on the budget."""
    key = search.session.key_of(dataclasses.replace(requested, task="tune"))
    return search.session.root / ".index" / f"tune-{digest([key, search.choices, requested.options.objective])}.json"
