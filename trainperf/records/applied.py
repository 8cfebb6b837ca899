"""The values that the settings really had in a run, and why some had no effect."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainperf._utils import values
from trainperf.errors import NoEffect, OverBudget, describe_error
from trainperf.records.notes import Note, NoteKind
from trainperf.settings import DEFAULTS, PARSERS, Settings


class Applied(Settings):
    """The value that each setting had in a run, whether we or the project chose it.

    It is not validated: a project may choose what no setting offers, such as the precision `64-true`.
    """

    micro_batch_size: int | None
    threads: int
    devices: int

    def __post_init__(self, _origin: Any, _tuned: Any) -> None:
        pass

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Applied":
        """From a result's `applied`."""
        known = {key: value for key, value in parse_applied(stored).items() if key in DEFAULTS and value is not None}
        return cls(**{"threads": 1, "devices": 1} | known)  # type: ignore[arg-type]

    def differs_in(self, changes: Mapping[str, Any]) -> bool:
        return any(getattr(self, key) != value for key, value in changes.items())

    @property
    def on_gpu(self) -> bool:
        return self.accelerator == "cuda"

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes


def parse_applied(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Parse the values, which MLflow returns as text. One that the setting does not accept stays as it is."""
    parsed = dict(stored)
    for key in stored.keys() & PARSERS.keys():
        with contextlib.suppress(ValueError):
            parsed[key] = PARSERS[key](stored[key])
    return parsed


@dataclass
class Ledger:
    """Records what is applied as a run goes on. `announce` is called with each new note."""

    asked: Settings
    announce: Callable[[Note], object] | None = None
    no_effect: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    # Whether a setting that cannot be applied is skipped. Otherwise its error ends the run before it starts.
    skips_failures: bool = False
    switched_off: dict[str, str] = field(default_factory=dict)  # during the run, each with the reason
    # The waste that a setting has found so far, as a clause: "70% of the tokens are padding". `diagnose` quotes it.
    waste: dict[str, str] = field(default_factory=dict)
    applied: Applied = field(init=False)

    def __post_init__(self) -> None:
        self.applied = Applied(**self.asked.as_dict())
        self._fallbacks: dict[str, list[Callable[[], object]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fallbacks": {}}  # they act on this process's run

    def record(self, **ran: Any) -> None:
        self.applied = Applied(**self.applied.as_dict() | ran)

    def skip(self, key: str, reason: str) -> None:
        """The setting was asked for, and changed nothing."""
        self.record(**{key: DEFAULTS[key]})
        self.no_effect[key] = reason

    def leave_out(self, key: str, reason: str) -> None:
        """Before a run begins: it is not to apply the setting."""
        self.asked = self.asked.without(key)
        self.skip(key, reason)

    @contextlib.contextmanager
    def attempt(self, key: str) -> Iterator[None]:
        """Apply a setting within this. The code must leave nothing half done when it raises."""
        try:
            yield
        except NoEffect as reason:
            self.skip(key, str(reason))
        except Exception as error:
            if not self.skips_failures or isinstance(error, OverBudget):
                raise
            self.skip(key, describe_error(error))

    def on_switch_off(self, key: str, fall_back: Callable[[], object]) -> None:
        """`fall_back` puts the original back in the middle of the run. It is called at once if the setting is off."""
        if key in self.switched_off:
            fall_back()
        else:
            self._fallbacks.setdefault(key, []).append(fall_back)

    def switch_off(self, key: str, reason: str) -> None:
        """End a setting for the rest of the run. The guard passes this on to the other ranks and to checkpoints."""
        if key in self.switched_off:
            return
        value, self.switched_off[key] = values.format_value(getattr(self.applied, key)), reason
        self.skip(key, reason)
        for fall_back in reversed(self._fallbacks.pop(key, [])):
            fall_back()
        self.note(NoteKind.SWITCHED_OFF, f"{key}={value} is switched off for the rest of the run: {reason}.")

    def resume(self, key: str) -> None:
        """Undo `skip`: the setting has had an effect after all."""
        self.record(**{key: getattr(self.asked, key)})
        self.no_effect.pop(key, None)

    def note_override(self, key: str, own: Any) -> None:
        """Add a note if the setting was given, and replaces `own`, the project's choice."""
        if key in self.asked.given() and getattr(self.applied, key) != own:
            self.note_overriding(key, own)

    def note_overriding(self, key: str, own: Any) -> None:
        asked = values.format_value(getattr(self.asked, key))
        self.note(NoteKind.OVERRIDE, f"{key}={asked} overrides the project's own {values.format_value(own)}.")

    def note(self, kind: NoteKind, text: str) -> None:
        if text in self.notes:
            return
        self.notes.append(Note(text, kind))
        if self.announce:
            self.announce(self.notes[-1])
