"""What the supervisor asks of a server."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainperf.records.trial import Trial

# In a trial's layer: the slow imports that it made, for the server to make before the next trial.
IMPORTS_FILE = "imports.json"


@dataclass(frozen=True)
class Request:
    trial: Trial
    folder: Path
    # Counts the supervisor's trials, so that nodes can tell that they are at the same one.
    number: int
    # The devices on each node and the nodes, for a command whose ranks must each start it again.
    layout: tuple[int, int] | None = None
    # The sandbox layer that a forked trial writes to.
    layer: str | None = None

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Request":
        layout = content.get("layout")
        trial, folder = Trial.from_json(content["trial"]), Path(content["folder"])
        return cls(trial, folder, content["number"], layout and (*layout,), content.get("layer"))

    def to_json(self) -> dict[str, Any]:
        return {"trial": self.trial.to_json(), "folder": str(self.folder), "number": self.number}
