"""What the equivalence check concluded. docs/equivalence.md says how."""

from dataclasses import dataclass, field

from trainperf.records.notes import Note, NoteKind
from trainperf.records.serialization import Record

SAME, DIFFERS, NOT_CHECKED = "same", "differs", "not checked"


@dataclass(kw_only=True)
class Equivalence(Record):
    """Whether the settings train as plain Lightning does. `verdict` is same, differs or not checked."""

    verdict: str
    # What differs, or why nothing could be concluded.
    reason: str | None = None
    # The smallest set of settings that still shows the difference, and its likely cause.
    at_fault: list[str] = field(default_factory=list)
    cause: str | None = None
    # The settings that the verdict does not cover, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    # Relative errors: of the first step's gradients to their norm, and of the weights to how far training moved them.
    gradient_error: float | None = None
    weight_error: float | None = None
    seconds: float = 0.0

    def notes(self) -> list[Note]:
        if self.verdict == NOT_CHECKED:
            return [Note(f"Could not check that the training is the same: {self.reason}.", NoteKind.NOT_MEASURED)]
        if self.verdict == DIFFERS:
            text = f"{self.reason}. At fault: {' with '.join(self.at_fault)}. Likely cause: {self.cause}."
            return [Note(text, NoteKind.DIFFERENT_TRAINING)]
        return [
            Note(f"The equivalence check left out {key}: {why}.", NoteKind.NOT_MEASURED)
            for key, why in self.left_out.items()
        ]
