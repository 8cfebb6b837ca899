"""What a task trains."""

from dataclasses import dataclass
from typing import Any

# An attribute of a Trainer whose length is our default, and says nothing of the project's.
STAND_IN_LENGTH = "trainperf_stand_in_length"


@dataclass
class Workload:
    """A module and its data, with the project's own Trainer, of either import and not yet attached."""

    trainer: Any
    module: Any
    data: dict[str, Any]  # as arguments for `fit`
    ckpt_path: Any = None
