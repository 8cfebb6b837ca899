"""Trim the batch of each step. The framework's loop, and every hook, sees the user's own batch."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainperf._utils.step import Step
from trainperf.errors import Unsupported
from trainperf.records.notes import NoteKind
from trainperf.techniques.loss_watch import LossWatch
from trainperf.techniques.trim_padding.experiment import Largest, PaddingExperiment
from trainperf.techniques.trim_padding.masks import MULTIPLE, Plan, find_masks, kept_lengths, tensors_by_path, trimmed

if TYPE_CHECKING:
    from trainperf.core.run import Run

_KEY = "trim_padding"
# Until a batch has padding to cut, each of the first few is tried, and then one in so many.
_FIRST_TRIES, _TRY_EVERY = 16, 32
# Each length gets its own CUDA graph and its own cuDNN autotuning.
_MAX_LENGTHS = 16


def trim_padding(run: Run) -> None:
    trimmer = _Trimmer(run)
    run.step_wrappers.append(trimmer.step)
    run.shorten_batch = trimmer.shorten
    run.ledger.on_switch_off(_KEY, trimmer.stop)
    run.guard.watch(_KEY, trimmer.check)


@dataclass
class _TrimState:
    """What is known of one loader's batches."""

    plan: Plan | None = None
    paths: frozenset[Any] = frozenset()  # of the tensors in the batch that the plan was found on
    largest: Largest = field(default_factory=Largest)
    disabled: bool = False
    batches: int = 0
    read_at: int | None = None  # the training step at which an evaluation loader was last read


class _Trimmer:
    def __init__(self, run: Run) -> None:
        self.run, self.ledger = run, run.ledger
        self._loaders: dict[tuple[str, int], _TrimState] = defaultdict(_TrimState)
        # An evaluation adds to the ledger of the fit before it.
        follows_fit = not run.adapter.is_training and run.monitor.steps > 0
        self._has_trimmed = follows_fit and self.ledger.applied.trim_padding
        self._watch, self._is_off = LossWatch(run, _KEY), False

    def stop(self) -> None:
        self._is_off = True

    def step(self, step: Step, batch: Any) -> Any:
        state = self._state_of(step)
        if not (self._is_off or state.disabled) and self._is_time_to_try(step.stage, state):
            self._try(step, state, batch)
        state.batches += 1
        if self._is_off or not state.plan:
            return step.forward(batch)
        kept = self._kept(state, batch)

        def forward(whole: Any) -> Any:
            plan = None if self._is_off else state.plan
            return step.forward(trimmed(whole, plan, kept) if plan and kept else whole)

        if step.stage != "train":
            return forward(batch)
        self._watch.matters, check = bool(kept), functools.partial(self._try, step, state, all_samples=True)
        return self._watch.step(batch, forward, check, original=step.forward if kept else None)

    def check(self, step: Step, batch: Any) -> None:
        """For the guard. It finds what the loss's graph does not show."""
        if (state := self._state_of(step)).plan:
            self._try(step, state, batch)

    def shorten(self, batch: Any) -> Any:
        """A training batch, or a part of one, as the step would be given it."""
        state = self._loaders["train", 0]
        return trimmed(batch, state.plan, kept) if (kept := self._kept(state, batch)) and state.plan else batch

    def _kept(self, state: _TrimState, batch: Any) -> dict[int, int]:
        if self._is_off or not state.plan or tensors_by_path(batch).keys() != state.paths:
            return {}
        return self._bucketed(kept_lengths(batch, state.plan, MULTIPLE))

    def _state_of(self, step: Step) -> _TrimState:
        return self._loaders[step.stage, 0 if step.stage == "train" else step.loader_index]

    def _bucketed(self, kept: dict[int, int]) -> dict[int, int]:
        applied = self.ledger.applied
        if applied.compile == "none" and not applied.cudnn_benchmark:
            return kept
        units = {length: MULTIPLE * -(-length // (MULTIPLE * _MAX_LENGTHS)) for length in kept}
        return {length: min(length, -(-kept[length] // unit) * unit) for length, unit in units.items()}

    def _is_time_to_try(self, stage: str, state: _TrimState) -> bool:
        """The answer is the same on all ranks, although in evaluation they may have unequal numbers of batches."""
        if stage != "train":
            is_first, state.read_at = state.read_at != self.run.monitor.steps, self.run.monitor.steps
            if is_first or self.run.world.size > 1:
                return is_first
        return not state.plan and (state.batches < _FIRST_TRIES or state.batches % _TRY_EVERY == 0)

    def _try(self, step: Step, state: _TrimState, batch: Any, all_samples: bool = False) -> bool:
        """Whether the step was found to ignore its padding."""
        method = self.run.adapter.step_methods.get(step.stage, "the step")
        if reason := self.run.adapter.why_no_replay(step.stage):
            self._disable(state, method, reason)
            return False
        known = state.plan if all(self.run.world.gather(tensors_by_path(batch).keys() == state.paths)) else None
        outcome = PaddingExperiment(self.run, step, state.largest, known).on(batch, all_samples)
        if outcome.plan:
            state.plan, state.paths, self._has_trimmed = outcome.plan, frozenset(tensors_by_path(batch)), True
            self._watch.add_state(outcome.state if step.stage == "train" else ())
            self.ledger.resume(_KEY)
            if outcome.changed_figure:
                text = f"{outcome.changed_figure} counts the padding, so trim_padding changes it, but not the training."
                self.ledger.note(NoteKind.OTHER, text)
        elif outcome.problem and step.stage == "train":
            problem = f"{method} reads its padding: without it, {outcome.problem}"
            if not (state.batches or self.ledger.skips_failures or self.run.settings.guard == "strict"):
                raise Unsupported(
                    f"trim_padding=true cannot be used, since {problem}. "
                    "Mask the padding in the model and the loss, or use trim_padding=false."
                )
            self.ledger.resume(_KEY)  # so that the note names the value that was asked for
            self.ledger.switch_off(_KEY, problem)
        elif outcome.problem:
            self._disable(state, method, f"without the padding, {outcome.problem}")
        elif outcome.failure:  # if the fault is the step's own or another setting's, the real step now raises it
            self._disable(state, method, f"run as an experiment, {outcome.failure}")
        elif not self._has_trimmed:
            self.ledger.skip(_KEY, _why_nothing_is_cut(batch))
        return bool(outcome.plan)

    def _disable(self, state: _TrimState, method: str, reason: str) -> None:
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
