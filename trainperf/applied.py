"""What the settings really did."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainperf import values
from trainperf.notes import Note, NoteKind
from trainperf.settings import DEFAULTS, Settings


class Applied(Settings):
    """The value that each setting had in a run, whether we or the project chose it.

    It is not validated: a project may choose what no setting offers, such as the precision `64-true`.
    """

    micro_batch_size: int | None
    threads: int
    devices: int

    def __post_init__(self, _origin: Any) -> None:
        pass

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Applied":
        """From a result's `applied`. MLflow returns each value as text, which is parsed again."""
        known = {"threads": 1, "devices": 1}
        for key, parse in values.parsers(Settings).items():
            if stored.get(key) is not None:
                known[key] = stored[key]
                with contextlib.suppress(ValueError):
                    known[key] = parse(stored[key])
        return cls(**known)  # type: ignore[arg-type]

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes


@dataclass
class Ledger:
    """Filled in as a run goes on. `announce` is told each new note."""

    asked: Settings
    announce: Callable[[Note], object] | None = None
    no_effect: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    applied: Applied = field(init=False)

    def __post_init__(self) -> None:
        self.applied = Applied(**self.asked.as_dict())

    def record(self, **ran: Any) -> None:
        self.applied = Applied(**self.applied.as_dict() | ran)

    def skip(self, key: str, reason: str) -> None:
        """The setting was asked for, and changed nothing."""
        self.record(**{key: DEFAULTS[key]})
        self.no_effect[key] = reason

    def note_override(self, key: str, own: Any) -> None:
        """Say so if the key was given, and what runs is not the project's own choice."""
        if key in self.asked.given() and getattr(self.applied, key) != own:
            asked = values.show(getattr(self.asked, key))
            self.note(NoteKind.OVERRIDE, f"{key}={asked} overrides the project's own {values.show(own)}.")

    def note(self, kind: NoteKind, text: str) -> None:
        if text in self.notes:
            return
        self.notes.append(Note(text, kind))
        if self.announce:
            self.announce(self.notes[-1])
