"""Trim the batch of each step. The framework's loop, and every hook, sees the user's own batch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainperf._utils.step import Step
from trainperf.errors import Unsupported
from trainperf.records.notes import NoteKind
from trainperf.techniques.trim_padding.experiment import PaddingExperiment
from trainperf.techniques.trim_padding.masks import MULTIPLE, Plan, find_masks, kept_lengths, tensors_by_path, trimmed

if TYPE_CHECKING:
    from trainperf.core.run import Run

_KEY = "trim_padding"
# Until a batch has padding to cut, each of the first few is tried, and then one in so many.
_FIRST_TRIES, _TRY_EVERY = 16, 32
# A loss may gain a term with an epoch. The experiment costs a step or two, so short epochs share one.
_BATCHES_BETWEEN_EXPERIMENTS = 100
# Each length gets its own CUDA graph and its own cuDNN autotuning.
_MAX_LENGTHS = 16


def trim_padding(run: Run) -> None:
    run.step_wrappers.append(_Trimmer(run).step)


@dataclass
class _LoaderState:
    """What is known of one loader's batches."""

    plan: Plan | None = None
    paths: frozenset[Any] = frozenset()  # of the tensors in the batch that the plan was found on
    disabled: bool = False
    batches: int = 0
    tried_at: int = 0
    epoch: tuple[int, int] | None = None  # for an evaluation loader, with the training step at which it is read


class _Trimmer:
    def __init__(self, run: Run) -> None:
        self.run, self.ledger = run, run.ledger
        self._loaders: dict[tuple[str, int], _LoaderState] = defaultdict(_LoaderState)
        # An evaluation adds to the ledger of the fit before it.
        follows_fit = not run.adapter.is_training and run.monitor.steps > 0
        self._has_trimmed = follows_fit and self.ledger.applied.trim_padding

    def step(self, step: Step, batch: Any) -> Any:
        state = self._loaders[step.stage, step.loader_index]
        epoch = self.run.adapter.epoch, 0 if step.stage == "train" else self.run.monitor.steps
        is_first, state.epoch = epoch != state.epoch, epoch
        if self._is_time_to_try(step.stage, state, is_first):
            self._try(step, state, batch)
        state.batches += 1
        if state.plan and tensors_by_path(batch).keys() == state.paths:
            kept = kept_lengths(batch, state.plan, MULTIPLE)
            batch = trimmed(batch, state.plan, self._bucketed(kept)) if kept else batch
        return step.forward(batch)

    def _bucketed(self, kept: dict[int, int]) -> dict[int, int]:
        applied = self.ledger.applied
        if applied.compile == "none" and not applied.cudnn_benchmark:
            return kept
        units = {length: MULTIPLE * -(-length // (MULTIPLE * _MAX_LENGTHS)) for length in kept}
        return {length: min(length, -(-kept[length] // unit) * unit) for length, unit in units.items()}

    def _is_time_to_try(self, stage: str, state: _LoaderState, is_first: bool) -> bool:
        """The answer is the same on all ranks, although in evaluation they may have unequal numbers of batches."""
        if state.disabled:
            return False
        if state.plan:
            return stage == "train" and is_first and state.batches - state.tried_at >= _BATCHES_BETWEEN_EXPERIMENTS
        if stage != "train" and self.run.world.size > 1:
            return is_first
        return state.batches < _FIRST_TRIES or state.batches % _TRY_EVERY == 0

    def _try(self, step: Step, state: _LoaderState, batch: Any) -> None:
        method = self.run.adapter.step_methods.get(step.stage, "the step")
        if reason := self.run.adapter.why_no_replay(step.stage):
            return self._disable(state, method, reason)
        outcome, state.tried_at = PaddingExperiment(self.run, step).on(batch), state.batches
        if outcome.plan:
            state.plan, state.paths, self._has_trimmed = outcome.plan, frozenset(tensors_by_path(batch)), True
            self.ledger.resume(_KEY)
            if outcome.changed_figure:
                text = f"{outcome.changed_figure} counts the padding, so trim_padding changes it, but not the training."
                self.ledger.note(NoteKind.OTHER, text)
        elif outcome.problem:
            # Refuse at the start. Later, only stop trimming, so that the training is not lost.
            if step.stage == "train" and not state.plan and state.batches < _FIRST_TRIES:
                raise Unsupported(
                    f"trim_padding=true cannot be used, since {method} reads its padding: without it, "
                    f"{outcome.problem}. Mask the padding in the model and the loss, or use trim_padding=false."
                )
            self._disable(state, method, f"without the padding, {outcome.problem}")
        elif outcome.failure:  # if the fault is the step's own or another setting's, the real step now raises it
            self._disable(state, method, f"run as an experiment, {outcome.failure}")
        elif not self._has_trimmed:
            self.ledger.skip(_KEY, _why_nothing_is_cut(batch))

    def _disable(self, state: _LoaderState, method: str, reason: str) -> None:
        state.plan, state.disabled = None, True
        self.ledger.note(NoteKind.OTHER, f"trim_padding leaves the batches of {method} whole: {reason}.")
        if not self._has_trimmed:
            self.ledger.skip(_KEY, f"{method} cannot be trimmed: {reason}")


def _why_nothing_is_cut(batch: Any) -> str:
    masks = find_masks(batch)
    if not masks:
        return "the batches have no attention mask that ends in padding"
    if any(not mask.real[..., 0].all() for mask in masks):
        return "the padding is on the left, where a cut would move each token's position"
    return f"the batches do not end in {MULTIPLE} columns that are padding in every row"
