"""Settings that the search has tried, and what became of them."""

import math
from dataclasses import dataclass, field

from trainperf.analysis.search import Contribution
from trainperf.analysis.space import Changes
from trainperf.commands.tune.timings import Part
from trainperf.records import metrics
from trainperf.records.notes import NoteKind, has_note
from trainperf.records.whole_run import WholeRun
from trainperf.settings_file import LOWER_PRECISIONS
from trainperf.supervisor.candidate import Candidate
from trainperf.tracking.trial_folder import TrialFolder


@dataclass(eq=False, kw_only=True)
class TuneCandidate(Candidate):
    """It has been timed in the warm process, in `parts`, or surveyed in a process of its own, or both."""

    changes: Changes  # from the baseline's settings
    trial_folder: TrialFolder | None  # None once its MLflow run is closed
    parts: tuple[Part, Part] | None = None  # the model's and the loaders'
    survey: WholeRun | None = None
    is_disturbed: bool = False  # whether other processes were busy during its survey
    setup_costs: dict[str, float] = field(default_factory=dict)  # in place of the search's, by override
    speedup: float = 1.0  # over the baseline, in the part of the run that settings can change
    gain: float | None = None  # the same, over the candidate that it was raced against
    outcome: str = "not timed"  # what became of it, in the report's words
    added: list[Contribution] = field(default_factory=list)  # what each of its changes is worth

    @property
    def peak_mb(self) -> float:
        return self.result.metrics.get(metrics.PEAK_MB, math.inf)

    @property
    def splits_batch_norm(self) -> bool:
        return has_note(self.result.notes, NoteKind.BATCH_NORM)

    def changes_without(self, *keys: str) -> Changes:
        return {key: value for key, value in self.changes.items() if key not in keys}

    def memory_ratio(self, reference: "TuneCandidate") -> float:
        """0 if either peak is unknown."""
        ratio = self.peak_mb / reference.peak_mb
        return ratio if math.isfinite(ratio) else 0


def lowers_precision(changes: Changes) -> bool:
    return changes.get("precision") in (*LOWER_PRECISIONS, "auto")


def with_guard(changes: Changes) -> Changes:
    """No trial can show that a lower precision does no harm later, so one that we choose is guarded strictly."""
    return changes | {"guard": "strict"} if lowers_precision(changes) else changes
