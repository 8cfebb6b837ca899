"""What the equivalence check concluded. docs/equivalence.md says how."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from trainperf.records.notes import Note, NoteKind

SAME, DIFFERS, NOT_CHECKED = "same", "differs", "not checked"


@dataclass(kw_only=True)
class Equivalence:
    """Whether the settings train as plain Lightning does. `verdict` is same, differs or not checked."""

    verdict: str
    # What differs, or why nothing could be concluded.
    reason: str | None = None
    # The fewest settings that together still differ, and the likely cause.
    at_fault: list[str] = field(default_factory=list)
    cause: str | None = None
    # The settings that the verdict does not cover, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    # Of the first step's gradients as a share of their size, and of the weights as a share of the distance trained.
    gradient_error: float | None = None
    weight_error: float | None = None
    seconds: float = 0.0

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Equivalence":
        return cls(**{f.name: content[f.name] for f in dataclasses.fields(cls) if f.name in content})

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
