"""One step under the settings against one under plain fp32, from the same weights and batch."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn

from trainperf.measure.flops import FlopCounter
from trainperf.settings import Settings
from trainperf.trainer.attach import attach_in
from trainperf.trainer.checkpoints import gathered
from trainperf.trainer.rehearsal import rehearse, side_trainer, without_input_settings
from trainperf.worker.targets.workload import Workload

# Each format's unit round-off, and the gradient error that it explains on any model.
_ROUNDING = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}
_ALWAYS_EXPLAINED = {"fp32": 1e-4, "tf32": 0.01, "fp16": 0.01, "bf16": 0.05}
_SENSITIVITY_MARGIN = 10


@dataclass
class Equivalence:
    error: float
    flops_per_sample: float
    warning: str | None = None


@dataclass(eq=False)
class _Capture(Callback):
    """Takes the first step's gradients. `jitter` first moves each weight by that share of itself."""

    steady: bool = False
    jitter: float = 0.0
    count_flops: bool = False
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    flops: int = 0
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def on_train_start(self, trainer: Any, module: LightningModule) -> None:
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            scaler.set_backoff_factor(1 / 64)  # find a scale that works within the few steps there are
        generator = torch.Generator().manual_seed(0)
        for param in module.parameters() if self.jitter else ():
            if not nn.parameter.is_lazy(param) and param.is_floating_point():
                param.data.mul_(1 + self.jitter * torch.randn(param.shape, generator=generator).to(param.device))

    def on_train_batch_start(self, trainer: Any, module: LightningModule, *_: Any) -> None:
        for layer in module.modules() if self.steady else ():
            if isinstance(layer, nn.RNNBase):
                layer.dropout = 0  # cuDNN has no backward pass in evaluation mode
            elif not isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer is not module:
                layer.training = False
        self.state = _random_state(module.device)
        if self.count_flops:
            self.counter = self.stack.enter_context(FlopCounter())

    def on_before_optimizer_step(self, trainer: Any, module: LightningModule, optimizer: Any) -> None:
        stepped = {param for group in optimizer.param_groups for param in group["params"]}
        own = {name: p.grad for name, p in module.named_parameters() if p in stepped and p.grad is not None}
        grads = {name: grad.detach().to_dense().to("cpu", copy=True) for name, grad in gathered(own).items()}
        if all(grad.isfinite().all() for grad in grads.values()):
            self.gradients = grads | self.gradients

    def on_train_batch_end(self, trainer: Any, module: LightningModule, *_: Any) -> None:
        self.stack.close()
        self.flops = self.counter.total if self.count_flops else 0
        self.random = not torch.equal(self.state, _random_state(module.device))

    def on_exception(self, *_: Any) -> None:
        self.stack.close()


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def relative_error(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> float:
    zero = torch.zeros(())
    difference = sum(float((found.get(k, zero) - expected.get(k, zero)).norm()) ** 2 for k in found | expected)
    return math.sqrt(difference / (sum(float(grad.norm()) ** 2 for grad in expected.values()) or 1))


def check_equivalence(run: Any, build: Callable[[], Workload], environment: Callable[[Any], Any]) -> Equivalence:
    """`run` has finished its fit. `build` gives the same fresh project each time, so the run itself is not touched."""
    applied, device, ran = run.trainperf.applied, run.strategy.root_device, run.trainperf.ledger.applied
    tried = without_input_settings(run.trainperf.settings)
    plain = Settings(accelerator=device.type, devices=(device.index,) if device.type == "cuda" else 1)
    if ran.batch_size and ran.micro_batch_size and (tried.batch_size or tried.micro_batch_size):
        # Two micro-batches show what accumulation does, and the plain step has a chance to fit.
        batch = min(ran.batch_size, 2 * ran.micro_batch_size * run.trainperf.monitor.loaders.world.ranks)
        tried = tried.with_changes(batch_size=batch, micro_batch_size=ran.micro_batch_size)
        plain = plain.with_changes(batch_size=batch)

    def step(settings: Settings, capture: _Capture) -> tuple[_Capture, int]:
        workload = build()
        side = side_trainer(workload.module)
        side.callbacks.append(capture)
        attach_in(environment(side) if settings is tried else None, side, settings, run.trainperf.blocks)
        rehearse(side, workload.module, workload.data, lambda: bool(capture.gradients))
        return capture, side.trainperf.monitor.samples // max(1, side.trainperf.monitor.steps)

    # FLOPs are counted here, where checkpointing cannot add to them and compiled code cannot hide them.
    reference, samples = step(plain, _Capture(count_flops=True))
    check = Equivalence(math.nan, reference.flops / max(1, samples))
    check.error = relative_error(step(tried, _Capture())[0].gradients, reference.gradients)
    # On CUDA, torch's default already runs convolutions in TF32.
    precision = "tf32" if applied["precision"] == "fp32" and device.type == "cuda" else applied["precision"]

    def is_above(limit: float) -> bool:
        return any(run.trainperf.monitor.from_all_ranks(check.error > limit))

    if not is_above(_ALWAYS_EXPLAINED[precision]):
        return check
    steady = any(run.trainperf.monitor.from_all_ranks(reference.random))
    if steady:  # another layout or split draws other dropout masks, which is no error
        reference = step(plain, _Capture(steady))[0]
        check.error = relative_error(step(tried, _Capture(steady))[0].gradients, reference.gradients)
        if not is_above(_ALWAYS_EXPLAINED[precision]):
            return check
    # Deep networks magnify rounding. How much is measured, by rounding-sized noise on the weights.
    noisy = step(
        plain, _Capture(steady, jitter=4 * _ROUNDING[precision] if precision == "fp32" else _ROUNDING[precision])
    )
    explained = max(
        _ALWAYS_EXPLAINED[precision], _SENSITIVITY_MARGIN * relative_error(noisy[0].gradients, reference.gradients)
    )
    if check.error > min(explained, 1.0):
        cause = (
            "The step draws random numbers, which may be why." if reference.random else "It is not the same training."
        )
        check.warning = (
            f"Gradients differ from plain fp32 by {check.error:.2g} of their size, "
            f"and {precision} explains {min(explained, 1.0):.2g}. {cause}"
        )
    return check
