"""The guard: during the real run, compare settings with the original, and switch off one that differs or fails."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from trainperf._utils import pauses
from trainperf._utils.schedule import CheckSchedule
from trainperf._utils.snapshot_entries import LARGE_ELEMENTS, has_plain_memory
from trainperf._utils.step import Step, contents_of, copy_batch
from trainperf.core.comparison import Original, StepComparison, as_original, describe_failure
from trainperf.errors import RunAgain
from trainperf.records import metrics
from trainperf.techniques.precision import is_strict

if TYPE_CHECKING:
    from trainperf.core.run import Run

T = TypeVar("T")
# Returns what differs, in words, or None.
Check = Callable[[Step, Any], str | None]
_BATCHES_BETWEEN_AGREEMENTS = 50
# A gradient that is so many times the recent ones is checked at once.
_SPIKE = 100
_SHORT = 256
_SECONDS_FOR_ALL_RANKS_TO_FAIL = 20


class Guard:
    """A technique registers its way back with `ledger.on_switch_off`, and how to watch it here.

    A guard that is not `active`, as in a timing trial, runs the `watch` checks once, and lets errors through.
    """

    def __init__(self, run: Run, active: bool) -> None:
        self.run, self.ledger, self.active = run, run.ledger, active
        self.is_periodic = active and run.settings.guard != "none"
        self.agreed: set[str] = set()  # the settings that are off on every rank
        self.check_seconds = 0.0  # what the latest check took
        self._checks: dict[str, Check] = {}
        self._suspects: dict[str, Original] = {}
        self._comparison = StepComparison(run)
        self._schedule, self._batches, self._is_due = CheckSchedule(), 0, False
        self._current: tuple[Step, Any] | None = None
        self._largest_gradients: dict[torch.optim.Optimizer, float] = {}  # of late
        self._sampled: dict[torch.optim.Optimizer, list[torch.Tensor]] = {}  # chosen anew after each check
        self._watches_updates = False
        self._repair_buffers: Callable[[], None] = lambda: None
        self._changes_batch: dict[str, bool] = {}  # by stage: whether the step has changed its batch in place

    def watch(self, key: str, check: Check) -> None:
        """Call `check(step, batch)` before the first training step, and then now and again, on all ranks together."""
        self._checks[key] = check

    def suspect(self, key: str, original: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """If a step fails, see whether it works within `original()`, in which the setting is not in force."""
        self._suspects[key] = Original(original)

    def compare(
        self,
        key: str,
        original: Callable[[], contextlib.AbstractContextManager[Any]],
        original_batch: Callable[[Any], Any] | None = None,
    ) -> None:
        """As `suspect`, and now and again compare the step's loss and gradients with those within `original()`."""
        self._suspects[key] = Original(original, original_batch)
        if not self.run.adapter.is_sharded_by_script:  # what such a model does in a forward pass cannot be taken back
            self._comparison.originals[key] = self._suspects[key]
            run = self.run
            if key == "precision" and self.ledger.applied.precision == "bf16" and run.settings.guard != "none":
                # Reading a gradient makes a GPU wait, so there it is done only for a precision that nobody named.
                is_wanted = run.device.type == "cpu" or is_strict(run.settings)
                self._watches_updates = is_wanted and not run.adapter.is_sharded

    def check_soon(self) -> None:
        """Before the next batch. All ranks must call this."""
        self._is_due = True

    @property
    def watched(self) -> set[str]:
        """The settings that `check` looks at."""
        return {*self._checks, *self._comparison.originals}

    @property
    def wants_another_check(self) -> bool:
        """Whether the latest check has left a doubt, which the next batch is to settle."""
        return self._is_due

    @property
    def has_work(self) -> bool:
        return bool(self._checks or (self.active and self._suspects) or self.run.monitor.on_batch)

    def train(self, step: Step, batch: Any, train_batch: Callable[[Any], T]) -> T:
        """`train_batch` is the framework's whole work on a batch: the forward and backward passes, and the update."""
        for listener in self.run.monitor.on_batch:
            listener(step, batch)
        self._is_due |= self._schedule.is_due() and (self.is_periodic or not self._batches)
        if self._is_due and (not self.run.monitor.is_tracing or not self._batches):
            self.run.monitor.exclude_step()
            self.check(step, batch)
            self._changes_batch = {stage: True for stage, changes in self._changes_batch.items() if changes}
            batch = self._without_settings_that_are_off(batch)
        return self.retrying(step, batch, train_batch)

    def check(self, step: Step, batch: Any) -> None:
        """Switch off each setting that differs from the original on this batch. All ranks must call this."""
        began, self._is_due = pauses.clock(), False
        self._agree(self.ledger.switched_off)  # so that all ranks make the same checks
        if self._watches_updates:
            self._repair_buffers, self._sampled = _buffer_repair(self.run.model), {}
        for key, check in list(self._checks.items()):
            if key not in self.ledger.switched_off:
                reason = check(step, batch)
                self._agree({key: reason} if reason else {})
        if self.is_periodic:
            found = self._comparison.check(step, batch)
            self._is_due |= found is None
            self._agree(found or {})
        self.check_seconds = pauses.clock() - began

    def retrying(self, step: Step, batch: Any, run_batch: Callable[[Any], T]) -> T:
        """Call `run_batch`. If a setting makes it fail, switch that off and call it again."""
        while True:
            # A step may take the labels out of its batch, or scale it in place. Then a second try needs a copy.
            changes_batch = self._changes_batch.get(step.stage)
            given, contents = batch, None
            if self.active and changes_batch is not False:
                with contextlib.suppress(Exception):  # a batch of the project's own class may refuse
                    batch, contents = copy_batch(batch), None if changes_batch else contents_of(batch)
            self._current = (step, batch) if step.stage == "train" else None
            try:
                output = run_batch(given)
                if contents is not None:
                    self._changes_batch[step.stage] = contents_of(given) != contents
                return output
            except torch.OutOfMemoryError:
                raise
            except RunAgain:
                pass
            except Exception as error:
                if not (keys := self._blame(step, batch, error)):
                    raise
                for key in keys:
                    self.ledger.switch_off(key, describe_failure(error))
            finally:
                self._current = None
            batch = self._without_settings_that_are_off(batch)
            self.run.adapter.prepare_retry()
            self.run.monitor.exclude_step()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Stop a step whose gradient bf16 has ruined, as a GradScaler does for fp16. No later check could mend it."""
        # Only what all ranks know may decide, and the gradients are the same on all.
        if not self._watches_updates or "precision" in self.agreed:
            return
        size, largest = self._gradient_size(optimizer), self._largest_gradients.get(optimizer, 0)
        self._largest_gradients[optimizer] = max(size, 0.99 * largest) if math.isfinite(size) else largest
        # If the script itself calls the optimizer, the step is under way, and cannot be replayed.
        current = None if self.run.adapter.manual_optimization else self._current
        may_replay = self.active and current is not None
        if math.isfinite(size) and not (may_replay and size > _SPIKE * largest > 0):
            return
        self._agree(self.ledger.switched_off)
        if current and math.isfinite(size):
            self._agree(self._comparison.check(*current) or {})
        else:
            self._repair_buffers()
            if current and may_replay and not self._comparison.is_finite_as_written(*current):
                self._watches_updates = False  # the script has such gradients anyway, and may deal with them itself
            else:
                self._agree({"precision": "a gradient is not finite"})
        if "precision" in self.agreed:
            self.run.model.zero_grad()
            if current:
                raise RunAgain

    def record_loss(self, loss: torch.Tensor) -> None:
        self._comparison.recent_losses.append(loss)

    def batch_end(self) -> None:
        """Bring the ranks to agree on what is off, and log it. A loader or a failure ends a setting on one rank."""
        self._batches += 1
        if self.run.world.size > 1:
            is_time = self._batches % _BATCHES_BETWEEN_AGREEMENTS == 1 or self.run.adapter.is_last_batch
            if is_time and self.run.settings.changed():
                self._agree(self.ledger.switched_off)
        elif len(self.agreed) < len(self.ledger.switched_off):
            self._agree(self.ledger.switched_off)

    def _gradient_size(self, optimizer: torch.optim.Optimizer) -> float:
        gradients = [weight.grad for weight in self._sampled.get(optimizer, ())]
        if not gradients or gradients[0] is None or gradients[-1] is None:
            self._sampled[optimizer] = _small_weights(optimizer)
            gradients = [weight.grad for weight in self._sampled[optimizer]]
        return sum(map(_size, gradients))

    def _without_settings_that_are_off(self, batch: Any) -> Any:
        for key, original in self._suspects.items():
            if original.batch and key in self.ledger.switched_off:
                batch = original.batch(batch)
        return batch

    def _agree(self, reasons: dict[str, str]) -> None:
        for found in self.run.world.gather(dict(reasons)):
            for key in [key for key in found if key not in self.agreed]:
                self.ledger.switch_off(key, found[key])
                self.agreed.add(key)
                self.run.monitor.log({metrics.switched_off_at(key): self.run.adapter.global_step})

    def _blame(self, step: Step, batch: Any, error: Exception) -> list[str]:
        """The settings without which the error goes away. None if it is the project's own, or does not repeat."""
        suspects = {key: each for key, each in self._suspects.items() if key not in self.ledger.switched_off}
        if not (self.active and suspects and self.run.adapter.can_retry()):
            return []
        # A replay on some ranks alone would meet the others in the wrong collective, and hide the error.
        talks = self.run.world.size > 1 and self._comparison.has_collectives
        if talks and not self.run.world.all_arrive("failed", _SECONDS_FOR_ALL_RANKS_TO_FAIL):
            return []

        def failure(*keys: str) -> type | None:
            try:
                with as_original([suspects[key] for key in keys], batch) as plain:
                    self.run.replay(step, plain, backward=step.stage == "train", frozen_weights=True)
            except Exception as again:
                return type(again)
            return None

        if failure() is not type(error):
            return []
        # The precision comes last, since it is often worth most.
        candidates = [[key] for key in sorted(suspects, key=lambda key: key == "precision")]
        candidates += [list(suspects)] if len(suspects) > 1 else []
        return next((keys for keys in candidates if failure(*keys) is None), [])


