"""What a task trains."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Workload:
    """A module and its data, with the project's own Trainer, of either import and not yet attached."""

    trainer: Any
    module: Any
    data: dict[str, Any]  # as arguments for `fit`
    ckpt_path: Any = None
