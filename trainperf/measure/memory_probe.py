"""Measure the memory of one optimizer step."""

import itertools

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainperf._utils.torch_internals import is_view
from trainperf._utils.tree import tensors_in
from trainperf.measure.memory import MB, device_peak, graph_pool_bytes, state_bytes, tensor_bytes
from trainperf.measure.trace import StepTrace
from trainperf.records import metrics


class MemoryProbe:
    """Create it before the step. A CPU's resident memory cannot show what tensors hold, so allocations are traced."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[torch.optim.Optimizer],
        batch: object,
        device: torch.device,
        wrapped_model: nn.Module | None = None,
    ) -> None:
        self.model, self.optimizers, self.device = model, optimizers, device
        state = state_bytes(model, optimizers, device)
        self.resident = state["weights"] + state["optimizer"] + tensor_bytes(tensors_in(batch), device)
        self.marks: list[tuple[str, int]] = []
        self.trace = StepTrace(device)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)  # cuDNN's and the compiler's autotuning take what is free
        if isinstance(wrapped_model, DistributedDataParallel):  # its buckets
            self.resident += tensor_bytes((p for p in model.parameters() if p.requires_grad), device)
        if device.type == "cpu" and not getattr(wrapped_model, "gradient_as_bucket_view", False):
            # The last step's gradients live through the forward pass, and the trace sees only what is allocated now.
            # A gradient that is a view belongs to a buffer of the project's own, and must stay in it.
            for param in model.parameters():
                if param.grad is not None and not is_view(param.grad):
                    param.grad = param.grad.clone()

    def mark(self, name: str) -> None:
        """Mark `forward` before each forward pass, and `loss` before each backward pass."""
        self.trace.mark(name)
        if self.device.type == "mps":  # the profiler does not see its allocations
            self.marks.append((name, torch.mps.current_allocated_memory()))

    def finish(self) -> dict[str, float]:
        self.trace.stop()
        state = state_bytes(self.model, self.optimizers, self.device)
        figures = {f"memory/{name}_mb": size / MB for name, size in state.items()}
        figures[metrics.PEAK_MB] = self.peak_bytes() / MB
        # A CUDA graph's activations share its pool with gradients and workspaces, and cannot be told from them.
        if (passes := self._activations()) and not graph_pool_bytes(self.device):
            figures[metrics.ACTIVATIONS_MB] = max(passes) / MB
        return figures

    def peak_bytes(self) -> int:
        """For after the trace has stopped."""
        if self.device.type == "cpu":
            return self.resident + self.trace.allocations()[0]
        return device_peak(self.device) or max((held for _, held in self.marks), default=self.resident)

    def _activations(self) -> list[int]:
        """The bytes that each forward pass left for its backward pass."""
        if self.device.type != "mps":
            return self.trace.kept_between("forward", "loss")
        spans = itertools.pairwise(self.marks)
        return [
            max(0, after - before) for (start, before), (end, after) in spans if (start, end) == ("forward", "loss")
        ]
