"""For techniques that decide in Python, call by call, what a layer computes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn

from trainperf.techniques.compile import compile_mode

if TYPE_CHECKING:
    from trainperf.core.run import Run


def why_not_eager(run: Run) -> str | None:
    if run.adapter.is_sharded or run.adapter.is_sharded_by_script:
        return "the weights are sharded"
    if any(isinstance(module, nn.DataParallel) for module in (run.adapter.wrapped_model, *run.model.modules())):
        return "DataParallel copies the model in each call"
    if run.ledger.applied.compile != "none" or compile_mode(run.model) != "none":
        return "the model is compiled"
    return None
