"""Keep the first training batches of a run, each with the step that can replay it."""

from dataclasses import dataclass
from typing import Any

import torch

from trainperf._utils.step import Step, copy_batch
from trainperf._utils.tree import tensors_in, tree_map
from trainperf.core.monitor import Monitor
from trainperf.core.run import Run
from trainperf.data.batching import Share
from trainperf.data.loader.interceptor import BatchInfo
from trainperf.errors import Unsupported, describe_error

# Later steps are timed, and must not pay for the copies.
_STEPS, _MOST_BATCHES = 2, 4


@dataclass
class RecordedBatch:
    step: Step
    batch: Any
    share: Share
    info: BatchInfo

    def feed(self, run: Run) -> Any:
        """Make it the run's current batch, and return a copy for the step."""
        run.share, run.loaders.batch_info = self.share, self.info
        return run.prepare_batch(copy_batch(self.batch))


class FirstBatches:
    """Create it before the run begins."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.batches_in_a_step = 0
        self._batches: list[RecordedBatch] = []
        self._devices: list[list[torch.device]] = []
        self._modes: dict[torch.nn.Module, bool] = {}
        self._failure = "the script's step cannot be run apart from its loop"
        monitor.on_batch.append(self._record)
        monitor.on_step.append(self._after_step)

    def batches(self) -> list[RecordedBatch]:
        """It also puts each layer back in the mode that it was trained in."""
        if not self._batches:
            raise Unsupported(self._failure)
        for recorded, devices in zip(self._batches, self._devices, strict=False):
            recorded.batch = _moved(recorded.batch, devices)
        self._devices = []
        for layer, is_training in self._modes.items():
            layer.training = is_training
        return self._batches

    def _record(self, step: Step, batch: Any) -> None:
        run = self.monitor.run
        self.batches_in_a_step += not self.monitor.steps
        if len(self._batches) == _MOST_BATCHES:
            return
        try:
            kept, devices = copy_batch(batch), [tensor.device for tensor in tensors_in(batch)]
            if run.device.type != "cpu":  # or they would count towards the peak memory
                kept = _moved(kept, [torch.device("cpu")] * len(devices))
                self._devices.append(devices)
        except Exception as error:
            self._failure = f"its batch cannot be copied: {describe_error(error)}"
            return
        self._batches.append(RecordedBatch(step, kept, run.share, run.loaders.batch_info))
        self._modes = {layer: layer.training for layer in run.model.modules()}

    def _after_step(self) -> None:
        if self.monitor.steps == _STEPS:
            self.monitor.on_batch.remove(self._record)


def _moved(batch: Any, devices: list[torch.device]) -> Any:
    """`devices` has one for each tensor."""
    remaining = iter(devices)
    return tree_map(batch, torch.Tensor, lambda tensor: tensor.to(next(remaining)))
