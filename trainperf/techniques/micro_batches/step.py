"""Run a training step one micro-batch at a time. The framework's loop, and every hook, sees the user's own batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from trainperf._utils import torch_internals
from trainperf._utils.rng import preserve_rng
from trainperf._utils.snapshot import Snapshot
from trainperf._utils.step import Step, copy_batch, loss_of
from trainperf.data.batching import micro_spans
from trainperf.errors import Unsupported, describe_error
from trainperf.records.notes import NoteKind
from trainperf.techniques.loss_watch import LossWatch
from trainperf.techniques.micro_batches.experiment import find_rules
from trainperf.techniques.micro_batches.outputs import OutputMerger, StepOutput
from trainperf.techniques.micro_batches.rules import LossRules, merge_rules
from trainperf.techniques.micro_batches.slicing import BatchSlicer
from trainperf.techniques.micro_batches.terms import Number, Reduction, ScalarValues, Term, read_terms
from trainperf.techniques.micro_batches.weights import LossWeights

if TYPE_CHECKING:
    from trainperf.core.run import Run

# The sets of samples in the first experiment. A few samples may have no targets, or agree by chance.
_FIRST_ATTEMPTS = 4
_KEY = "micro_batch_size"


def split_step(run: Run) -> None:
    try:
        run.adapter.check_splitting(run.loaders.uses_micro_batches)
    except Unsupported as error:
        if not (run.loaders.uses_micro_batches and _may_step_aside(run)):
            raise
        run.ledger.switch_off(_KEY, describe_error(error).partition(". ")[0])
        return split_step(run) if run.world.overrides_ranks else None
    splitter = _StepSplitter(run)
    inner = sum(getattr(each, "sees_micro_batches", False) for each in run.step_wrappers)
    run.step_wrappers.insert(inner, splitter.step)
    if run.loaders.uses_micro_batches:
        run.ledger.on_switch_off(_KEY, lambda: None)  # the loaders then give no micro-batch size
    if run.adapter.manual_optimization:
        run.around_backward = splitter.around_manual_backward
    else:
        run.calls_zero_grad = True
        # Added ranks need the checks even once micro-batches are off.
        run.guard.watch("devices" if run.world.overrides_ranks else _KEY, splitter.check)
        run.after_backward.append(splitter.after_backward)


def _may_step_aside(run: Run) -> bool:
    """Whether micro-batches that cannot work from the start are left out. Otherwise the run is refused."""
    return run.ledger.skips_failures or run.settings.guard == "strict"


class _MicroBatch(NamedTuple):
    make: Callable[[], Any]
    samples: int  # 0 for a dummy, which only keeps this rank in step with the others


class _NewTerms(Exception):
    """A micro-batch's loss has a term that no experiment has seen."""


