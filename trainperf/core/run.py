"""`Run` puts settings in force on a model, its optimizers, its loaders and its steps."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from trainperf._utils.patch import Undo, override, undoing
from trainperf._utils.replay_state import WritesToArray
from trainperf._utils.step import Step, StepWrapper
from trainperf.core.adapter import Adapter
from trainperf.core.guard import Guard
from trainperf.core.monitor import Monitor
from trainperf.core.replay import StepResult, replay_step
from trainperf.data.batching import Share
from trainperf.data.loader.manager import LoaderManager
from trainperf.measure.batches import count_samples
from trainperf.records.applied import Ledger
from trainperf.settings import DEFAULTS, Settings
from trainperf.techniques import order
from trainperf.techniques.precision import AUTOCAST_DTYPES, allow_numpy_of_bf16, autocast, choose_precision


class Run:
    """One training or evaluation. Closing `undo` takes back everything that can be taken back.

    An adapter calls, in this order:

        prepare_model                    before DDP wraps the model and the optimizers are made
        prepare_dataloader               for each loader, whenever the framework asks for one
        prepare_optimizer, prepare_step  before the first training batch
        batch_start, step, batch_end     for each training batch. `step` only if there is a step function

    To be guarded, it passes its whole work on a batch to `guard.train`.
    """

    model: nn.Module

    def __init__(
        self,
        adapter: Adapter,
        ledger: Ledger,
        monitor: Monitor | None = None,
        blocks: Sequence[str] | None = None,
        guarded: bool = False,
    ) -> None:
        self.adapter, self.device, self.world = adapter, adapter.device, adapter.world
        self.ledger, self.settings, self.blocks = ledger, ledger.asked, blocks
        self.undo = contextlib.ExitStack()
        self.optimizers: list[torch.optim.Optimizer] = []
        self.loaders = LoaderManager(ledger, self.undo, adapter.loader_context())
        self.share = Share(0, 0)  # the samples in the current training batch
        self.autocast = adapter.autocast
        self.monitor = monitor or Monitor(probes=False)
        self.monitor.watch(self)
        self.guard = Guard(self, guarded)

        # Techniques fill these in. An adapter needs to hook only those that are in use.
        self.batch_transforms: list[Callable[[Any], Any]] = []
        self.step_wrappers: list[StepWrapper] = []  # the innermost first
        self.after_backward: list[Callable[[], object]] = []
        # Under manual optimization: takes a loss, and gives the loss to call `backward` on.
        self.around_backward: Callable[[torch.Tensor], contextlib.AbstractContextManager[torch.Tensor]] | None = None
        self.calls_zero_grad = False  # whether a step wrapper does, in place of the framework
        self.changed_layout = False  # of the weights, which the optimizers' state has to follow

    def prepare_model(self, model: nn.Module) -> None:
        self.model = model
        order.apply_to_model(self)

    def prepare_dataloader(self, loader: Any, stage: str = "train", add_sampler: Any = None) -> Any:
        """Returns the loader to iterate. `add_sampler` is how the framework would give it a DistributedSampler."""
        self.loaders.context = self.adapter.loader_context()
        return self.loaders.prepare(loader, stage, add_sampler)

    def prepare_optimizer(self, *optimizers: torch.optim.Optimizer) -> None:
        self.optimizers += optimizers
        order.apply_to_optimizers(self, list(optimizers))

    def prepare_step(self) -> None:
        order.apply_to_step(self)

    def prepare_batch(self, batch: Any) -> Any:
        """For a batch of any stage, once it is on the device."""
        for transform in self.batch_transforms:
            batch = transform(batch)
        return batch

    def batch_start(self, batch: Any, index: int, samples: int | None = None) -> None:
        """`index` is the batch's position in its epoch. The samples are counted unless their number is given."""
        self.monitor.clock.batch_arrived()
        self.count_samples(batch, index, samples)
        self.monitor.batch_start(batch, self.share)

    def count_samples(self, batch: Any, index: int, samples: int | None = None) -> None:
        """The part of `batch_start` that the step needs, for a batch that is not to be measured."""
        self.share = Share(0, 0)
        with self.monitor.measuring("The number of samples"):
            count = functools.partial(count_samples, batch, self.loaders.train.loader, index)
            self.share = self.loaders.share(count) if samples is None else Share(samples, samples)

    def step(self, step: Step, batch: Any) -> Any:
        """`step.forward(batch)`, through the techniques that wrap it."""
        for wrapper in self.step_wrappers:
            step = step._replace(forward=functools.partial(wrapper, step))
        return step.forward(batch)

    def record_loss(self, loss: torch.Tensor | None) -> None:
        """Of the current training batch, detached."""
        if loss is not None:
            self.monitor.record_loss(loss)
            self.guard.record_loss(loss)

    def batch_end(self) -> None:
        """Call it after the optimizer and every hook, so that only loading lies between this and the next batch."""
        self.guard.batch_end()
        self.monitor.batch_end()

    def apply(
        self,
        key: str,
        technique: Callable[..., Undo | None],
        *args: Any,
        own: Any = None,
        switch_off: Callable[[], Undo] | None = None,
    ) -> None:
        """Call `technique(*args)` if the setting `key` asks for it, and record the outcome.

        `own` is the value that the project itself has chosen. If the setting gives another, `switch_off` comes first.
        """
        ledger, is_in_use = self.ledger, own not in (None, DEFAULTS[key])
        is_overridden = is_in_use and self.settings.given().get(key, own) != own
        undo = contextlib.ExitStack()
        self.undo.callback(undo.close)
        if is_overridden:
            ledger.note_overriding(key, own)
            if switch_off:
                undo.callback(switch_off())
        if getattr(self.settings, key) != DEFAULTS[key]:
            if key not in ledger.switched_off:  # as it may be in a checkpoint
                with ledger.attempt(key):
                    if undo_technique := technique(*args):
                        undo.callback(undo_technique)
            if key in ledger.no_effect:
                undo.close()
                is_overridden = False
            else:
                ledger.on_switch_off(key, undo.close)
        if is_in_use and not is_overridden:
            ledger.record(**{key: own})

    def replay(self, step: Step, batch: Any, settings: Settings | None = None, **options: Any) -> StepResult:
        """Run one step and leave no trace. See `replay_step` for the options, and `using` for the settings."""
        with self.using(settings or Settings()) as variant:
            with contextlib.suppress(WritesToArray):
                return replay_step(variant, step, batch, **options)
            return replay_step(variant, step, batch, **options)

    @contextlib.contextmanager
    def using(self, settings: Settings | Ledger) -> Iterator["Run"]:
        """A run on the same model and batch, for replays. It has its own ledger, which may be given.

        A key that `settings` gives overrides this run's, and an absent key leaves it as it is.
        The exceptions are the techniques that wrap the step: they apply only if `settings` asks for them.
        """
        ledger = settings if isinstance(settings, Ledger) else Ledger(settings)
        for key, reason in self.adapter.left_out(ledger.asked).items():
            ledger.leave_out(key, reason)
        variant = Run(self.adapter, ledger, blocks=self.blocks)
        variant.model, variant.share, variant.autocast = self.model, self.share, self.autocast
        variant.loaders.train, variant.loaders.batch_info = self.loaders.train, self.loaders.batch_info
        variant.monitor.memory_budget = self.monitor.memory_budget
        # Each rank replays its own batch.
        variant.world = dataclasses.replace(self.world, original_ranks=None)
        with variant.undo:
            if precision := choose_precision(variant.ledger, self.device):
                variant.autocast = functools.partial(autocast, precision, self.device)
                if precision in AUTOCAST_DTYPES:
                    variant.guard.compare("precision", lambda: undoing(override(variant, "autocast", self.autocast)))
                    variant.ledger.on_switch_off("precision", lambda: override(variant, "autocast", self.autocast))
                    variant.undo.callback(allow_numpy_of_bf16())
            if variant.settings.given():
                variant.prepare_model(self.model)
                variant.prepare_optimizer(*self.optimizers)
                order.apply_micro_batches(variant)
            else:
                variant.optimizers = self.optimizers
            yield variant
