"""Trim the batch of each step. Lightning's loop, and every hook, sees the user's own batch."""

import functools
import inspect
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.errors import Unsupported
from trainperf.integrations.lightning.loaders import Loaders
from trainperf.integrations.lightning.trimming.experiment import Experiment
from trainperf.records.notes import NoteKind
from trainperf.techniques.padding import MULTIPLE, Plan, find_masks, kept_lengths, tensors_by_path, trimmed

_KEY = "trim_padding"
_STEPS = {"train": "training_step", "validation": "validation_step", "test": "test_step", "predict": "predict_step"}
# Until a batch has padding to cut, each of the first few is looked at, and then one in so many.
_FIRST_LOOKS, _LOOK_EVERY = 16, 32
# A loss may gain a term with an epoch. The experiment costs a step or two, so short epochs share one.
_BATCHES_BETWEEN_EXPERIMENTS = 100
# Each length gets a CUDA graph and cuDNN's trials of its own.
_MOST_LENGTHS = 16


@dataclass
class _Stream:
    """What is known of one loader's batches."""

    plan: Plan | None = None
    paths: frozenset[Any] = frozenset()  # of the tensors in the batch that the plan was found on
    given_up: bool = False
    batches: int = 0
    tried_at: int = 0
    round: tuple[int, int] | None = None


class Trimmer:
    def __init__(self, loaders: Loaders) -> None:
        self.loaders, self.trainer, self.ledger = loaders, loaders.trainer, loaders.ledger
        self._streams: dict[tuple[Any, ...], _Stream] = defaultdict(_Stream)
        # An evaluation adds to the ledger of the fit before it.
        follows_fit = self.trainer.state.fn != "fit" and self.trainer.trainperf.monitor.steps > 0
        self._has_trimmed = follows_fit and self.ledger.applied.trim_padding
        self._loader_index = 0

    def cover_evaluation(self, undo: ExitStack) -> None:
        for stage in ("validation", "test", "predict"):
            self._cover(undo, stage)

        @wrap(undo, self.trainer.strategy, "batch_to_device")
        def move(original: Any, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
            self._loader_index = dataloader_idx  # a step is told it only if it asks
            return original(batch, device, dataloader_idx)

    def cover_training(self, undo: ExitStack) -> None:
        if self.trainer.lightning_module.automatic_optimization:
            self._cover(undo, "train")
        else:
            self._leave("train", "it steps the optimizer itself, and so cannot be run as an experiment")

    def _cover(self, undo: ExitStack, stage: str) -> None:
        if "dataloader_iter" in inspect.signature(getattr(self.trainer.lightning_module, _STEPS[stage])).parameters:
            self._leave(stage, "it fetches its own batches")
            return
        wrap(undo, self.trainer.strategy, _STEPS[stage])(functools.partial(self._step, stage))

    def _step(self, stage: str, original: Any, batch: Any, *args: Any) -> Any:
        stream = self._streams[stage, self._loader_index]
        # A round is an epoch of training, or one pass over an evaluation loader.
        this_round = self.trainer.current_epoch, 0 if stage == "train" else self.trainer.global_step
        is_first, stream.round = this_round != stream.round, this_round
        if self._is_time_to_try(stage, stream, is_first):
            self._try(stage, stream, batch, args)
        stream.batches += 1
        if stream.plan and tensors_by_path(batch).keys() == stream.paths:
            kept = kept_lengths(batch, stream.plan, MULTIPLE)
            batch = trimmed(batch, stream.plan, self._coarser(kept)) if kept else batch
        return original(batch, *args)

    def _coarser(self, kept: dict[int, int]) -> dict[int, int]:
        ran = self.ledger.applied
        if ran.compile == "none" and not ran.cudnn_benchmark:
            return kept
        units = {length: MULTIPLE * -(-length // (MULTIPLE * _MOST_LENGTHS)) for length in kept}
        return {length: min(length, -(-kept[length] // unit) * unit) for length, unit in units.items()}

    def _is_time_to_try(self, stage: str, stream: _Stream, is_first: bool) -> bool:
        """The same on all ranks. In evaluation they may have unequal numbers of batches."""
        if stream.given_up:
            return False
        if stream.plan:
            return stage == "train" and is_first and stream.batches - stream.tried_at >= _BATCHES_BETWEEN_EXPERIMENTS
        if stage != "train" and self.trainer.world_size > 1:
            return is_first
        return stream.batches < _FIRST_LOOKS or stream.batches % _LOOK_EVERY == 0

    def _try(self, stage: str, stream: _Stream, batch: Any, args: tuple[Any, ...]) -> None:
        step = getattr(self.trainer.lightning_module, _STEPS[stage])  # not through DDP, which would expect a backward
        outcome = Experiment(self.loaders, stage, lambda samples: step(samples, *args)).on(batch)
        stream.tried_at = stream.batches
        if outcome.plan:
            stream.plan, stream.paths = outcome.plan, frozenset(tensors_by_path(batch))
            self._has_trimmed = True
            self.ledger.resume(_KEY)
            if outcome.changed_figure:
                text = f"{outcome.changed_figure} counts the padding, so trim_padding changes it, but not the training."
                self.ledger.note(NoteKind.OTHER, text)
        elif outcome.problem:
            self._give_up(stage, stream, outcome.problem)
        elif outcome.failure:
            # If the fault is the step's own or another setting's, the real step now raises it.
            stream.plan, stream.given_up = None, True
            self._leave(stage, f"run as an experiment, {outcome.failure}")
        elif not self._has_trimmed:
            self.ledger.skip(_KEY, _why_nothing_is_cut(batch))

    def _give_up(self, stage: str, stream: _Stream, problem: str) -> None:
        """Refuse at the start. Later on, a long training is worth more than the gain."""
        if stage == "train" and not stream.plan and stream.batches < _FIRST_LOOKS:
            raise Unsupported(
                f"trim_padding=true cannot be used, since training_step reads its padding: without it, {problem}. "
                "Mask the padding in the model and the loss, or use trim_padding=false."
            )
        stream.plan, stream.given_up = None, True
        self._leave(stage, f"without the padding, {problem}")

    def _leave(self, stage: str, reason: str) -> None:
        self.ledger.note(NoteKind.OTHER, f"trim_padding leaves the batches of {_STEPS[stage]} whole: {reason}.")
        if not self._has_trimmed:
            self.ledger.skip(_KEY, f"{_STEPS[stage]} cannot be trimmed: {reason}")


def _why_nothing_is_cut(batch: Any) -> str:
    masks = find_masks(batch)
    if not masks:
        return "the batches have no attention mask that ends in padding"
    if any(not mask.real[..., 0].all() for mask in masks):
        return "the padding is on the left, where a cut would move each token's position"
    return f"the batches do not end in {MULTIPLE} columns that are padding in every row"
