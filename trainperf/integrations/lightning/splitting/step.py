"""Run a training step piece by piece. Lightning's loop, and every hook, sees the user's own batch."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainperf._utils import torch_internals
from trainperf._utils.patch import override, wrap
from trainperf._utils.rng import global_random_state
from trainperf._utils.snapshot import Snapshot
from trainperf.data.shares import Share
from trainperf.data.spans import micro_spans
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.loaders import Loaders
from trainperf.integrations.lightning.monitor import Monitor
from trainperf.integrations.lightning.sharding import Sharded
from trainperf.integrations.lightning.splitting.experiment import Rules
from trainperf.integrations.lightning.splitting.learning import joined_rules, learn_from_batch
from trainperf.integrations.lightning.splitting.pieces import Cutter, with_tensors_copied
from trainperf.integrations.lightning.splitting.reports import Joiner, Report
from trainperf.integrations.lightning.splitting.terms import Kind, Number, ScalarValues, Term, read_terms
from trainperf.integrations.lightning.splitting.weights import Weights
from trainperf.records.notes import NoteKind

Step = Callable[[Any], Any]
# The sets of samples in the first experiment. A few samples may have no targets, or agree by chance.
_FIRST_ATTEMPTS = 4


def split_steps(undo: ExitStack, loaders: Loaders, monitor: Monitor) -> None:
    trainer = loaders.trainer
    strategy, module = trainer.strategy, trainer.lightning_module
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise Unsupported("micro_batch_size and devices cannot split a training_step that takes dataloader_iter.")
    if loaders.splits_steps and strategy.handles_gradient_accumulation:
        raise Unsupported(f"micro_batch_size cannot split a step under {type(strategy).__name__}, which does its own.")
    if loaders.splits_steps and getattr(strategy.model, "static_graph", False):
        raise Unsupported("micro_batch_size cannot accumulate under DDP's static_graph=True. Remove one of them.")
    splitter = _Splitter(loaders, monitor)
    wrap(undo, strategy, "on_train_batch_start")(splitter.batch_start)
    if not module.automatic_optimization:
        wrap(undo, strategy, "backward")(splitter.manual_backward)
        return
    internals.take_over_zero_grad(undo, trainer, functools.partial(setattr, splitter, "zero_grad"))
    wrap(undo, strategy, "training_step")(splitter.training_step)
    wrap(undo, trainer.precision_plugin, "post_backward")(splitter.post_backward)


@dataclass
class _Piece:
    make: Callable[[], Any]
    samples: int  # none for a stand-in, which only keeps this rank in step with the others


class _NewTerms(Exception):
    """A piece's loss has a term that no experiment has seen."""


