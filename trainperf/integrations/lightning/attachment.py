"""What trainperf keeps on a Trainer, as `trainer.trainperf`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from trainperf.integrations.lightning.monitor import Monitor
from trainperf.integrations.lightning.placement import Placement
from trainperf.records.applied import Ledger
from trainperf.settings import Settings


def _warn(note: str) -> None:
    rank_zero_warn(str(note))


@dataclass(eq=False)
class Attachment:
    settings: Settings
    # The project's own choices, from before any setting was applied.
    own_placement: Placement
    own_precision: str | None
    monitor: Monitor
    blocks: list[str] | None = None
    sharded_checkpoints: bool = False
    # Stands another loader in for each of the project's, before the settings apply to it.
    replace_loader: Callable[[Any], Any] | None = None
    ledger: Ledger = field(init=False)

    def __post_init__(self) -> None:
        self.start_ledger()

    def start_ledger(self) -> None:
        """Each new note is then also a warning."""
        self.ledger = Ledger(self.settings, _warn)

    @property
    def metrics(self) -> dict[str, float]:
        """Speed, memory and loss scaling in the latest fit, under the usual names."""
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
