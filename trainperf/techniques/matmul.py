"""Send fp32 matrix products to oneDNN."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainperf._utils.patch import Undo
from trainperf.errors import NoEffect

if TYPE_CHECKING:
    from trainperf.core.run import Run


def matmul(run: Run) -> Undo:
    raise NoEffect("the model has no such layers")
