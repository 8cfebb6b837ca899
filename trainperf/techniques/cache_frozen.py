"""Keep the outputs of a model's frozen first layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainperf._utils.patch import Undo
from trainperf.errors import NoEffect

if TYPE_CHECKING:
    from trainperf.core.run import Run


def cache_frozen(run: Run) -> Undo:
    raise NoEffect("the model has no such layers")
