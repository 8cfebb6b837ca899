"""The order in which techniques are applied. A new one is a line in one of the first three functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from trainperf.errors import Unsupported
from trainperf.measure.trace import StepTrace
from trainperf.records.applied import Ledger
from trainperf.records.rules import is_sharded
from trainperf.techniques.added_ranks import seed_ranks_differently, sync_late_weights
from trainperf.techniques.allocator import pooled_allocator
from trainperf.techniques.attention import any_kernel, attention, explain_missing_kernel
from trainperf.techniques.blocks import find_blocks
from trainperf.techniques.cache_frozen import cache_frozen
from trainperf.techniques.channels_last import apply_channels_last, explain_broken_view
from trainperf.techniques.checkpointing import apply_checkpointing, found_no_cheap_operator
from trainperf.techniques.compile import apply_compile, explain_overwritten_output, records_graphs
from trainperf.techniques.convolution import convolution
from trainperf.techniques.cudnn_benchmark import apply_cudnn_benchmark
from trainperf.techniques.fsdp import allow_unused_weights, fsdp
from trainperf.techniques.fused_optimizer import apply_fused_optimizer
from trainperf.techniques.lazy_logits import lazy_logits
from trainperf.techniques.matmul import matmul
from trainperf.techniques.micro_batches.step import split_step
from trainperf.techniques.precision import apply_precision
from trainperf.techniques.tensor_parallel import tensor_parallel
from trainperf.techniques.threads import threads
from trainperf.techniques.trim_padding.wrapper import trim_padding

if TYPE_CHECKING:
    from trainperf.core.run import Run

# What torch says when /dev/shm is full: as it reserves a batch, as it writes one, and as a worker dies of it.
_OUT_OF_SHARED_MEMORY = ("unable to allocate shared memory", "unable to write to file </torch_", "out of shared memory")


def apply_to_model(run: Run) -> None:
    """`run.apply` calls a technique if its setting asks for it. `apply_*` can also override the project's choice."""
    settings, model, device = run.settings, run.model, run.device
    blocks, mesh = find_blocks(model, run.blocks), run.adapter.device_mesh()
    run.apply("threads", threads, settings.threads)
    run.ledger.record(threads=torch.get_num_threads())
    run.apply("allocator", pooled_allocator, device)
    run.apply("matmul", matmul, run)
    run.apply("convolution", convolution, run)
    run.apply("attention", attention, settings.attention, device)
    if run.ledger.applied.attention != "auto":
        run.guard.compare("attention", any_kernel)
    apply_channels_last(run)
    apply_precision(run)
    apply_cudnn_benchmark(run)
    if mesh is not None:
        run.apply("tensor_parallel", tensor_parallel, model, mesh["tensor"])
    apply_checkpointing(run, blocks)
    apply_compile(run, blocks)
    if mesh is not None and run.world.ranks > 1:
        fsdp(model, blocks, mesh["data"], run.adapter.step_methods.values())
    sync_late_weights(run)
    run.apply("trim_padding", trim_padding, run)
    run.apply("cache_frozen", cache_frozen, run)
    run.apply("lazy_logits", lazy_logits, run)


def apply_to_optimizers(run: Run, optimizers: list[torch.optim.Optimizer]) -> None:
    apply_fused_optimizer(run, optimizers)


def apply_to_step(run: Run) -> None:
    """For techniques that need the training loader."""
    if run.world.overrides_ranks:
        seed_ranks_differently(run.world.rank)
    if run.adapter.is_sharded and run.world.ranks > 1:
        allow_unused_weights(run)
    apply_micro_batches(run)


def apply_micro_batches(run: Run) -> None:
    if run.loaders.uses_micro_batches or run.world.overrides_ranks:
        split_step(run)


def record_what_ran(ledger: Ledger, trace: StepTrace, model: nn.Module) -> None:
    """Some settings turn out to have no effect only once a step has run."""
    if ledger.applied.checkpointing == "ops" and found_no_cheap_operator(model):
        ledger.skip("checkpointing", "the blocks keep no result that a cheap operator could recompute; try full")
    if ledger.asked.compile != "none" and ledger.applied.compile != "none" and not trace.ran_compiled_code():
        ledger.skip("compile", "the step calls neither the module's forward nor that of a child")
    # The compiler decomposes the math kernel, and a CUDA graph replays kernels without their operators.
    mode, kernels = ledger.applied.compile, trace.attention_kernels()
    is_hidden = records_graphs(mode, trace.device) or (mode != "none" and ledger.applied.attention == "math")
    if len(kernels) == 1:
        ledger.record(attention=kernels.pop())
    elif not kernels and ledger.applied.attention != "auto" and not is_hidden:
        ledger.skip("attention", "the model does not call scaled_dot_product_attention")


def explain_error(error: RuntimeError, ledger: Ledger) -> Unsupported | None:
    """Name the setting behind an error of torch's, if there is one."""
    asked, precision = ledger.asked, ledger.applied.precision
    if any(sign in str(error) for sign in _OUT_OF_SHARED_MEMORY):
        return Unsupported(
            "The loader's workers ran out of shared memory. Enlarge /dev/shm (in Docker, --shm-size=8g), "
            "or use workers=0 or a smaller prefetch."
        )
    if asked.channels_last and (explained := explain_broken_view(error)):
        return explained
    if asked.compile != "none" and (explained := explain_overwritten_output(error, asked.compile)):
        return explained
    if asked.precision != "fp32" and "could not create a primitive" in str(error):
        cause = str(error).partition(". ")[0]
        return Unsupported(f"precision={precision}: this CPU has no kernel for the model ({cause}). Use fp32.")
    if is_sharded(asked) and "mixed torch.Tensor and DTensor" in str(error):
        return Unsupported(
            "Sharded and plain weights were mixed, as when a hook keeps an averaged copy. Use strategy=ddp."
        )
    return explain_missing_kernel(error, asked.attention) if asked.attention != "auto" else None