class _Splitter:
    def __init__(self, loaders: Loaders, monitor: Monitor) -> None:
        self.loaders, self.monitor, self.world = loaders, monitor, loaders.world
        self.trainer, self.module = loaders.trainer, loaders.trainer.lightning_module
        self.cutter = Cutter(functools.partial(internals.as_the_step_gets_it, self.trainer))
        self.rules, self.share = Rules(), Share(0, 0)
        self.zero_grad: Callable[[], None] | None = None
        self._learned_in: int | None = None  # the epoch
        self._signatures: set[tuple[str, ...]] = set()
        self._position = 0  # of the piece that is running
        self._late_factor: Number | None = None
        # A sharded model's gradients are out of reach until its last backward pass.
        self._is_sharded = isinstance(self.trainer.strategy, Sharded) or self.world.own.strategy != "ddp"

    def batch_start(self, original: Any, batch: Any, batch_idx: int) -> None:
        self.share = self.loaders.share_of(batch, batch_idx)
        if not self.share.total:
            raise Unsupported(
                f"A {type(batch).__name__} cannot be split, as there is no telling its number of samples."
            )
        original(batch, batch_idx)

    def training_step(self, original: Any, batch: Any, *args: Any) -> Any:
        def unwrapped(piece: Any) -> Any:  # not through DDP, which would expect a backward pass
            return self.module.training_step(piece, *args)

        # A loss often gains a term with an epoch. The ranks must all experiment at once.
        if self._learned_in != self.trainer.current_epoch:
            self._learn(unwrapped, batch, range(1 if self.rules.kinds else _FIRST_ATTEMPTS))
        pieces = self._pieces(batch, self.share)
        carried = Snapshot(self.module, frozen_weights=True, only=self.rules.carried) if self.rules.carried else None
        while True:
            weights = Weights(self.world, self.rules, self.share)
            try:
                if len(pieces) > 1 and self.rules.counted and not self._can_rescale():
                    weights.settle(self._count_ahead(unwrapped, pieces, weights))
                return self._run(lambda piece: original(piece, *args), pieces, weights)
            except _NewTerms:
                pass  # outside this block, the piece's activations are freed
            if carried:  # the step begins again
                carried.restore()
            self._learn(unwrapped, batch, range(max(0, self._position - 1), self._position + 1))

    def _run(self, step: Step, pieces: list[_Piece], weights: Weights) -> Any:
        """Every backward pass but the last, which Lightning runs with its hooks on the loss that is returned."""
        module, strategy = self.module, self.trainer.strategy
        per_call = self._per_call_state() if len(pieces) > 1 else None
        reports = [Report(piece.samples) for piece in pieces]
        for number, (piece, report) in enumerate(zip(pieces, reports, strict=True)):
            self._position, left = number, len(pieces) - 1 - number
            with ExitStack() as undo:
                if left and hasattr(strategy, "block_backward_sync"):
                    undo.enter_context(strategy.block_backward_sync())
                self.monitor.mark("forward")
                loss, terms = self._forward(step, piece.make(), report, logs=len(pieces) == 1)
                if len(pieces) > 1 and (not number or self.zero_grad) and self._is_worth_learning(terms):
                    if per_call:
                        per_call.restore()
                    raise _NewTerms
                self._note_unknown(terms)
                if not number and self.zero_grad:
                    self.zero_grad()
                factor = weights.add(terms, loss, piece.samples, left, late=self._is_sharded)
                if self._is_sharded:
                    self._late_factor = factor
                elif factor is not None:
                    _scale_gradients(module, factor)
                if loss is not None and left:
                    self._backward(loss)
                if left and per_call:
                    per_call.restore()
        return self._joined(loss, weights, [report for report in reports if report.samples] or reports, len(pieces))

    def _forward(self, step: Step, batch: Any, report: Report, logs: bool) -> tuple[torch.Tensor | None, list[Term]]:
        scalars = ScalarValues() if self.rules.by_term else None
        with ExitStack() as undo, scalars or contextlib.nullcontext():
            if not logs:
                undo.callback(override(self.module, "log", report.logger(self.module.log)))
            report.output = step(batch)
        loss = report.output.get("loss") if isinstance(report.output, Mapping) else report.output
        if not torch.is_tensor(loss) or not loss.requires_grad or loss.numel() != 1:
            return None, []
        return read_terms(loss, scalars.values if scalars else None)

    def _per_call_state(self) -> Snapshot | None:
        return Snapshot(self.module, frozen_weights=True, only=self.rules.per_call) if self.rules.per_call else None

    def _backward(self, loss: torch.Tensor) -> None:
        plugin = self.trainer.precision_plugin
        loss = loss / self.trainer.accumulate_grad_batches
        scaler = getattr(plugin, "scaler", None)
        self.monitor.mark("loss")
        plugin.backward(scaler.scale(loss) if scaler else loss, self.module, self.trainer.optimizers[0])

    def _joined(self, last_loss: torch.Tensor | None, weights: Weights, reports: list[Report], pieces: int) -> Any:
        """The output of the whole batch. Its loss has the value of the whole, and the graph of the last piece."""
        value, output = weights.loss_value(), reports[-1].output
        if value is not None and weights.ranks > 1 and isinstance(self.trainer.optimizers[0], torch.optim.LBFGS):
            dist.all_reduce(value := value / self.trainer.world_size)  # it decides by the value, and ranks must agree
        joiner = Joiner(reports, value, self.rules.summed, self.rules.losses)
        joiner.log(self.module.log)
        if value is None:
            return output
        loss = value.clone().requires_grad_() if last_loss is None else last_loss
        loss.data.copy_(value)
        if not any(isinstance(report.output, Mapping) for report in reports):
            return loss
        return {**(joiner.extras() if pieces > 1 else output), "loss": loss}

    def _pieces(self, batch: Any, share: Share) -> list[_Piece]:
        size, micro = max(1, share.samples), self.loaders.micro
        spans = micro_spans(size, micro)
        pieces = [_Piece(self._maker(batch, size, span), min(share.samples, span[1] - span[0])) for span in spans]
        if self.world.is_ours:  # the ranks must pass through their collectives together
            most = len(micro_spans(-(-share.total // self.world.ranks), micro))
            pieces[:0] = [_Piece(pieces[0].make, 0) for _ in range(most - len(pieces))]
        return pieces

    def _maker(self, batch: Any, size: int, span: tuple[int, int]) -> Callable[[], Any]:
        return functools.partial(self.cutter.cut, batch, self.loaders.arrival, size, span)

    def _can_rescale(self) -> bool:
        """With one count, its total need not be known ahead: the gradients are corrected once it is."""
        ranks_differ = self.trainer.world_size > 1 and not self.world.is_ours
        return not self.rules.by_term and self.zero_grad is not None and not (self._is_sharded and ranks_differ)

    def post_backward(self, original: Any, *args: Any) -> Any:
        if self._late_factor is not None:
            _scale_gradients(self.module, self._late_factor)
            self._late_factor = None
        return original(*args)

    def _count_ahead(self, step: Step, pieces: list[_Piece], weights: Weights) -> torch.Tensor:
        """Terms with different counts share one gradient, so an extra forward pass must find their totals first."""
        counts, per_call = [], self._per_call_state()
        with ExitStack() as undo:
            undo.callback(Snapshot(self.module).restore)
            undo.callback(global_random_state(self.module.device))
            for self._position, piece in enumerate(pieces):
                with self.trainer.precision_plugin.train_step_context():
                    terms = self._forward(step, with_tensors_copied(piece.make()), Report(piece.samples), logs=False)[1]
                if per_call:
                    per_call.restore()
                if self._is_worth_learning(terms):
                    raise _NewTerms
                counts.append(weights.counts(terms, piece.samples))
                del terms  # and with them, the piece's activations
        return torch.stack(counts).sum(0)

    def manual_backward(self, original: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Such a step moves the weights itself, so it cannot be run as an experiment. Its graph has to do."""
        if loss.numel() != 1 or loss.grad_fn is None:
            return original(loss, *args, **kwargs)
        weights = Weights(self.world, self.rules, self.share)
        loss, terms = read_terms(loss, None)
        self._note_unknown(terms)
        with weights.hooks:
            weights.add(terms, loss, self.share.samples, left=0, late=False)
            return original(loss, *args, **kwargs)

    def _learn(self, step: Step, batch: Any, attempts: range) -> None:
        self._learned_in = self.trainer.current_epoch
        if learned := learn_from_batch(self.loaders, self.cutter, step, batch, self.share, attempts):
            self.rules = joined_rules([learned, self.rules]) if self.rules.kinds else learned
            if learned.problem:
                text = f"Splitting the batch changes the training: {learned.problem}."
                self.loaders.ledger.note(NoteKind.DIFFERENT_TRAINING, text)

    def _unknown(self, terms: list[Term]) -> list[Term]:
        """Less those that add nothing, as `0 * outputs.sum()` does for a piece without targets."""
        return [term for term in terms if not self.rules.knows(term) and term.value != 0]

    def _is_worth_learning(self, terms: list[Term]) -> bool:
        """Whether to begin the step again after an experiment. Other ranks would not join it."""
        if self.trainer.world_size > 1 or not self._unknown(terms):
            return False
        signature = tuple(term.node.name() for term in terms)
        is_new = signature not in self._signatures
        self._signatures.add(signature)
        return is_new

    def _note_unknown(self, terms: list[Term]) -> None:
        """Without an experiment, a term's graph says how it adds up. Only a single mean leaves no doubt."""
        is_uniform = set(self.rules.kinds.values()) in ({Kind.SAMPLES}, {Kind.SUM})
        for term in terms:
            likely, kind = term.likely_kind, self.rules.kind_of(term)
            is_plain = is_uniform if likely is None else likely is kind is not Kind.SUM and not self.rules.kinds
            if not is_plain and self._unknown([term]):
                text = f"A part of the loss is compiled or could not be tried alone. It is taken to be {kind.value}."
                self.loaders.ledger.note(NoteKind.UNCERTAIN, text)


def _scale_gradients(module: torch.nn.Module, factor: Any) -> None:
    gradients = [torch_internals.local(param.grad) for param in module.parameters() if param.grad is not None]
    if gradients and not (factor.is_cpu and factor == 1):  # on a GPU, looking would cost more than multiplying
        with torch.no_grad():
            torch_internals.multiply_all(gradients, factor)
