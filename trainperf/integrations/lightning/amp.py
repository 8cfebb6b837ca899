"""Give a Trainer the precision that the settings ask for, with real loss scaling on any device."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch

from trainperf._utils import torch_internals
from trainperf._utils.kept_tensors import find_kept, widen
from trainperf._utils.patch import Undo, override
from trainperf.core.run import Run
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.techniques.precision import AUTOCAST_DTYPES, allow_numpy_of_bf16, is_strict

_NAMES = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}

if TYPE_CHECKING:
    from lightning.pytorch.plugins import MixedPrecision as _Base
else:
    _Base = object


def precision_of(trainer: Any) -> str:
    """In the words of the settings, or in Lightning's where they have none, as for `64-true`."""
    return _NAMES.get(trainer.precision, trainer.precision)


def set_precision(trainer: Any, precision: str | None) -> None:
    """None brings the script's own plugin back. A trainer that has this precision already keeps its plugin."""
    strategy, own = trainer.strategy, own_plugin(trainer)
    wanted = precision if precision in (None, "bf16", "fp16") else "fp32"
    if wanted in (None, _NAMES.get(own.precision)):
        if strategy.precision_plugin is not own:
            strategy.precision_plugin = own
        return
    if precision_of(trainer) == wanted:
        return
    plugin_class = functools.partial(internals.precision_plugin_class, trainer)
    if isinstance(own, plugin_class("DeepSpeed") | plugin_class("FSDP")):
        raise Unsupported(f"precision={precision} cannot be set from outside {type(strategy).__name__}. Leave it out.")
    if wanted == "fp32":
        strategy.precision_plugin = plugin_class()()
    else:
        mixed = internals.subclass_with(Mixed, plugin_class("Mixed"))
        strategy.precision_plugin = mixed(wanted, strategy.root_device.type)
    strategy.precision_plugin.replaces = own


def own_plugin(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "replaces", trainer.precision_plugin)


def guard_precision(run: Run, trainer: Any) -> None:
    """Let the guard compare our 16-bit precision with the script's own, and go back to that."""
    plugin, ledger = trainer.precision_plugin, run.ledger
    if not isinstance(plugin, Mixed):
        return
    own = _NAMES.get(plugin.replaces.precision, "fp32")

    def fall_back() -> None:
        plugin.switch_to(own)
        _widen(run, plugin)
        ledger.record(precision=own)

    def original() -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        undo.callback(override(plugin, "dtype", AUTOCAST_DTYPES.get(own)))
        undo.callback(_widen(run, plugin))  # as a hidden state that is carried from batch to batch
        return undo

    # What validation collects goes on to hooks, which could not be run again if they refused its dtype.
    plugin.leaves_behind = None
    plugin.validates_in = own if is_strict(run.settings) or ledger.skips_failures else None
    run.undo.callback(allow_numpy_of_bf16())
    run.guard.compare("precision", original)
    ledger.on_switch_off("precision", fall_back)


def look_for_own_halves(run: Run, trainer: Any) -> None:
    """Before training. Where the script itself holds tensors in our dtype, there is no telling them from ours."""
    plugin = trainer.precision_plugin
    if isinstance(plugin, Mixed) and (dtype := plugin.dtype):
        has_own = any(weight.dtype == dtype for weight in run.model.parameters())
        has_own = has_own or bool(find_kept([run.model, *run.adapter.stateful_objects()], dtype))
        plugin.leaves_behind, plugin.hooks_see_batches = None if has_own else dtype, run.adapter.uses_output("train")


def widen_for_hooks(run: Run, trainer: Any, outputs: Any = None) -> None:
    """Hooks run outside autocast, and cannot be run again. With `outputs`, for those at the end of a batch."""
    plugin = trainer.precision_plugin
    if isinstance(plugin, Mixed) and plugin.validates_in and (outputs is None or plugin.hooks_see_batches):
        _widen(run, plugin, outputs)


def _widen(run: Run, plugin: Any, outputs: Any = None) -> Undo:
    """In each batch, there is no time to look through the submodules."""
    if (dtype := plugin.leaves_behind) is None:
        return lambda: None
    roots = [outputs, run.model, *run.adapter.stateful_objects()]
    return widen(find_kept(roots, dtype, submodules=outputs is None), dtype)


def check_loss_scaling(run: Run, trainer: Any) -> None:
    plugin = trainer.precision_plugin
    if isinstance(plugin, Mixed) and plugin.scaler and any(isinstance(o, torch.optim.LBFGS) for o in run.optimizers):
        if not run.ledger.skips_failures:
            raise Unsupported("precision=fp16 cannot scale the loss for LBFGS, which evaluates it often. Try bf16.")
        run.ledger.switch_off("precision", "the loss cannot be scaled for LBFGS, which evaluates it often")
        plugin.scaler = None


def start_loss_scaling(run: Run, trainer: Any) -> None:
    """After going back to the script's fp16. All ranks must begin together, and not within an accumulation."""
    plugin = trainer.precision_plugin
    is_missing = isinstance(plugin, Mixed) and plugin.dtype == torch.float16 and plugin.scaler is None
    if is_missing and "precision" in run.guard.agreed and not run.adapter.is_accumulating:
        plugin.scaler = torch_internals.WatchedScaler(plugin.device)


def skipped_last_step(trainer: Any) -> bool:
    plugin = trainer.precision_plugin
    return isinstance(plugin, Mixed) and plugin.skipped_last


class Mixed(_Base):
    """Lightning's own `16-mixed` turns into bf16 on a CPU. Checkpoints hold the scaler's state under this name."""

    scaler: Any

    def __init__(self, precision: str, device: str) -> None:
        scaler = torch_internals.WatchedScaler(device) if precision == "fp16" else None
        super().__init__("16-mixed" if scaler else "bf16-mixed", device, scaler)
        self.skipped_steps = 0
        self.skipped_last = False
        self.caches_casts = False
        self.dtype: torch.dtype | None = AUTOCAST_DTYPES[precision]
        self.validates_in: str | None = None  # if not in the same precision
        self.leaves_behind: torch.dtype | None = None  # a tensor of this dtype that the model holds is our doing
        self.hooks_see_batches = False
        self.replaces: Any = None  # the script's own plugin

    def switch_to(self, precision: str) -> None:
        """In the middle of a run. A scaler stays, since gradients may have been accumulated under it."""
        self.dtype = AUTOCAST_DTYPES.get(precision)
        self.precision: Any = next(name for name, ours in _NAMES.items() if ours == precision)
        if self.scaler:
            self.scaler.set_growth_interval(2**31 - 1)

    def connect(self, model: Any, optimizers: Any, lr_schedulers: Any) -> Any:
        # Under manual optimization the weights change inside the autocast region, and a cached cast would be stale.
        module = getattr(model, "module", model) if not hasattr(model, "automatic_optimization") else model
        self.caches_casts = module.automatic_optimization and _cached_casts_keep_gradients()
        return super().connect(model, optimizers, lr_schedulers)

    def autocast_context_manager(self) -> torch.autocast:
        """Without the cache, a layer that is called many times keeps a cast of its weights for each call."""
        return self._autocast(self.dtype)

    def val_step_context(self) -> Any:
        if self.validates_in is None:
            return super().val_step_context()
        return self._autocast(AUTOCAST_DTYPES.get(self.validates_in))

    def _autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        return torch.autocast(self.device, dtype, enabled=dtype is not None, cache_enabled=self.caches_casts)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if self.scaler is None:
            return super().optimizer_step(optimizer, model, closure, **kwargs)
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
