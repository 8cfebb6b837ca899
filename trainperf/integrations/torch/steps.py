"""Run the script's calls of the model under the settings, so that the code around them sees no difference."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from trainperf._utils.kept_tensors import find_kept, widen
from trainperf._utils.patch import override, undoing
from trainperf._utils.step import Step
from trainperf._utils.tree import tensors_in, tree_map
from trainperf.core.run import Run
from trainperf.integrations.torch.adapter import OUTSIDE_THE_MODEL, LoopAdapter
from trainperf.integrations.torch.calls import Inputs, RecordedCall, RepeatedCalls, make_batch
from trainperf.integrations.torch.recording import CallRecording
from trainperf.techniques.channels_last import channels_first_batch
from trainperf.techniques.order import explain_error
from trainperf.techniques.precision import AUTOCAST_DTYPES, allow_numpy_of_bf16, choose_precision

if TYPE_CHECKING:
    from trainperf.integrations.torch.watcher import Watcher


class Steps:
    def __init__(self, run: Run, adapter: LoopAdapter, watcher: Watcher) -> None:
        self.run, self.adapter, self.watcher = run, adapter, watcher
        self.is_needed = False  # whether any setting has to see the calls
        self._dtype: torch.dtype | None = None  # of our autocast
        self.used: list[Collection[int]] = []  # by call of the latest recorded batch: the outputs that its loss took
        self._looks_for_kept = self._keeps_halves = False

    @property
    def autocasts(self) -> bool:
        return self._dtype is not None

    def apply_precision(self) -> None:
        run, ledger = self.run, self.run.ledger
        if own := self.adapter.own_precision:
            ledger.record(precision=own)
            return
        self._dtype = AUTOCAST_DTYPES.get(choose_precision(ledger, run.device) or "")
        if not self._dtype:
            return
        # A cast that was cached under `no_grad` would leave its weight without a gradient.
        run.autocast = functools.partial(torch.autocast, run.device.type, self._dtype, cache_enabled=False)

        def fall_back() -> None:
            run.autocast, self._dtype = self.adapter.autocast, None

        run.undo.callback(allow_numpy_of_bf16())
        run.guard.compare("precision", lambda: undoing(override(run, "autocast", self.adapter.autocast)))
        ledger.on_switch_off("precision", fall_back)

    def replayable(self, recording: CallRecording, loss: float) -> tuple[Step, Any]:
        """The step and the batch that repeat a recorded batch."""
        samples, calls = self.run.share.samples, recording.calls
        function = self._repeating(calls, samples, recording.finish(loss, self.adapter.loss_scale))
        self.used = [tuple(call.gradients or ()) for call in calls]
        self._looks_for_kept = True

        def forward(batch: Any) -> Any:
            with self.run.autocast():
                return function(batch)

        return Step("train", function, forward), self.run.prepare_batch(make_batch(recording.inputs, samples))

    @contextlib.contextmanager
    def apart_from_the_script(self) -> Iterator[None]:
        """For replays, which may begin wherever the script happens to be."""
        with (
            self.watcher.paused(),
            self.on_own_device(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.run.device.type, enabled=False),
        ):
            yield
        torch.clear_autocast_cache()

    def on_own_device(self) -> contextlib.AbstractContextManager[Any]:
        """NCCL gathers objects on the current device, which a script need not have set."""
        is_needed = self.run.world.size > 1 and self.run.device.type == "cuda"
        return torch.cuda.device(self.run.device) if is_needed else contextlib.nullcontext()

    def call(self, stage: str, call: RecordedCall, inputs: Inputs) -> Any:
        """If it fails because of a setting, it is run again without that."""
        run, batch = self.run, [inputs, None]
        call.gradients = dict.fromkeys(self.used[0]) if len(self.used) == 1 and self.used[0] else None
        step = Step(stage, self._repeating([call], 0), functools.partial(self._forward, stage, call))

        def run_batch(given: Any) -> Any:
            # A second try is given a copy, from which no gradient would flow back to an earlier call.
            is_copy = given is not batch and any(tensor.requires_grad for tensor in tensors_in(inputs))
            return run.step(step, run.prepare_batch(batch if is_copy else given))

        self.watcher.is_paused = True  # a technique may replay the step
        try:
            return self.as_written(run.guard.retrying(step, batch, run_batch))
        finally:
            self.watcher.is_paused = False

    def explain(self, error: RuntimeError) -> None:
        """For an error in the script's backward pass, which cannot be run again."""
        ledger = self.run.ledger
        if keys := sorted(ledger.asked.changed().keys() - ledger.no_effect.keys() - set(OUTSIDE_THE_MODEL)):
            cause = explain_error(error, ledger) or f"this ran with {', '.join(keys)}. See whether it fails without."
            error.add_note(f"trainperf: {cause}")

    def as_written(self, output: Any) -> Any:
        return channels_first_batch(output) if self.run.changed_layout else output

    def _repeating(self, calls: list[RecordedCall], samples: int, offset: float = 0.0) -> RepeatedCalls:
        script_autocasts = self.adapter.own_precision in AUTOCAST_DTYPES
        return RepeatedCalls(calls, samples, self.run.device.type, script_autocasts, offset)

    def _forward(self, stage: str, call: RecordedCall, batch: list[Any]) -> Any:
        if stage != "train" or not (dtype := self._dtype):
            return call.run(batch[0])
        with self.run.autocast():
            output = call.run(batch[0])
        if self._looks_for_kept or self._keeps_halves:  # as an auxiliary loss, which the script reads later
            widen(kept := find_kept([call.module], dtype), dtype)
            self._looks_for_kept, self._keeps_halves = False, self._keeps_halves or bool(kept)
        return tree_map(output, torch.Tensor, lambda tensor: tensor.float() if tensor.dtype == dtype else tensor)