class _StepSplitter:
    def __init__(self, run: Run) -> None:
        self.run, self.model, self.world = run, run.model, run.world
        self.slicer, self.rules = BatchSlicer(run.adapter.transfer), LossRules()
        self.watch = LossWatch(run, _KEY)
        self._steps, self._has_checked = 0, False
        self._epoch_of_failed_check: int | None = None
        self._batch_norms = _batch_norms(self.model)
        self._reason_to_stop: str | None = None  # this rank's, until the others know it
        self._signatures: set[tuple[str, ...]] = set()  # of the losses that have had an experiment of their own
        self._position = 0  # of the micro-batch that is running
        self._has_gradients = False  # from this batch
        self._late_factor: Number | None = None
        # A sharded model's gradients are out of reach until its last backward pass.
        self._is_sharded = run.adapter.is_sharded or run.adapter.is_sharded_by_script

    def step(self, step: Step, batch: Any) -> Any:
        run = self.run
        if step.stage != "train":
            return step.forward(batch)
        if not run.share.total and self._is_splitting:
            if self.world.overrides_ranks:
                raise Unsupported(f"A {type(batch).__name__} cannot be split, since its number of samples is unknown.")
            self._cannot_cut(f"the number of samples in a {type(batch).__name__} is unknown")
        self._note_batch_norm()
        if run.around_backward:
            return step.forward(batch)
        # A batch that cannot be sliced comes with the samples for an experiment only at an epoch's start.
        if not self._has_checked or self._epoch_of_failed_check not in (None, run.adapter.epoch):
            self.check(step, batch)
        if not self._is_splitting:
            return self._whole(step, batch)
        split, check = functools.partial(self._split, step), functools.partial(self._check_new_loss, step)
        original = None if self.world.overrides_ranks else functools.partial(self._after_failure, step)
        self.watch.matters = run.share.samples > (
            1 if self.world.overrides_ranks else run.loaders.micro_batch_size or 1
        )
        output = self.watch.step(batch, split, check, original)
        self._steps += 1
        return output

    def check(self, step: Step, batch: Any) -> None:
        """On all ranks together. The guard calls it, for what the loss's graph does not show."""
        if self._is_splitting:
            self._check(step, batch, 1 if self.rules.reductions else _FIRST_ATTEMPTS)

    @property
    def _is_splitting(self) -> bool:
        return self.run.loaders.uses_micro_batches or self.world.overrides_ranks

    def _check(self, step: Step, batch: Any, attempts: int) -> bool:
        self._has_checked, self._batch_norms = True, _batch_norms(self.model)
        self._note_batch_norm()
        is_found = self._experiment(step, batch, range(attempts))
        self._epoch_of_failed_check = None if is_found else self.run.adapter.epoch
        self._stop_together()
        return is_found

    def _check_new_loss(self, step: Step, batch: Any) -> bool:
        is_found = self._check(step, batch, _FIRST_ATTEMPTS)
        if is_found or all(self.world.gather(self.slicer.can_slice)):
            return is_found
        if any(self.world.gather(self.watch.has_new_terms)):
            text = "The loss has changed, and is taken to be reduced as before until the next epoch"
            self._changes_training(NoteKind.UNCERTAIN, text)
            self._stop_together()
        return True  # it would fail again in each step of this epoch

    def _whole(self, step: Step, batch: Any) -> Any:
        output = step.forward(batch)
        if step.zero_grad:
            step.zero_grad()
        return output

    def _after_failure(self, step: Step, batch: Any) -> Any:
        output, self._late_factor = self._whole(step, batch), None
        if self._has_gradients and not step.zero_grad:  # they are mixed with those of earlier batches
            self.run.ledger.note(NoteKind.DIFFERENT_TRAINING, "In one step, a part of a batch counted twice.")
        return output

    def _split(self, step: Step, batch: Any) -> Any:
        run, accumulated, self._has_gradients = self.run, self._snapshot(self.rules.accumulated), False
        while True:
            micro_batches = self._micro_batches(batch)
            if not self._is_splitting:
                return self._whole(step, batch)
            weights = LossWeights(self.world, run.device, self.rules, run.share)
            try:
                if len(micro_batches) > 1 and self.rules.counted and not self._can_rescale(step):
                    weights.set_totals(self._count_ahead(step, micro_batches, weights))
                return self._run(step, micro_batches, weights)
            except _NewTerms:
                pass  # the micro-batch's activations are freed only outside this block
            if accumulated:  # the step begins again
                accumulated.restore()
            self._experiment(step, batch, range(max(0, self._position - 1), self._position + 1))

    def after_backward(self) -> None:
        if self._late_factor is not None:
            _scale_gradients(self.model, self._late_factor)
            self._late_factor = None

    @contextlib.contextmanager
    def around_manual_backward(self, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        """Such a step moves the weights itself, so it cannot be replayed. The loss is judged by its graph alone."""
        weights = LossWeights(self.world, self.run.device, self.rules, self.run.share)
        with weights.hooks:
            if loss.numel() == 1 and loss.grad_fn is not None:
                loss, terms = read_terms(loss, None)
                self._note_unknown(terms)
                weights.add(terms, loss, self.run.share.samples, left=0, late=False)
            yield loss

    def _run(self, step: Step, micro_batches: list[_MicroBatch], weights: LossWeights) -> Any:
        """Runs every backward pass but the last, which the framework runs, with its hooks, on the returned loss."""
        is_split = len(micro_batches) > 1
        per_call = self._snapshot(self.rules.per_call) if is_split else None
        outputs = [StepOutput(each.samples) for each in micro_batches]
        for number, (micro_batch, output) in enumerate(zip(micro_batches, outputs, strict=True)):
            self._position, left = number, len(micro_batches) - 1 - number
            with step.no_sync() if left else contextlib.nullcontext():
                self.run.monitor.before_forward()
                loss, terms = self._forward(step.forward, micro_batch.make(), output, captures_logs=is_split)
                if is_split and (not number or step.zero_grad) and self._needs_experiment(terms):
                    if per_call:
                        per_call.restore()
                    raise _NewTerms
                self._note_unknown(terms)
                if not number and step.zero_grad:
                    step.zero_grad()
                factor = weights.add(terms, loss, micro_batch.samples, left, late=self._is_sharded)
                if self._is_sharded:
                    self._late_factor = factor
                elif factor is not None:
                    _scale_gradients(self.model, factor)
                if loss is not None and left:
                    self.run.monitor.before_backward()
                    step.backward(loss)
                    self._has_gradients = True
                if left and per_call:
                    per_call.restore()
        return self._merged(loss, weights, [output for output in outputs if output.samples] or outputs, is_split)

    def _forward(
        self, forward: Callable[[Any], Any], batch: Any, output: StepOutput, captures_logs: bool
    ) -> tuple[torch.Tensor | None, list[Term]]:
        scalars = ScalarValues() if self.rules.by_term else None
        logs = self.run.adapter.capture_logs(output.logged) if captures_logs else contextlib.nullcontext()
        with logs, scalars or contextlib.nullcontext():
            output.returned = forward(batch)
        if (loss := loss_of(output.returned)) is None or not loss.requires_grad:
            return None, []
        return read_terms(loss, scalars.values if scalars else None)

    def _merged(
        self, last_loss: torch.Tensor | None, weights: LossWeights, outputs: list[StepOutput], is_split: bool
    ) -> Any:
        """The output of the whole batch. Its loss has the value of the whole, and the graph of the last micro-batch."""
        value, last = weights.loss_value(), outputs[-1].returned
        if value is not None and weights.ranks > 1 and isinstance(self.run.optimizers[0], torch.optim.LBFGS):
            dist.all_reduce(value := value / self.world.size)  # it decides by the value, and the ranks must agree
        merger = OutputMerger(outputs, value, self.rules.summed, self.rules.losses)
        merger.log(self.run.adapter.log)
        if value is None:
            return last
        loss = value.clone().requires_grad_() if last_loss is None else last_loss
        loss.data.copy_(value)
        if not any(isinstance(output.returned, Mapping) for output in outputs):
            return loss
        return {**(merger.extras() if is_split else last), "loss": loss}

    def _micro_batches(self, batch: Any) -> list[_MicroBatch]:
        share, limit = self.run.share, self.run.loaders.micro_batch_size
        size = max(1, share.samples)
        info, spans = self.run.loaders.batch_info, micro_spans(size, limit)
        if not self.slicer.can_cut(batch, info, size, spans):
            self._cannot_cut(f"a batch of {size} samples, a {type(batch).__name__}, cannot be cut into micro-batches")
            spans = [(0, size)]
        cut = functools.partial(self.slicer.cut, batch, info, size)
        micro_batches = [
            _MicroBatch(functools.partial(cut, span), min(share.samples, span[1] - span[0])) for span in spans
        ]
        if self.world.overrides_ranks:  # the ranks must pass through their collectives together
            most = len(micro_spans(-(-share.total // self.world.ranks), limit))
            micro_batches[:0] = [_MicroBatch(micro_batches[0].make, 0)] * (most - len(micro_batches))
        return micro_batches

    def _snapshot(self, names: set[str]) -> Snapshot | None:
        return Snapshot(self.model, frozen_weights=True, only=names) if names else None

    def _can_rescale(self, step: Step) -> bool:
        """With one count, its total need not be known ahead: the gradients are corrected once it is."""
        ranks_differ = self.world.size > 1 and not self.world.overrides_ranks
        return not self.rules.by_term and step.zero_grad is not None and not (self._is_sharded and ranks_differ)

    def _count_ahead(self, step: Step, micro_batches: list[_MicroBatch], weights: LossWeights) -> torch.Tensor:
        """Terms with different counts share one gradient, so an extra forward pass must find their totals first."""
        counts, per_call = [], self._snapshot(self.rules.per_call)
        with ExitStack() as undo:  # lighter than a replay, since this may run in every step
            undo.callback(Snapshot(self.model).restore)
            undo.enter_context(preserve_rng(self.run.device))
            undo.enter_context(self.run.adapter.mute_loggers())
            for self._position, (make, samples) in enumerate(micro_batches):
                with self.run.autocast():
                    terms = self._forward(step.function, copy_batch(make()), StepOutput(samples), True)[1]
                if per_call:
                    per_call.restore()
                if self._needs_experiment(terms):
                    raise _NewTerms
                counts.append(weights.counts(terms, samples))
                del terms  # and with them, the micro-batch's activations
        return torch.stack(counts).sum(0)

    def _experiment(self, step: Step, batch: Any, attempts: range) -> bool:
        if not (found := find_rules(self.run, self.slicer, step, batch, attempts, self.rules.largest_loss)):
            return False
        self.rules = merge_rules([found, self.rules]) if self.rules.reductions else found
        self.watch.add_state(self.rules.per_call | self.rules.accumulated)
        if self.rules.problem:
            text = f"Splitting the batch changes the training: {self.rules.problem}"
            self._changes_training(NoteKind.DIFFERENT_TRAINING, text)
        return True

    def _changes_training(self, kind: NoteKind, text: str) -> None:
        """Whoever asks for micro-batches by name gets them, with a note. Added ranks cannot be taken away."""
        steps_aside = self.run.settings.guard == "strict" and self.run.loaders.uses_micro_batches
        if steps_aside:
            self._stop(text if text.startswith("BatchNorm") else text[0].lower() + text[1:])
        else:
            self.run.ledger.note(kind, f"{text}.")

    def _cannot_cut(self, reason: str) -> None:
        if not (self._steps or _may_step_aside(self.run)):
            raise Unsupported(f"micro_batch_size cannot be used, since {reason}. Leave it out.")
        self._stop(reason)

    def _stop(self, reason: str) -> None:
        """With several ranks it waits for the next check, since they must all make as many passes."""
        if self.world.size == 1:
            self.run.ledger.switch_off(_KEY, reason)
        else:
            self._reason_to_stop = reason
            self.watch.check_soon()

    def _stop_together(self) -> None:
        reasons, self._reason_to_stop = self.world.gather(self._reason_to_stop), None
        for reason in filter(None, reasons):
            self.run.ledger.switch_off(_KEY, reason)

    def _unknown(self, terms: list[Term]) -> list[Term]:
        """Less those that add nothing, as `0 * outputs.sum()` does for a micro-batch without targets."""
        return [term for term in terms if not self.rules.knows(term) and term.value != 0]

    def _needs_experiment(self, terms: list[Term]) -> bool:
        """Whether to run one now, and begin the step again. Never with several ranks, since the others would not."""
        if self.world.size > 1 or not self._unknown(terms):
            return False
        signature = tuple(term.node.name() for term in terms)
        is_new = signature not in self._signatures
        self._signatures.add(signature)
        return is_new

    def _note_unknown(self, terms: list[Term]) -> None:
        """Without an experiment, a term's graph says how it is reduced. Only a single mean leaves no doubt."""
        known = set(self.rules.reductions.values())
        is_uniform = known in ({Reduction.SAMPLES}, {Reduction.SUM})
        for term in terms:
            likely, taken = term.likely_reduction, self.rules.reduction_of(term)
            is_certain = is_uniform if likely is None else likely is taken is not Reduction.SUM and not known
            if not is_certain and self._unknown([term]):
                text = f"A part of the loss is compiled or could not be tried alone. It is taken to be {taken.value}"
                self._changes_training(NoteKind.UNCERTAIN, text)

    def _note_batch_norm(self) -> None:
        in_micro_batches, over_ranks = self.run.loaders.uses_micro_batches, self.world.ranks != self.world.script_ranks
        for layer in self._batch_norms:
            is_split = in_micro_batches or (over_ranks and not isinstance(layer, torch.nn.SyncBatchNorm))
            if layer.training and is_split:
                text = "BatchNorm sees only part of each batch, so this is not quite the same training"
                self._changes_training(NoteKind.BATCH_NORM, text)
                return


def _batch_norms(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, torch_internals.BatchNorm)]


def _scale_gradients(model: torch.nn.Module, factor: Any) -> None:
    gradients = [torch_internals.local(param.grad) for param in model.parameters() if param.grad is not None]
    if gradients and not (factor.is_cpu and factor == 1):  # on a GPU, looking would cost more than multiplying
        with torch.no_grad():
            torch_internals.multiply_all(gradients, factor)
