"""Find out whether a training step reads what the frozen layers give for padding.

If it does not, a text has the same key in every batch, however far it is padded there.
"""

from __future__ import annotations

import contextlib
import math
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
    """For `guard.watch`: replays with zeros for padding, and with other values. The first also finds the layers."""

    def __init__(self, run: Run, chains: Chains) -> None:
        self.run, self.chains = run, chains
        self._is_first, self._reads_padding = True, False

    def __call__(self, step: Step, batch: Any) -> str | None:
        chains, on_ranks = self.chains, self.run.world.gather  # a step may hold collectives, so all ranks replay
        if any(map(torch.nn.parameter.is_lazy, self.run.model.parameters())):
            return None
        is_wanted = self._is_first or (chains.has_seen_mask and bool(chains.known) and not self._reads_padding)
        self._is_first = chains.has_filled = False
        if not any(on_ranks(is_wanted)):
            return None
        zeros = self._replay(step, batch, 0)
        if not any(on_ranks(chains.has_filled)):
            return None
        others = self._replay(step, batch, 3)
        if not all(on_ranks(self._agree(zeros, others))):  # another technique may have acted only from its second call
            zeros = self._replay(step, batch, 0)
        if not (chains.has_filled and others and 0 < total_norm(others.gradients) < math.inf):
            return None
        if self._agree(zeros, others):
            chains.ignores_padding = not self._reads_padding
            return None
        was_ignored, chains.ignores_padding, self._reads_padding = chains.ignores_padding, False, True
        chains.drop(lambda chain: chain.shelf.is_training)
        return "the step has begun to read the frozen layers' outputs for padding" if was_ignored else None

    def _replay(self, step: Step, batch: Any, filler: float) -> StepResult | None:
        run, samples = self.run, self.run.share.samples
        changes = [override(self.chains, "ignores_padding", True), override(self.chains, "filler", filler)]
        with undoing(undo_all(changes)), contextlib.suppress(Exception):  # if it fails, the real step will tell
            if (size := run.loaders.micro_batch_size or samples) < samples:
                batch = slice_by_shape(batch, samples, (0, size))
            return run.replay(step, batch, copy_on_write=True, loss_scale=run.adapter.loss_scale)
        return None

    def _agree(self, first: StepResult | None, second: StepResult | None) -> bool:
        if first is None or second is None:
            return False
        limit = tolerance(None, self.run.device.type)
        has_same_loss = math.isclose(first.loss or 0, second.loss or 0, rel_tol=limit, abs_tol=1e-7)
        return has_same_loss and relative_error(first.gradients, second.gradients) <= limit
