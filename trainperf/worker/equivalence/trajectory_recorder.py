"""Record the trajectory of a few short epochs on recorded samples."""

import math
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.no_randomness import DisableRandomness
from trainperf._utils.patch import wrap
from trainperf._utils.rng import RNGState, find_generators, reseed
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.measure.batches import count_samples
from trainperf.measure.flops import FlopCounter
from trainperf.measure.sketch import minus, total_norm
from trainperf.records.notes import NoteKind
from trainperf.worker.equivalence.plan import CheckPlan
from trainperf.worker.equivalence.recorded_data import RecordedData
from trainperf.worker.equivalence.short_fits import FitObserver, seed_all
from trainperf.worker.equivalence.trajectory import HookCall, Trajectory, whole_sketches

_MOST_DRAWS = 100_000


@dataclass(frozen=True)
class FitOptions:
    """How a short fit is run, apart from its settings."""

    no_randomness: bool = False  # without torch's random numbers
    jitter: float = 0.0  # each weight is first moved by this share of itself
    other_draws: bool = False  # from every generator that a split step would use differently
    loss_scale: float = 2.0**10
    counts_flops: bool = False
    one_batch: bool = False


@dataclass(eq=False)
class TrajectoryRecorder(FitObserver):
    plan: CheckPlan
    data: RecordedData
    options: FitOptions
    # The first fit fills this with its weights, from which the others then start.
    first_weights: dict[str, torch.Tensor]
    trajectory: Trajectory = field(default_factory=Trajectory)

    def prepare(self, undo: ExitStack, trainer: Any, module: Any) -> None:
        self._loads: Counter[Any] = Counter()
        self._batch: int | None = None
        self._seeded: RNGState | None = None
        self._modes = undo.enter_context(ExitStack())
        self._rank = 0 if self.plan.adds_ranks else trainer.global_rank
        self._share_weights(module)
        self._generators = find_generators(_attributes(module))
        self.trajectory.has_generator = bool(self._generators)
        _fit_to_short_epochs(trainer)
        seed_all(0, trainer.strategy.root_device)

        @wrap(undo, trainer.fit_loop, "on_advance_end")
        def end_epoch(original: Any) -> None:
            original()
            if trainer.current_epoch >= self.plan.epochs or trainer.fit_loop.done:
                self._finish(trainer, module)

    def loader(self, undo: ExitStack, trainer: Any, loader: Any, training: bool) -> Any:
        load = training, trainer.current_epoch
        self._loads[load] += 1
        return self.data.shortened(undo, trainer, loader, (*load, self._loads[load]), training, self.plan)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        options, generator = self.options, torch.Generator().manual_seed(0)
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            scaler.load_state_dict(scaler.state_dict() | {"scale": options.loss_scale})
        for weight in module.parameters() if options.jitter else ():
            if not nn.parameter.is_lazy(weight) and weight.is_floating_point():
                values = torch_internals.local(weight.data)
                values.mul_(1 + options.jitter * torch.randn(values.shape, generator=generator).to(values.device))
        for held in self._generators if options.other_draws else ():
            reseed(held, 0)
        self.trajectory.start, self._buffers = whole_sketches(module.named_parameters()), _buffers(module)
        if size := getattr(trainer.train_dataloader, "batch_size", None):
            ranks = self.plan.data_ranks if trainer.world_size > 1 else 1
            self.trajectory.batch = size * ranks * trainer.accumulate_grad_batches
        self.trajectory.has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if options.no_randomness:
            self._modes.enter_context(_BoundedDraws())

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._batch = None
        self._record_call("on_train_epoch_start", trainer)
        self._seed(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._batch = batch_idx
        self._record_call("on_train_batch_start", trainer)
        self._seed(trainer)
        self._stepped: set[int] = set()
        if self.options.counts_flops and (trainer.current_epoch, batch_idx) == (0, 0):
            self._flops = self._modes.enter_context(FlopCounter())
            self._samples = count_samples(batch, trainer.train_dataloader)

    def on_before_zero_grad(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._record_call("on_before_zero_grad", trainer)

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        self._record_call("on_before_backward", trainer)

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self._record_call("on_after_backward", trainer)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._record_call("on_before_optimizer_step", trainer)
        if id(optimizer) in self._stepped:  # LBFGS evaluates as often as its line search needs
            return
        self._stepped.add(id(optimizer))
        stepped = {weight for group in optimizer.param_groups for weight in group["params"]}
        weights = [(name, weight) for name, weight in module.named_parameters() if weight in stepped]
        gradients = whole_sketches((name, weight.grad) for name, weight in weights if weight.grad is not None)
        self.trajectory.gradients.append(gradients)
        self.trajectory.rates.append([float(group.get("lr") or 0) for group in optimizer.param_groups])
        if getattr(trainer.precision_plugin, "scaler", None):
            self.trajectory.overflowed |= not math.isfinite(total_norm(gradients))

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._record_call("on_train_batch_end", trainer)
        self._seed(trainer)
        is_first = (trainer.current_epoch, self._batch) == (0, 0)
        if self.options.counts_flops and is_first:
            self._modes.close()
            self.trajectory.flops_per_sample = self._flops.total / max(1, self._samples)
        if self.options.one_batch:
            raise Done
        if "torch._dynamo" in sys.modules and is_first:
            # Compiling again, for validation and for a short batch, would take minutes.
            self._modes.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        layers = (layer for layer in module.modules() if isinstance(layer, torch_internals.BatchNorm))
        self.trajectory.has_batch_norm |= any(layer.training for layer in layers)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._record_call("on_validation_start", trainer)
        self._seed(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._record_call("on_validation_end", trainer)
        self._seeded = None  # what validation draws does not reach the weights
        self._seed(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._record_call("on_train_epoch_end", trainer)

    def _record_call(self, hook: str, trainer: Any) -> None:
        call, calls = HookCall(hook, trainer.current_epoch, trainer.global_step, self._batch), self.trajectory.calls
        if not (any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers) and call in calls):
            calls.append(call)

    def _seed(self, trainer: Any) -> None:
        """Reseed at each hook, so that one fit's extra draws do not shift all that follows."""
        device = trainer.strategy.root_device
        self.trajectory.drew_random |= bool(self._seeded and self._seeded.changed())
        seed = 100_003 * self._rank + 1009 * trainer.current_epoch + 2 * (self._batch or 0)
        seed += self.trajectory.calls[-1].hook != "on_train_batch_start"
        seed_all(seed + 10**7 * self.options.other_draws, device)
        self._seeded = RNGState(device)

    def _share_weights(self, module: Any) -> None:
        """A project may draw its first weights from a generator that no seed reaches."""
        named = [*module.named_parameters(), *module.named_buffers()]
        tensors = {name: each for name, each in named if not nn.parameter.is_lazy(each)}
        tensors = {name: each for name, each in tensors.items() if not each.is_meta and each.layout == torch.strided}
        if not self.first_weights and not self.options.one_batch:
            self.first_weights |= {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            first = self.first_weights.get(name)
            if first is not None and first.shape == tensor.shape and not torch.equal(first, tensor.cpu()):
                tensor.data.copy_(first)

    def _finish(self, trainer: Any, module: Any) -> None:
        self._modes.close()
        trajectory = self.trajectory
        trajectory.weights = minus(whole_sketches(module.named_parameters()), trajectory.start)
        trajectory.buffers = minus(_buffers(module), self._buffers)
        if attachment := getattr(trainer, "trainperf", None):
            trajectory.remarks = [note for note in attachment.ledger.notes if note.kind == NoteKind.DIFFERENT_TRAINING]
        raise Done


class _BoundedDraws(DisableRandomness):
    """A loop that draws until it gets a suitable number would otherwise never end."""

    draws = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self.draws += 1
            if self.draws > _MOST_DRAWS:
                raise RuntimeError("the step cannot run without random numbers")
        return super().__torch_dispatch__(func, types, args, kwargs)


def _fit_to_short_epochs(trainer: Any) -> None:
    for limit in ("limit_train_batches", "limit_val_batches"):
        if isinstance(getattr(trainer, limit), float) and getattr(trainer, limit) > 0:
            setattr(trainer, limit, 1.0)
    trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and min(2, trainer.check_val_every_n_epoch)
    if internals.stop_validating_by_time(trainer):
        trainer.val_check_interval = 1.0
    if isinstance(trainer.val_check_interval, int):
        trainer.val_check_interval = min(2, trainer.val_check_interval)


def _buffers(module: nn.Module) -> Any:
    """Only those that a checkpoint holds. The others are caches, which may follow the size of a batch."""
    return whole_sketches(
        (f"{prefix}.{name}".lstrip("."), buffer)
        for prefix, layer in module.named_modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if torch_internals.is_persistent(layer, name)
    )


def _attributes(module: nn.Module) -> Any:
    """What the layers hold, short of the trainer, the data and other layers."""
    outside = nn.Module, torch.utils.data.DataLoader, torch.utils.data.Dataset
    for layer in module.modules():
        for name, value in vars(layer).items():
            is_own = name not in torch_internals.MODULE_ATTRIBUTES and not internals.package_name(value)
            if is_own and not isinstance(value, outside) and not callable(value):
                yield value