def _buffer_repair(model: torch.nn.Module) -> Callable[[], None]:
    """A NaN of a forward pass would stay for good in BatchNorm's statistics, or in a queue of features.

    The result replaces it: in a small buffer by the value that it has now, and in a large one by zero.
    """

    def buffers() -> dict[str, torch.Tensor]:
        return {name: b.data for name, b in model.named_buffers() if b.is_floating_point() and has_plain_memory(b)}

    # For a large buffer that holds infinities on purpose, as a mask does, this is NaN.
    saved = {name: b.clone() if b.numel() <= LARGE_ELEMENTS else b.sum() * 0 for name, b in buffers().items()}

    def repair() -> None:
        for name, buffer in buffers().items():
            if name in saved and saved[name].shape in ((), buffer.shape):
                is_ruined = saved[name].isfinite() & ~buffer.isfinite()
                if is_ruined.any():
                    buffer.copy_(torch.where(is_ruined, saved[name], buffer))

    return repair


def _size(gradient: Any) -> float:
    """A bias is read as it is, which spares three operators in each step."""
    is_short = gradient.dim() == 1 and gradient.numel() <= _SHORT and not gradient.is_sparse
    return sum(map(abs, gradient.tolist())) if is_short else gradient.detach().abs().sum().item()


def _small_weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """A small one with a gradient at either end of the model. A NaN or an explosion spreads to the first layers."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    return [min(end, key=torch.numel) for end in (weights[:3], weights[-3:]) if end]
