"""Recompute each block's activations in the backward pass instead of keeping them."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainperf._utils import torch_internals
from trainperf._utils.patch import Undo, override, override_until_replaced, undo_all
from trainperf._utils.step import Step
from trainperf.errors import NoEffect, RunAgain, Unsupported
from trainperf.records.notes import NoteKind
from trainperf.settings import CHECKPOINTING_COUNTS
from trainperf.techniques.blocks import NO_BLOCKS
from trainperf.techniques.checkpointing_full import BlockHistory, Report, recomputing_forward
from trainperf.techniques.checkpointing_ops import OperatorRecomputation, keep_costly_results
from trainperf.techniques.micro_batches.slicing import slice_by_shape

if TYPE_CHECKING:
    from trainperf.core.run import Run

_KEY = "checkpointing"
# The switches of Hugging Face's models, and of timm's.
_SWITCHES = ("gradient_checkpointing", "grad_checkpointing")


def apply_checkpointing(run: Run, blocks: list[nn.Module]) -> None:
    model, asked = run.model, run.settings.checkpointing
    if "checkpointing" in run.settings.given():
        run.undo.callback(_unwrap_blocks(model))
    mode = run.ledger.applied.checkpointing if asked == "auto" else asked

    fallback = _RecomputeFallback(run)

    def wrap_blocks() -> Undo | None:
        if mode == "none" or (mode == "auto" and blocks):  # it stays unsettled where there is no backward pass
            return None
        return checkpointing(model, blocks, mode, fallback.report)

    own = "full" if is_checkpointed(model) else "none"
    run.apply("checkpointing", wrap_blocks, own=own, switch_off=lambda: no_checkpointing(model))
    if _states(model):
        run.guard.suspect(_KEY, functools.partial(_suspended, model))
        if fallback.may_skip and any(isinstance(state, BlockHistory) for state in _states(model)):
            run.guard.watch(_KEY, fallback.try_first)


class _RecomputeFallback:
    """What becomes of a run in which a block cannot be recomputed. That shows only in a backward pass."""

    def __init__(self, run: Run) -> None:
        self.run, self.may_skip = run, run.ledger.skips_failures or run.settings.guard == "strict"
        self._is_trying = False

    def try_first(self, step: Step, batch: Any) -> None:
        """In a replay of a few samples, so that no real gradient is wrong."""
        run, samples = self.run, self.run.share.samples
        if run.monitor.steps or any(map(nn.parameter.is_lazy, run.model.parameters())):
            return
        few = slice_by_shape(batch, samples, (0, min(samples, 2, run.loaders.micro_batch_size or 2)))
        self._is_trying = True
        # If the step fails on so few samples, the real one will tell.
        with contextlib.suppress(Exception), torch.compiler.set_stance("force_eager"):
            run.replay(step, few, copy_on_write=True)
        self._is_trying = False

    def report(self, problem: str, is_first: bool) -> None:
        run = self.run
        if _KEY in run.ledger.switched_off:
            return
        if is_first and not run.monitor.steps and not self.may_skip:
            raise Unsupported(f"checkpointing {problem}. Leave it out of blocks=, or use checkpointing=none.")
        run.ledger.switch_off(_KEY, f"it {problem}")
        if self._is_trying:
            return
        # Gradients that add up over several batches, or that were applied already, could not be taken back.
        adapter = run.adapter
        if run.guard.active and run.world.size == 1 and not (adapter.may_accumulate or adapter.manual_optimization):
            raise RunAgain
        run.ledger.note(
            NoteKind.DIFFERENT_TRAINING, "One step's gradient may be wrong, since checkpointing failed in it."
        )


def block_modes(value: str, blocks: int) -> list[str]:
    """`none`, `ops` or `full` for each block. The first blocks go first, since their activations are held longest."""
    if counts := CHECKPOINTING_COUNTS.fullmatch(value):
        return (["full"] * int(counts[1]) + ["ops"] * int(counts[2]) + ["none"] * blocks)[:blocks]
    if value == "selective":
        return ["none" if position % 2 else "full" for position in range(blocks)]
    return [value] * blocks


def modes_by_memory(blocks: int) -> list[str]:
    """Values of the setting, from the least memory to the least recomputation. `ops` saves the most for its time."""
    if not torch_internals.SHOWS_PACKED_TENSORS:
        return ["full", *(f"{count}full+0ops" for count in range(blocks - 1, 0, -1)), "none"]
    in_full = [f"{count}full+{blocks - count}ops" for count in range(blocks - 1, 0, -1)]
    cheap = [f"0full+{count}ops" for count in range(blocks - 1, 0, -1)]
    return ["full", *in_full, "ops", *cheap, "none"]


def checkpointing(model: nn.Module, blocks: list[nn.Module], mode: str, report: Report) -> Undo:
    if not blocks:
        raise NoEffect(NO_BLOCKS)
    covered = {inner for module, _ in _switched_on(model) for inner in module.modules()}
    modes = dict(zip(blocks, block_modes(mode, len(blocks)), strict=True))
    if set(modes.values()) == {"none"}:
        raise NoEffect("it names no block")
    if "ops" in modes.values() and not torch_internals.SHOWS_PACKED_TENSORS:
        raise Unsupported(f"checkpointing={mode} needs torch 2.8 or later. Use selective or full.")
    chosen = [block for block in blocks if modes[block] != "none" and block not in covered]
    if not chosen:
        raise NoEffect("the project checkpoints its blocks already")
    names = {module: name for name, module in model.named_modules()}

    def changes(block: nn.Module) -> Iterator[Undo]:
        """No wrapper module, so parameter names stay. A partial, unlike a closure, follows a deep copy of the block."""
        state = OperatorRecomputation(block) if modes[block] == "ops" else BlockHistory(names[block], report)
        function: Any = _forward_by_operator if modes[block] == "ops" else recomputing_forward
        wrapper = functools.partial(function, block, vars(block).get("forward"), state)
        yield override_until_replaced(block, "forward", wrapper)
        yield functools.partial(setattr, state, "disabled", True)  # the project may have wrapped our wrapper

    return undo_all(undo for block in chosen for undo in changes(block))


def is_checkpointed(model: nn.Module) -> bool:
    """Whether the project has switched on its model's own checkpointing."""
    return bool(_switched_on(model))


