"""Which stage of the search comes next, within the time. How far it got is kept on disk, for `resume=true`."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainperf._utils import pauses
from trainperf._utils.files import read_json, write_json
from trainperf._utils.fingerprint import digest
from trainperf.analysis import space
from trainperf.analysis.search import Added
from trainperf.analysis.space import Changes, Facts
from trainperf.commands.tune import stages
from trainperf.commands.tune.candidates import Candidate, Search
from trainperf.errors import OutOfTime, TrainperfError
from trainperf.records.trial import Trial

TOGETHER, TAKING_AWAY, COMPILE = "the suggested settings together", "taking each away", "compile"
_VERSION = 1
# What a compile is taken to cost until one has been measured.
_COMPILE_SECONDS = 40
# Of the search's time that is left, for a stage that others follow. Its race then ends with the rounds that it has.
_STAGE_SHARE = 0.55


@dataclass
class Plan:
    search: Search
    file: Path
    # Told of the candidates after each stage, and given the best before it.
    tell: Callable[[Candidate], None]
    done: list[str] = field(default_factory=list)
    together: Changes = field(default_factory=dict)

    def left(self) -> list[str]:
        """The stages that are still worth their time."""
        names = [name for name in (TOGETHER, TAKING_AWAY, *space.order(self.search.facts)) if name not in self.done]
        return [name for name in names if self._has_work(name)]

    def go_on(self, deadline: Callable[[], float]) -> None:
        """A stage that the deadline cuts off counts as not done. A later, cheaper one may still fit."""
        passed: set[str] = set()
        while name := next((name for name in self.left() if name not in passed), None):
            passed.add(name)
            left, least = deadline() - pauses.clock(), self._least_seconds(name)
            if least > left:
                continue
            is_followed = name != TOGETHER and set(self.left()) - passed - {COMPILE}
            seconds = min(left, max(_STAGE_SHARE * left, 4 * least)) if is_followed else left
            # Cut off before its race, it would have shown nothing.
            if name == TAKING_AWAY and len(self.together) * self.search.best.survey_took > seconds:
                continue
            with self.search.session.attempt(seconds):
                self._run(name)

    def seconds_needed(self) -> float:
        """For the stages that are left."""
        return sum(3 * self._least_seconds(name) for name in self.left())

    def _has_work(self, name: str) -> bool:
        search = self.search
        if name == TOGETHER:
            return True
        if name == TAKING_AWAY:
            return TOGETHER not in self.done or bool(self.together)
        if name == COMPILE and name not in search.choices and self._is_too_short_to_compile():
            search.skipped[name] = "the run is too short to repay it"
            return False
        if TOGETHER not in self.done:
            return name not in space.suggested(search.state(), search.choices) and bool(search.moves(name))
        return bool(self._moves(name))

    def _moves(self, key: str) -> list[Changes]:
        """Less those that came with the suggested settings, or that have lost already."""
        search, lost = self.search, [candidate.changes for candidate in self.search.beaten]
        moves = [move for move in search.moves(key) if not move.items() <= self.together.items()]
        return [move for move in moves if search.real_changes(search.best.changes | move) not in lost]

    def _least_seconds(self, name: str) -> float:
        best = self.search.best
        if name == COMPILE and name not in self.search.choices:
            return 1.5 * self._compile_seconds()
        return self.search.survey_seconds + 3 * best.seconds + 10 * best.step_seconds

    def _compile_seconds(self) -> float:
        measured = [seconds for setting, seconds in self.search.one_off.items() if setting.startswith("compile=")]
        return max(measured, default=_COMPILE_SECONDS)

    def _is_too_short_to_compile(self) -> bool:
        """Even if it halved the run."""
        cost = self.search.cost(self.search.best)
        return bool(self.search.run_steps) and cost.steps + cost.chores < 2 * self._compile_seconds()

    def _run(self, name: str) -> None:
        search, before = self.search, self.search.best
        try:
            if name == TOGETHER:
                self.together = stages.try_together(search)
            elif name == TAKING_AWAY:
                stages.take_away(search, self.together)
            elif name == COMPILE:
                self._compile()
            else:
                stages.try_moves(search, self._moves(name))
            self.done.append(name)
        finally:
            self.tell(before)
            self._save()

    def _compile(self) -> None:
        """One mode at a time, the cheapest first, since each shows what the next will cost."""
        search = self.search
        for move in self._moves(COMPILE):
            if search.has_tried(COMPILE) and COMPILE not in search.choices:
                if self._is_too_short_to_compile():
                    return
                if search.session.seconds_left() < self._compile_seconds():
                    raise OutOfTime("No time is left to compile again.")
            stages.try_moves(search, [move])

    def _save(self) -> None:
        search, best = self.search, self.search.best
        content = {
            "version": _VERSION,
            "done": self.done,
            "together": self.together,
            "facts": dataclasses.asdict(search.facts),
            "one_off": search.one_off,
            "best": {
                "changes": best.changes,
                "speedup": best.speedup,
                "added": list(map(dataclasses.asdict, best.added)),
            },
        }
        with contextlib.suppress(OSError, TrainperfError):  # only a later `resume=true` would miss it
            write_json(self.file, content)

    def resume(self) -> bool:
        """Whether there was a search of this very project to carry on."""
        content, search = read_json(self.file), self.search
        if not content or content["version"] != _VERSION:
            return False
        best = search.candidate(content["best"]["changes"])
        if not search.fits(best):
            return False
        search.facts, search.one_off = Facts(**content["facts"]), content["one_off"]
        self.done, self.together = content["done"], content["together"]
        if best is not search.baseline:
            best.speedup, best.added = content["best"]["speedup"], [Added(**step) for step in content["best"]["added"]]
            best.outcome, search.best = "adopted earlier", best
        return True


def progress_file(search: Search, asked: Trial, choices: dict[str, list[Any]]) -> Path:
    """The same for the same project, code, data, machine and request, whatever the budget."""
    key = search.session.key_of(dataclasses.replace(asked, task="tune"))
    return search.session.root / ".index" / f"tune-{digest([key, choices, asked.options.objective])}.json"
