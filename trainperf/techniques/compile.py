"""torch.compile, in place, so that parameter names stay."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.patch import Undo, override_until_replaced, undo_all
from trainperf._utils.step import Step
from trainperf._utils.torch_internals import COMPILED_CALL, compile_mode_of, uncompiled_call
from trainperf.errors import Unsupported, describe_error
from trainperf.records.notes import NoteKind
from trainperf.techniques.blocks import parts
from trainperf.techniques.compile_blocks import compile_blocks

if TYPE_CHECKING:
    from trainperf.core.run import Run

# The modes that record CUDA graphs, each with the nearest that does not.
WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def apply_compile(run: Run, blocks: list[nn.Module]) -> None:
    model, mode = run.model, run.settings.compile
    if records_graphs(mode, run.device) and (reason := why_no_graphs(run)):
        run.ledger.note(NoteKind.OTHER, f"compile={mode} runs without CUDA graphs, since {reason}.")
        run.ledger.record(compile=(mode := WITHOUT_GRAPHS[mode]))
    if mode == "blocks":
        run.apply("compile", compile_blocks, blocks, own=compile_mode(model))
    else:
        # A language model often computes its own loss, and compiled code would hide the count of valid tokens.
        counts_tokens = run.loaders.may_split and any(isinstance(layer, nn.Embedding) for layer in model.modules())
        targets = (blocks or parts(model)) if run.adapter.is_sharded or counts_tokens else None
        run.apply("compile", compile_model, model, mode, targets, own=compile_mode(model))
    if mode != "none" and "compile" not in run.ledger.no_effect:
        # Until the run ends, since a call that fails to compile goes on to the functions that it calls.
        run.undo.callback(compile_carefully(functools.partial(run.ledger.switch_off, "compile")))
        run.guard.suspect("compile", functools.partial(torch.compiler.set_stance, "force_eager"))
        run.step_wrappers.append(_eager_under_global_hooks)
    if run.settings.given().get("compile") == "none":  # also for functions outside the model, which we cannot see
        run.undo.callback(no_compiling())
    if records_graphs(mode, run.device):
        run.step_wrappers.append(_mark_step_begin)


def why_no_graphs(run: Run) -> str | None:
    """A CUDA graph overwrites its last gradients at each pass: https://github.com/pytorch/pytorch/issues/169545"""
    if run.adapter.is_sharded:
        return "the weights are sharded"
    if not run.adapter.is_training:
        return None
    if run.adapter.manual_optimization:
        return "under manual optimization the module may keep gradients from one pass to the next"
    if run.loaders.may_split:
        return "the batch is split into micro-batches or over added ranks"
    return "gradients are accumulated" if run.adapter.may_accumulate else None


def _eager_under_global_hooks(step: Step, batch: Any) -> Any:
    """Compiled code does not always notice a hook that is registered for all modules at once."""
    with torch.compiler.set_stance("force_eager") if torch_internals.has_global_hooks() else nullcontext():
        return step.forward(batch)


def _mark_step_begin(step: Step, batch: Any) -> Any:
    # Without a backward pass torch takes each compiled call for a new batch, and so one block would overwrite
    # the output of the block before it: https://github.com/pytorch/pytorch/issues/160281
    torch.compiler.cudagraph_mark_step_begin()
    return step.forward(batch)


def compile_model(model: nn.Module, mode: str, blocks: list[nn.Module] | None = None) -> Undo:
    """Compile `blocks` if given. Otherwise the model, and its parts for steps that call them directly."""
    targets = blocks or [model, *parts(model)]
    calls = {target: torch.compile(uncompiled_call(target), mode=mode) for target in targets}
    return undo_all(override_until_replaced(target, COMPILED_CALL, call) for target, call in calls.items())


def compile_carefully(on_failure: Callable[[str], object]) -> Undo:
    """Compiled code follows later changes to the model. What fails to compile runs as it is, and the reason is told."""

    def report(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or not record.exc_info or (error := record.exc_info[1]) is None:
            return True
        on_failure(f"torch.compile failed with {describe_error(getattr(error, 'inner_exception', error))}")
        return False  # in place of pages of the compiler's own traceback

    stack, logger = ExitStack(), logging.getLogger(torch_internals.COMPILE_FAILURE_LOGGER)
    for config, option, value in torch_internals.careful_compiler_options():
        if hasattr(config, option):
            stack.callback(setattr, config, option, getattr(config, option))
            setattr(config, option, value)
    logger.filters.insert(0, report)  # ahead of one that an earlier `optimize` has left
    stack.callback(logger.removeFilter, report)
    # Failures are logged as warnings, so a project that shows only errors would hide them.
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
    return stack.close


def records_graphs(mode: str, device: torch.device) -> bool:
    return mode in WITHOUT_GRAPHS and device.type == "cuda"


def explain_overwritten_output(error: BaseException, mode: str) -> Unsupported | None:
    if "output of CUDAGraphs that has been overwritten" not in str(error):
        return None
    return Unsupported(
        f"compile={mode} replays CUDA graphs, which overwrite a tensor that the module keeps from one batch to the "
        "next. Clone that tensor, or use compile=default."
    )


def compile_mode(model: nn.Module) -> str:
    """The mode in which the project compiled the model, a part of it or one of their methods; `none` if it did not."""
    modules = list(model.modules())
    classes = dict.fromkeys(base for module in modules for base in type(module).__mro__)
    functions = (value for holder in (*modules, *classes) for value in vars(holder).values())
    return next(filter(None, map(compile_mode_of, functions)), "none")


def no_compiling() -> Undo:
    """Run all that the project compiled, or will compile, as it is written. Modules and their names stay."""
    stack = ExitStack()
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    return stack.close


def stop_compiling() -> None:
    """From now on, run what would need compiling again, such as a short last batch, as it is. For short trials."""
    torch.compiler.set_stance("eager_on_recompile")