def found_no_cheap_operator(model: nn.Module) -> bool:
    """Whether blocks have run under `ops`, outside compiled code, and have kept all that they would have without it."""
    ran = [each for each in _states(model) if isinstance(each, OperatorRecomputation) and each.calls]
    return bool(ran) and not any(each.has_saved for each in ran)


def _states(model: nn.Module) -> list[BlockHistory | OperatorRecomputation]:
    arguments = (argument for layer in model.modules() for argument in getattr(vars(layer).get("forward"), "args", ()))
    return [each for each in arguments if isinstance(each, BlockHistory | OperatorRecomputation)]


@contextlib.contextmanager
def _suspended(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for state in _states(model):
            undo.callback(override(state, "disabled", True))
        yield


def no_checkpointing(model: nn.Module) -> Undo:
    return undo_all([override(module, switch, False) for module, switch in _switched_on(model)])


def _unwrap_blocks(model: nn.Module) -> Undo:
    """Switch off what `checkpointing` has been applied to the model before, as by `optimize` or an outer run."""
    wrappers: list[Any] = [vars(module).get("forward") for module in model.modules()]
    ours = [
        each.args for each in wrappers if getattr(each, "func", None) in (recomputing_forward, _forward_by_operator)
    ]
    return undo_all(
        override(block, "forward", original or types.MethodType(type(block).forward, block))
        for block, original, _ in ours
    )


def _switched_on(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(module, switch) for module in model.modules() for switch in _SWITCHES if vars(module).get(switch) is True]


def _forward_by_operator(
    block: nn.Module,
    original: Callable[..., Any] | None,
    state: OperatorRecomputation,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def forward(*args: Any) -> Any:
        return original(*args, **kwargs) if original else type(block).forward(block, *args, **kwargs)

    def compiled(*args: Any) -> Any:
        # If the compiler falls back to eager, our hooks hide everything from the checkpoint around this function.
        return forward(*args) if torch.compiler.is_compiling() else _with_saved_tensor_hooks(forward, state, args)

    if state.disabled or not torch.is_grad_enabled():
        return forward(*args)
    if torch.compiler.is_compiling():
        return checkpoint(compiled, *args, use_reentrant=False, context_fn=keep_costly_results)
    # The project's own hooks, such as those of `save_on_cpu` or `checkpoint`, must go on seeing each tensor.
    if torch_internals.has_saved_tensor_hooks() or torch_internals.in_function_transform():
        return forward(*args)
    return _with_saved_tensor_hooks(forward, state, args)


@torch_internals.never_compiled
def _with_saved_tensor_hooks(forward: Callable[..., Any], state: OperatorRecomputation, args: Any) -> Any:
    with state.hooks():
        return forward(*args)
