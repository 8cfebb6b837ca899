"""Give a Trainer the precision that the settings ask for, with real loss scaling on any device."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.plugins import MixedPrecision

from trainperf._utils import torch_internals
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals

_NAMES = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}
_Base = MixedPrecision if TYPE_CHECKING else object


def precision_of(trainer: Any) -> str:
    """In the words of the settings, or in Lightning's where they have none, as for `64-true`."""
    return _NAMES.get(trainer.precision, trainer.precision)


def set_precision(trainer: Any, precision: str) -> None:
    """A trainer that has this precision already keeps its own plugin."""
    wanted = precision if precision in ("bf16", "fp16") else "fp32"
    if precision_of(trainer) == wanted:
        return
    plugins, strategy = internals.part_of(trainer, "plugins"), trainer.strategy
    if isinstance(strategy.precision_plugin, plugins.DeepSpeedPrecision | plugins.FSDPPrecision):
        raise Unsupported(f"precision={precision} cannot be set from outside {type(strategy).__name__}. Leave it out.")
    if wanted == "fp32":
        strategy.precision_plugin = plugins.Precision()
    else:
        mixed = internals.subclass_with(Mixed, plugins.MixedPrecision)
        strategy.precision_plugin = mixed(wanted, strategy.root_device.type)


def skipped_last_step(trainer: Any) -> bool:
    plugin = trainer.precision_plugin
    return isinstance(plugin, Mixed) and plugin.skipped_last


class Mixed(_Base):  # type: ignore[valid-type,misc]
    """Lightning's own `16-mixed` turns into bf16 on a CPU. Checkpoints hold the scaler's state under this name."""

    def __init__(self, precision: str, device: str) -> None:
        scaler = torch_internals.WatchedScaler(device) if precision == "fp16" else None
        super().__init__("16-mixed" if scaler else "bf16-mixed", device, scaler)
        self.skipped_steps = 0
        self.skipped_last = False
        self.caches_casts = False

    def connect(self, model: Any, optimizers: Any, lr_schedulers: Any) -> Any:
        # Under manual optimization the weights change inside the autocast region, and a cached cast would be stale.
        module = getattr(model, "module", model) if not hasattr(model, "automatic_optimization") else model
        self.caches_casts = module.automatic_optimization and _cached_casts_keep_gradients()
        return super().connect(model, optimizers, lr_schedulers)

    def autocast_context_manager(self) -> torch.autocast:
        """Without the cache, a layer that is called many times keeps a cast of its weights for each call."""
        dtype = torch.bfloat16 if self.scaler is None else torch.float16
        return torch.autocast(self.device, dtype, cache_enabled=self.caches_casts)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise Unsupported("precision=fp16 cannot scale the loss for LBFGS, which evaluates it often. Try bf16.")
        # A fused optimizer would unscale inside its kernel, after clipping and hooks have seen scaled gradients.
        torch_internals.unscale_before_step(optimizer)
        self.scaler.skipped = False
        output = super().optimizer_step(optimizer, model, closure, **kwargs)
        self.skipped_last = self.scaler.skipped
        self.skipped_steps += self.skipped_last
        return output

    def clip_gradients(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        # Gradients are always unscaled by now, so Lightning's refusal of fused optimizers does not apply.
        torch_internals.unscale_before_step(optimizer)
        super().clip_gradients(optimizer, *args, **kwargs)


@functools.cache
def _cached_casts_keep_gradients() -> bool:
    """Older torch reuses a cast that was made under `no_grad`, so that the weight silently gets no gradient."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", cache_enabled=True):
        weight, inputs = torch.ones(1, 1, requires_grad=True), torch.ones(1, 1)
        with torch.no_grad():
            torch.mm(inputs, weight)
        return torch.mm(inputs, weight).requires_grad
