"""Find out whether a training step reads what the frozen layers give for padding.

If it does not, a text has the same key in every batch, however far it is padded there.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from trainperf._utils.patch import override, undo_all, undoing
from trainperf._utils.step import Step
from trainperf.measure.sketch import relative_error, total_norm
from trainperf.techniques.cache_frozen.chains import Chains, tolerance
from trainperf.techniques.micro_batches.slicing import slice_by_shape

if TYPE_CHECKING:
    from trainperf.core.replay import StepResult
    from trainperf.core.run import Run


class PaddingCheck:
    """A check for `guard.watch`. Its first replay also finds the frozen layers."""

    def __init__(self, run: Run, chains: Chains, suspended: Callable[[], AbstractContextManager[Any]]) -> None:
        self.run, self.chains, self.suspended = run, chains, suspended
        self._is_first, self._reads_padding = True, False

    def __call__(self, step: Step, batch: Any) -> str | None:
        run, chains = self.run, self.chains
        if any(map(torch.nn.parameter.is_lazy, run.model.parameters())):
            return None
        is_wanted = self._is_first or (chains.has_seen_mask and bool(chains.known) and not self._reads_padding)
        self._is_first = chains.has_zeroed = False
        if not any(run.world.gather(is_wanted)):
            return None
        with undoing(undo_all(override(chains, flag, True) for flag in ("ignores_padding", "zeroes_padding"))):
            tried = self._replay(step, batch)
        if not any(run.world.gather(chains.has_zeroed)):
            return None
        with self.suspended():
            original = self._replay(step, batch)
        if not (chains.has_zeroed and original and 0 < total_norm(original.gradients) < math.inf):
            return None
        if tried and self._agree(tried, original):
            chains.ignores_padding = not self._reads_padding
            return None
        was_ignored, chains.ignores_padding, self._reads_padding = chains.ignores_padding, False, True
        chains.drop(lambda chain: chain.shelf.is_training)
        return "the step has begun to read the frozen layers' outputs for padding" if was_ignored else None

    def _replay(self, step: Step, batch: Any) -> StepResult | None:
        run, samples = self.run, self.run.share.samples
        try:
            if (size := run.loaders.micro_batch_size or samples) < samples:
                batch = slice_by_shape(batch, samples, (0, size))
            return run.replay(step, batch, copy_on_write=True, loss_scale=run.adapter.loss_scale)
        except Exception:  # the real step will tell
            return None

    def _agree(self, tried: StepResult, original: StepResult) -> bool:
        is_fp32 = self.run.ledger.applied.precision in ("fp32", "tf32")
        limit = tolerance(None if is_fp32 else torch.bfloat16, self.run.device.type)
        has_same_loss = math.isclose(tried.loss or 0, original.loss or 0, rel_tol=limit, abs_tol=1e-7)
        return has_same_loss and relative_error(tried.gradients, original.gradients) <= limit
