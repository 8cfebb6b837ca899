"""What a task trains."""

from dataclasses import dataclass
from typing import Any

# An attribute of a Trainer whose length is our default, and says nothing of the project's.
HAS_DEFAULT_LENGTH = "trainperf_default_length"


@dataclass
class Workload:
    """A module and its data, with the project's own Trainer, of either import and not yet attached."""

    trainer: Any
    module: Any
    data: dict[str, Any]  # as arguments for `fit`
    ckpt_path: Any = None
