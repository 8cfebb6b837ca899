"""One untimed optimizer step that shows the memory in use, and what really ran."""

import itertools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainperf._utils.torch_internals import is_view
from trainperf._utils.tree import tensors_in
from trainperf.measure import clock
from trainperf.measure.memory import MB, device_peak, graph_pool_bytes, state_bytes, tensor_bytes
from trainperf.measure.trace import StepTrace
from trainperf.records import metrics
from trainperf.records.applied import Ledger
from trainperf.techniques.checkpointing import found_no_cheap_operator
from trainperf.techniques.compile import records_graphs


class Probe:
    """On a CPU, resident memory cannot show what tensors hold, so the allocator's events are added up instead."""

    def __init__(self, trainer: Any, batch: object) -> None:
        self.trainer, self.device = trainer, trainer.strategy.root_device
        module, wrapper = trainer.lightning_module, trainer.strategy.model
        state = state_bytes(module, trainer.optimizers, self.device)
        self.resident = state["weights"] + state["optimizer"] + tensor_bytes(tensors_in(batch), self.device)
        self.marks: list[tuple[str, int]] = []
        self.trace = StepTrace(self.device)
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)  # cuDNN's and the compiler's trials take what is free
        if isinstance(wrapper, DistributedDataParallel):
            self.resident += tensor_bytes((p for p in module.parameters() if p.requires_grad), self.device)
        if self.device.type == "cpu" and not getattr(wrapper, "gradient_as_bucket_view", False):
            # The last step's gradients live through the forward pass, and the trace sees only what is allocated now.
            # A gradient that is a view belongs to a buffer of the project's own, and must stay in it.
            for param in module.parameters():
                if param.grad is not None and not is_view(param.grad):
                    param.grad = param.grad.clone()

    def mark(self, name: str) -> None:
        """Mark `forward` before each forward pass, and `loss` before each backward pass."""
        self.trace.mark(name)
        if self.device.type == "mps":  # the profiler does not see its allocations
            self.marks.append((name, torch.mps.current_allocated_memory()))

    def finish(self) -> dict[str, float]:
        self.trace.stop()
        state = state_bytes(self.trainer.lightning_module, self.trainer.optimizers, self.device)
        figures = {f"memory/{name}_mb": size / MB for name, size in state.items()}
        figures[metrics.PEAK_MB] = self._peak() / MB
        # A graph's activations share its pool with gradients and workspaces, and cannot be told from them.
        if (passes := self._activations()) and not graph_pool_bytes(self.device):
            figures[metrics.ACTIVATIONS_MB] = max(passes) / MB
        if self.trainer.world_size > 1 and not clock.has_queue(self.device):
            figures[metrics.COMM_WAIT] = self.trace.communication_share()
        return figures

    def _peak(self) -> int:
        if self.device.type == "cpu":
            return self.resident + self.trace.allocations()[0]
        return device_peak(self.device) or max((held for _, held in self.marks), default=0)

    def _activations(self) -> list[int]:
        """The bytes that each forward pass left for its backward pass."""
        if self.device.type != "mps":
            return self.trace.kept_between("forward", "loss")
        spans = itertools.pairwise(self.marks)
        return [
            max(0, after - before) for (start, before), (end, after) in spans if (start, end) == ("forward", "loss")
        ]


def note_what_ran(ledger: Ledger, trace: StepTrace, module: torch.nn.Module) -> None:
    if ledger.applied.checkpointing == "ops" and found_no_cheap_operator(module):
        ledger.skip("checkpointing", "the blocks keep no result that a cheap operator could give again; try full")
    kernels = trace.attention_kernels()
    if ledger.asked.compile != "none" and ledger.applied.compile != "none" and not trace.ran_compiled_code():
        ledger.skip("compile", "the step calls neither the module's forward nor that of a child")
    # The compiler takes the plain kernel apart, and a CUDA graph replays kernels without their operators.
    mode = ledger.applied.compile
    is_hidden = records_graphs(mode, trace.device) or (mode != "none" and ledger.applied.attention == "math")
    if len(kernels) == 1:
        ledger.record(attention=kernels.pop())
    elif not kernels and ledger.applied.attention != "auto" and not is_hidden:
        ledger.skip("attention", "the model does not call scaled_dot_product_attention")
