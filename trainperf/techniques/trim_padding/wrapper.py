"""Wrap the modules that may be given padded sequences, and tell the ledger what comes of their calls."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainperf._utils import torch_internals
from trainperf._utils.intercept import Depth, intercept
from trainperf._utils.patch import Undo, override, undo_all, undoing
from trainperf._utils.step import Step
from trainperf.errors import NoEffect
from trainperf.records.notes import NoteKind
from trainperf.techniques.blocks import find_blocks
from trainperf.techniques.trim_padding.deferred import keep_old_weights
from trainperf.techniques.trim_padding.lazy import Origin, holds_lazy, read
from trainperf.techniques.trim_padding.masks import Arguments
from trainperf.techniques.trim_padding.module import TrimmedModule

if TYPE_CHECKING:
    from trainperf.core.run import Run

KEY = "trim_padding"
_SEQUENCE_LAYERS = (nn.Embedding, nn.MultiheadAttention, nn.RNNBase)
_NO_MASK = "no module is called with sequences and their padding mask"
_TOO_LITTLE = "the batches have too little padding for a model of this size"
# A real run does not tell its user that before so many calls, since the next batch may have more.
_PATIENCE = 8


def trim_padding(run: Run) -> Undo:
    model, compiled = run.model, run.ledger.applied.compile
    if run.adapter.is_sharded or run.adapter.is_sharded_by_script:
        raise NoEffect("the weights are sharded, so every rank must call each layer equally often")
    if compiled not in ("none", "blocks"):
        raise NoEffect("the model is compiled as a whole; compile=blocks allows both")
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise NoEffect("DataParallel copies the model in each call")
    if not any(isinstance(module, _SEQUENCE_LAYERS) or _takes_mask(module) for module in model.modules()):
        raise NoEffect(_NO_MASK)
    trimmer = Trimmer(run)
    blocks = set(find_blocks(model, run.blocks) if compiled == "blocks" else ())
    places = _places("", model, set(), any(map(_is_stack, model.modules())))
    run.undo.enter_context(register_optimizer_step_post_hook(trimmer.count_update))
    run.undo.callback(keep_old_weights())
    run.undo.callback(trimmer.close)
    run.step_wrappers.insert(0, trimmer)
    run.guard.suspect(KEY, trimmer.paused)
    return undo_all(
        undo
        for name, module, is_trimmed in places
        if not blocks or not blocks.isdisjoint(list(module.modules())[1:])
        for undo in _wrap(trimmer, name or type(module).__name__, module, is_trimmed)
    )


def _places(
    name: str, module: nn.Module, seen: set[nn.Module], has_stacks: bool
) -> Iterator[tuple[str, nn.Module, bool]]:
    """The modules to wrap, and whether each may be trimmed. The others only show their masks to those inside them.

    As little of the project's own code as possible runs in groups, since only an experiment can vouch for that.
    """
    if module in seen:
        return
    seen.add(module)
    inner = list(module.modules())[1:]
    holds_stack = any(map(_is_stack, inner))
    has_weights = (bool(inner) or _takes_mask(module)) and next(module.parameters(), None) is not None
    is_called = has_weights and type(module).forward is not nn.Module.forward
    if is_called and _is_stack(module) and not holds_stack:
        yield name, module, True
        return
    if is_called and (holds_stack or not has_stacks or _takes_mask(module)):
        yield name, module, not holds_stack
    for key, child in module.named_children():
        yield from _places(f"{name}.{key}" if name else key, child, seen, has_stacks)


def _is_stack(module: nn.Module) -> bool:
    """An encoder or a decoder of torch's, or a Hugging Face model."""
    is_hugging_face = any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
    return is_hugging_face or isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder)


def _takes_mask(module: nn.Module) -> bool:
    return any("mask" in name for name in _parameters(type(module).forward))


@functools.lru_cache(maxsize=1024)
def _parameters(function: Any) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return ()


