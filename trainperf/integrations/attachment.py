"""The settings that were attached to a training, and what has become of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainperf.core.monitor import Monitor
from trainperf.core.reporting import Reporter
from trainperf.core.run import Run
from trainperf.core.scope import Scope
from trainperf.records.applied import Ledger
from trainperf.settings import Settings


@dataclass(eq=False, kw_only=True)
class BaseAttachment:
    settings: Settings = field(default_factory=Settings)
    monitor: Monitor = field(default_factory=Monitor)
    blocks: list[str] | None = None
    # Gives another loader in place of each of the project's, before the settings apply to it.
    replace_loader: Callable[[Any], Any] | None = None
    # False in a run that is timed or compared: no step is checked, and an error is never run again.
    is_guarded: bool = True
    skips_failures: bool = False  # under `exec`, a setting that fails is dropped
    scope: Scope = field(default_factory=Scope)
    reporter: Reporter = field(default_factory=Reporter)
    # Of the latest training, or before any training of the latest evaluation.
    ledger: Ledger = field(init=False)

    @property
    def run(self) -> Run:
        """The current run, or the latest."""
        return self.monitor.run

    @property
    def metrics(self) -> dict[str, float]:
        """Speed, memory and loss scaling in the latest training, under the usual names."""
        return dict(self.monitor.metrics)

    @property
    def applied(self) -> dict[str, Any]:
        """The value that each setting really had, whether it was given or was the project's own."""
        return self.ledger.applied.as_dict()

    @property
    def no_effect(self) -> dict[str, str]:
        """The settings that changed nothing here, each with the reason."""
        return dict(self.ledger.no_effect)

    @property
    def notes(self) -> list[str]:
        """Where the settings override the project, change the maths, or are likely to disappoint."""
        return list(map(str, self.ledger.notes))
