"""Replay part of a batch under the run's settings and as the script wrote it, and find the setting that differs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import statistics
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trainperf._utils import torch_internals
from trainperf._utils.checked_indices import CheckedIndices
from trainperf._utils.no_randomness import SameRandomness
from trainperf._utils.offload import save_on_host
from trainperf._utils.side_effects import CannotReplay
from trainperf._utils.source import is_installed
from trainperf._utils.step import Step
from trainperf._utils.tree import children, with_children
from trainperf.core.replay import StepResult
from trainperf.core.tolerance import (
    Noise,
    Tolerance,
    difference,
    gradient_noise,
    gross_difference,
    needs_noise,
    overflow,
)
from trainperf.errors import describe_error
from trainperf.measure.batches import count_samples
from trainperf.measure.memory import is_out_of_memory
from trainperf.measure.sketch import total_norm
from trainperf.records.notes import NoteKind
from trainperf.techniques.allocator import poisoned_host_memory
from trainperf.techniques.micro_batches.slicing import slice_by_shape
from trainperf.techniques.precision import is_strict

if TYPE_CHECKING:
    from trainperf.core.run import Run

Pair = tuple[StepResult, StepResult]  # under the settings, and the original's
_RECENT_LOSSES = 16
# A batch may give no verdict, as when it has no labels. So many more are tried before the schedule goes on.
_MAX_EXTRA_CHECKS = 4


class Original(NamedTuple):
    """How to take one setting out of force for a replay."""

    context: Callable[[], contextlib.AbstractContextManager[Any]]
    batch: Callable[[Any], Any] | None = None  # gives the batch as it would have come


@contextlib.contextmanager
def as_original(originals: Iterable[Original], batch: Any) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        for original in originals:
            stack.enter_context(original.context())
            batch = original.batch(batch) if original.batch else batch
        yield batch


def describe_failure(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not is_installed(frame.filename)]
    place = f" in {own[-1].filename}, line {own[-1].lineno}," if own else ""
    return f"the step fails{place} with {describe_error(error)}"


class _Failed(Exception):
    """A replay failed on some rank."""

    def __init__(self, reason: str, kind: type | None) -> None:
        super().__init__(reason)
        self.is_out_of_memory, self.is_final = kind is torch.OutOfMemoryError, kind is CannotReplay


class StepComparison:
    """Half a batch in fp32 needs the memory of a whole one in 16 bits, and the other half shows the noise.

    All ranks make the same replays, since a step may hold collectives, and so they share each decision.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.originals: dict[str, Original] = {}
        self.recent_losses: deque[torch.Tensor] = deque(maxlen=_RECENT_LOSSES)
        self._gradient_noise = 0.0  # as a share of the gradient, when it was last measured
        self._needs_whole_batch = self._was_different = False
        self._divisor, self._share = 2, 0.5  # of the samples in a forward pass; and of the batch, as it came out
        self._extra_checks = 0
        self.has_collectives = False  # whether a replay of the step has talked to other ranks
        self._is_first, self._poisons = True, run.device.type == "cpu"

    def check(self, step: Step, batch: Any) -> dict[str, str] | None:
        """The settings to switch off, each with the reason. None asks for another check on the next batch."""
        if not (keys := self._keys()):
            return {}
        is_first, self._is_first = self._is_first, False
        if is_first and any(map(torch.nn.parameter.is_lazy, self.run.model.parameters())):
            return None  # the real step must be the one that draws their weights
        try:
            found = self._check(step, batch, keys)
        except _Failed as failure:
            self._divisor *= 2 if failure.is_out_of_memory else 1
            is_hopeless = failure.is_final or self._extra_checks == _MAX_EXTRA_CHECKS
            reason = str(failure) if failure.is_final else f"in a replay {failure}"
            found = self._give_up(keys, reason) if is_hopeless else None
        self._extra_checks = self._extra_checks + 1 if found is None else 0
        if self._extra_checks > _MAX_EXTRA_CHECKS:
            found, self._extra_checks, self._was_different = {}, 0, False
        return found

    def is_finite_as_written(self, step: Step, batch: Any) -> bool:
        """False if the script's own gradient on this batch is not finite."""
        try:
            parts, first = self._reference(step, batch, keys := self._keys())
            results = [first, *(self._replay(step, part, keys) for part in parts[1:])]
        except _Failed:
            return True
        return self._on_all_ranks(all(math.isfinite(total_norm(result.gradients)) for result in results))

    def _keys(self) -> list[str]:
        """The precision is blamed last: a faulty kernel often needs a layout too, which is worth less."""
        return sorted(self.originals.keys() - self.run.ledger.switched_off.keys(), key=lambda k: (k == "precision", k))

    def _check(self, step: Step, batch: Any, keys: list[str]) -> dict[str, str] | None:
        parts, reference = self._reference(step, batch, keys)
        if not self._on_all_ranks(reference.loss is not None and math.isfinite(total_norm(reference.gradients))):
            self._poisons = False  # the script itself may read memory that it never wrote
            return None
        second_reference = functools.cache(lambda: self._replay(step, parts[1], keys))

        def differs(off: list[str]) -> tuple[str | None, bool]:
            """With the settings `off` taken out: what differs from the original, and whether it is beyond doubt."""
            pairs: list[Pair] = []
            try:
                pairs.append((self._replay(step, parts[0], off), reference))
            except _Failed as failure:
                if failure.is_out_of_memory:
                    raise
                return str(failure), True

            def add_second_part() -> None:
                if len(pairs) < len(parts):
                    pairs.append((self._replay(step, parts[1], off), second_reference()))
                    self._gradient_noise = gradient_noise(reference, second_reference(), self._share)

            if reason := self._from_any_rank(overflow(*pairs[0])):
                return reason, True
            if self._from_any_rank(gross := gross_difference(*pairs[0])):
                add_second_part()
                is_repeated = pairs[-1][1].loss is not None and (overflow(*pairs[-1]) or gross_difference(*pairs[-1]))
                if reason := self._from_any_rank(is_repeated and gross):
                    return reason, len(pairs) > 1
            if (tolerance := self._tolerance([key for key in keys if key not in off])) is None:
                return None, True
            if self._from_any_rank(needs_noise(*pairs[0], self._noise(parts), tolerance)):
                add_second_part()
            noise = self._noise(parts)
            return self._from_any_rank(difference(pairs, noise, tolerance)), tolerance is Tolerance.EXACT

        reason, is_certain = differs([])
        if not reason:
            return None if self._was_different else {}
        if not (is_certain or self._was_different):  # one batch may be unlucky, so one of the next must differ too
            self._was_different, self._extra_checks = True, 0
            return None
        self._was_different = False
        culprit = next((key for key in keys if len(keys) == 1 or not differs([key])[0]), None)
        return dict.fromkeys([culprit] if culprit else keys, reason)

    def _reference(self, step: Step, batch: Any, keys: list[str]) -> tuple[list[Any], StepResult]:
        """The parts of the batch to replay, and the original's result on the first."""
        run, samples = self.run, self.run.share.samples
        if self._from_any_rank(isinstance(batch, Iterator)):
            raise _Failed("the step fetches its own batches", CannotReplay)
        if self._on_all_ranks(bool(parts := [] if self._needs_whole_batch else self._parts(batch, samples))):
            try:
                return parts, self._replay(step, parts[0], keys)
            except _Failed as failure:
                if failure.is_out_of_memory or failure.is_final or run.loaders.uses_micro_batches:
                    raise
                self._needs_whole_batch = True  # as when the step has its batch size built in
        self._share = 1.0
        return [batch], self._replay(step, batch, keys)

    def _parts(self, batch: Any, samples: int) -> list[Any]:
        """Two parts of equal size, or none if the batch cannot be cut. Their share of it is recorded."""
        if self.run.adapter.has_several_loaders and (members := children(batch)):
            cut = {key: self._halves(member, count_samples(member)) for key, member in members.items()}
            cut = {key: parts for key, parts in cut.items() if parts}
            return [with_children(batch, {key: cut[key][i] for key in cut}) for i in (0, 1)] if cut else []
        return self._halves(batch, samples)

    def _halves(self, batch: Any, samples: int) -> list[Any]:
        size = min(samples, self.run.loaders.micro_batch_size or samples) // self._divisor or min(1, samples // 2)
        parts = [slice_by_shape(batch, samples, (start, start + size)) for start in (0, size)] if size else [batch]
        if parts[0] is batch:  # as a batch of graphs
            return []
        self._share = size / samples
        return parts

    def _replay(self, step: Step, samples: Any, off: list[str]) -> StepResult:
        run, result, failure = self.run, StepResult(), None
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # another batch size would compile again
            if run.device.type != "cpu":
                stack.enter_context(save_on_host() if self._share == 1 else CheckedIndices())
            if self._poisons and "precision" in self.originals:
                stack.enter_context(poisoned_host_memory())
            if self._share != 1 and torch.backends.cudnn.benchmark:  # timing a new shape takes all the free memory
                torch.backends.cudnn.benchmark = False
                stack.callback(setattr, torch.backends.cudnn, "benchmark", True)
            samples = stack.enter_context(as_original([self.originals[key] for key in off], samples))
            replay = functools.partial(run.replay, step, samples, copy_on_write=True)
            collectives = torch_internals.collectives_made()
            try:
                result = replay(within=SameRandomness(), loss_scale=(scale := run.adapter.loss_scale))
                self.has_collectives |= torch_internals.collectives_made() != collectives
                self.has_collectives |= any(options.get("sync_dist") for options in result.logged.values())
                # The scaler would skip such a step, and go on with a lower scale.
                while scale > 1 and self._from_any_rank(not math.isfinite(total_norm(result.gradients))):
                    result = replay(within=SameRandomness(), loss_scale=(scale := max(1, scale / 256)))
            except Exception as error:
                kind: type | None = CannotReplay if isinstance(error, CannotReplay) else None
                kind = torch.OutOfMemoryError if is_out_of_memory(error) else kind  # cuBLAS raises a plain error
                failure = str(error) if kind is CannotReplay else describe_failure(error), kind
        if failure := self._from_any_rank(failure):
            raise _Failed(*failure)
        result.output = None
        if result.loss is None and result.gradients:  # the step has set them itself
            result.loss = 0.0
        return result

    def _tolerance(self, keys: list[str]) -> Tolerance | None:
        """None where only a gross difference counts."""
        if "precision" in keys and not is_strict(self.run.settings):
            return None
        is_rounded = self.run.ledger.applied.precision != "fp32" or self.run.device.type != "cpu"  # cuDNN uses TF32
        return Tolerance.ROUNDED if is_rounded else Tolerance.EXACT

    def _noise(self, parts: list[Any]) -> Noise:
        losses = torch.stack(list(self.recent_losses)).tolist() if len(self.recent_losses) > 4 else []
        changes = list(filter(math.isfinite, (abs(after - before) for before, after in itertools.pairwise(losses))))
        # Where it cannot be measured, a batch's gradient is taken to be all noise, as it is for most of a training.
        gradient = self._gradient_noise if len(parts) > 1 else 1.0
        return Noise(statistics.median(changes) if changes else None, gradient, self._share)

    def _give_up(self, keys: list[str], reason: str) -> dict[str, str]:
        self.originals.clear()
        if "precision" in keys and is_strict(self.run.settings):
            return {"precision": f"it cannot be checked, since {reason}"}
        text = f"The guard does not check {' and '.join(keys)}, since {reason}."
        self.run.ledger.note(NoteKind.NOT_MEASURED, text)
        return {}

    def _from_any_rank(self, finding: Any) -> Any:
        return next(filter(None, self.run.world.gather(finding)), None)

    def _on_all_ranks(self, holds: bool) -> bool:
        return all(self.run.world.gather(holds))