class Trimmer:
    """What the wrapped modules of one run share."""

    sees_micro_batches = True

    def __init__(self, run: Run) -> None:
        self.run, self.ledger = run, run.ledger
        self.paused, self.stage, self.updates = Depth(), "", 0
        self.enclosing: list[Arguments] = []  # of the step and the calls that are under way
        self.origins: weakref.WeakSet[Origin] = weakref.WeakSet()
        # An evaluation adds to the ledger of the fit before it.
        follows_fit = not run.adapter.is_training and run.monitor.steps > 0
        self._saving: set[Any] = {"the fit"} if follows_fit and KEY not in self.ledger.no_effect else set()
        self._reason, self._is_reason_firm = _NO_MASK, False
        self._tokens = self._positions = 0
        self._patience = _PATIENCE if run.guard.active else 0

    def __call__(self, step: Step, batch: Any) -> Any:
        """As a step wrapper, it shows the batch's masks to modules that are given none."""
        earlier = set(self.origins)
        with undoing(override(self, "stage", step.stage)), self.within(Arguments(batch)):
            output = step.forward(batch)
        if self.origins and holds_lazy(output):
            return read(output, "the step's caller") if self.run.adapter.uses_output(step.stage) else output
        # What the step has kept is likely to be read, and would hold a copy of the weights until then.
        if any(origin.values for origin in set(self.origins) - earlier):
            gc.collect()
            for origin in set(self.origins) - earlier:
                origin.keep()
        return output

    @contextlib.contextmanager
    def within(self, arguments: Arguments) -> Iterator[None]:
        self.enclosing.append(arguments)
        try:
            yield
        finally:
            self.enclosing.pop()
            if not self.enclosing:
                self._report()

    def count_update(self, *_: Any) -> None:
        self.updates += 1

    def saves(self, user: Any, tokens: int, positions: int) -> None:
        self._saving.add(user)
        self._tokens, self._positions = self._tokens + tokens, self._positions + positions
        self.ledger.waste[KEY] = f"{1 - self._tokens / self._positions:.0%} of the tokens are padding"

    def finds_little(self) -> None:
        if not self._is_reason_firm:
            self._reason, self._patience = _TOO_LITTLE, self._patience - 1

    def stops(self, user: Any, reason: str, for_good: bool) -> None:
        """A note is due if the ledger has said, or goes on saying, that the setting is in force."""
        was_saving, self._reason, self._is_reason_firm = user in self._saving, reason, True
        self._saving.discard(user)
        if for_good and (was_saving or self._saving):
            self.ledger.note(NoteKind.OTHER, f"trim_padding steps aside, since {reason}.")
        if not self.enclosing:
            self._report()

    def close(self) -> None:
        if self._reason == _TOO_LITTLE:
            self._patience = 0
            self._report()

    def _report(self) -> None:
        if KEY in self.ledger.switched_off or (self._reason == _TOO_LITTLE and self._patience > 0):
            return
        if self._saving and KEY in self.ledger.no_effect:
            self.ledger.resume(KEY)
        elif not self._saving and self.ledger.no_effect.get(KEY) != self._reason:
            self.ledger.skip(KEY, self._reason)
            self.ledger.waste.pop(KEY, None)


def _wrap(trimmer: Trimmer, name: str, module: nn.Module, is_trimmed: bool) -> list[Undo]:
    parameters = _parameters(type(module).forward)[1:]
    trimmed = TrimmedModule(trimmer, name, module, "position_ids" in parameters) if is_trimmed else None

    def handle(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names: list[Any] = [*parameters[: len(args)], *range(len(parameters), len(args))]
        if trimmer.paused or not kwargs.keys().isdisjoint(names) or torch_internals.in_function_transform():
            return original(*args, **kwargs)

        def forward(given: dict[Any, Any]) -> Any:
            return original(*(given[name] for name in names), **{k: v for k, v in given.items() if k not in names})

        with trimmer.within(arguments := Arguments(dict(zip(names, args, strict=True)) | kwargs)):
            return trimmed.call(forward, arguments) if trimmed else original(*args, **kwargs)

    return [intercept(module, handle), *([trimmed.close] if trimmed else [])]
