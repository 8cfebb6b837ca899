"""One untimed optimizer step that shows the memory in use, and what really ran."""

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from trainperf import metrics
from trainperf.measure.batches import tensors_in
from trainperf.measure.memory import MB, state_bytes, tensor_bytes
from trainperf.measure.trace import StepTrace


class Probe:
    """On a CPU, resident memory cannot show what tensors hold, so the allocator's events are added up instead."""

    def __init__(self, trainer: Trainer, batch: object) -> None:
        self.trainer, self.device = trainer, trainer.strategy.root_device
        module, wrapper = trainer.lightning_module, trainer.strategy.model
        state = state_bytes(module, trainer.optimizers, self.device)
        self.resident = state["weights"] + state["optimizer"] + tensor_bytes(tensors_in(batch), self.device)
        self.marks: list[tuple[str, int]] = []
        self.trace = StepTrace(self.device, kernels=trainer.world_size > 1)
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)  # cuDNN's and the compiler's trials take what is free
        if isinstance(wrapper, DistributedDataParallel):
            self.resident += tensor_bytes((p for p in module.parameters() if p.requires_grad), self.device)
        if self.device.type == "cpu" and not getattr(wrapper, "gradient_as_bucket_view", False):
            # The last step's gradients live through the forward pass. Only memory allocated now is seen to be freed.
            for param in module.parameters():
                param.grad = None if param.grad is None else param.grad.clone()

    def mark(self, name: str) -> None:
        if self.device.type == "cpu":
            self.trace.mark(name)
        else:
            self.marks.append((name, _allocated(self.device)))

    def finish(self) -> dict[str, float]:
        self.trace.stop()
        if self.device.type == "cpu":
            peak, self.marks = self.trace.allocations()
            peak += self.resident
        else:
            peak = device_peak(self.device) or max(held for _, held in self.marks)
        state = state_bytes(self.trainer.lightning_module, self.trainer.optimizers, self.device)
        found = {f"memory/{name}_mb": size / MB for name, size in state.items()} | {metrics.PEAK_MB: peak / MB}
        first = dict(reversed(self.marks))
        if "forward" in first and "loss" in first:
            found[metrics.ACTIVATIONS_MB] = max(0, first["loss"] - first["forward"]) / MB
        if self.trainer.world_size > 1:
            found[metrics.COMM_WAIT] = self.trace.communication_share()
        return found


def device_peak(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else torch.mps.current_allocated_memory()
