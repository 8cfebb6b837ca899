"""Every private name of Lightning's that trainperf uses, for both `lightning.pytorch` and `pytorch_lightning`.

Lightning has no public way to replace a loader, split a step or move a Trainer that exists. So its methods are wrapped
on one trainer's own objects, for the length of a run. A test fails by name when one of them is gone.
"""

import copy
import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from trainperf._utils import versions
from trainperf._utils.patch import Decorator, Undo, override, wrap

PACKAGES = ("pytorch_lightning", "lightning.pytorch")

# trainperf's callbacks serve both copies, so they are built on the one that the script has: it may lack the other.
if TYPE_CHECKING or "lightning.pytorch" in sys.modules or "pytorch_lightning" not in sys.modules:
    import lightning.pytorch as pl
else:
    pl = sys.modules["pytorch_lightning"]
Callback: TypeAlias = pl.Callback
LambdaCallback: TypeAlias = pl.callbacks.LambdaCallback


def package_name(thing: object) -> str | None:
    """Which of the two copies of Lightning an object's class comes from, if either."""
    modules = [f"{cls.__module__}." for cls in type(thing).__mro__]
    return next((name for module in modules for name in PACKAGES if module.startswith(f"{name}.")), None)


def package_of(thing: object) -> ModuleType:
    return importlib.import_module(package_name(thing) or pl.__name__)


def part_of(thing: object, name: str) -> Any:
    """A submodule, such as `callbacks`, of the object's own copy of Lightning."""
    return importlib.import_module(f"{package_of(thing).__name__}.{name}")


def require_supported(trainer: Any) -> None:
    package = package_of(trainer)
    versions.require(package.__name__.partition(".")[0], package.__version__)


def precision_plugin_class(thing: object, kind: str = "") -> Any:
    """`Precision`, or with a `kind` such as "Mixed" that subclass. Lightning 2.1.0 has other names for them."""
    plugins = part_of(thing, "plugins")
    return getattr(plugins, f"{kind}Precision", None) or getattr(plugins, f"{kind}PrecisionPlugin")


def shards_model(trainer: Any) -> bool:
    """Whether the strategy is one of Lightning's own for FSDP. The second came with 2.3."""
    strategies = part_of(trainer, "strategies")
    return isinstance(trainer.strategy, (strategies.FSDPStrategy, getattr(strategies, "ModelParallelStrategy", ())))


def seed_everything(seed: int) -> None:
    """Loaders' workers too, and quietly."""
    options: dict[str, Any] = {"verbose": False} if versions.release(pl.__version__) >= (2, 4) else {}
    pl.seed_everything(seed, workers=True, **options)


@functools.cache
def subclass_with(mixin: type, base: type) -> Any:
    """A subclass of `base`, from either copy of Lightning, with the methods and the name of `mixin`."""

    def reduce(self: Any) -> tuple[Any, ...]:  # ddp_spawn pickles the trainer
        return _blank, (mixin, base), vars(self)

    return type(mixin.__name__, (mixin, base), {"__module__": mixin.__module__, "__reduce__": reduce})


def _blank(mixin: type, base: type) -> Any:
    return object.__new__(subclass_with(mixin, base))


# Where a run can be entered.


def around_every_run(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """`wrapper(run, trainer, ...)` is called for fit, validate, test and predict, in each rank however it started."""
    trainer._run = functools.partial(_call_around, wrapper, trainer)


def _call_around(wrapper: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper(type(trainer)._run, trainer, *args, **kwargs)


def around_loader_preparation(undo: ExitStack, trainer: Any) -> Decorator:
    """Of `(loader, shuffle, mode)`. Lightning adds its distributed sampler there."""
    return wrap(undo, trainer._data_connector, "_prepare_dataloader")


def around_restoring_weights(undo: ExitStack, trainer: Any) -> Decorator:
    return wrap(undo, trainer._checkpoint_connector, "_restore_modules_and_callbacks")


def around_plateau_metric(undo: ExitStack, trainer: Any) -> Decorator:
    """Of `(name)`, giving the value that a ReduceLROnPlateau scheduler steps on."""
    return wrap(undo, trainer.fit_loop.epoch_loop, "_get_monitor_value")


def take_over_zero_grad(undo: ExitStack, trainer: Any, receive: Callable[[Callable[[], None] | None], None]) -> None:
    """For each batch, `receive` gets the call that clears the gradients, or None where they accumulate."""

    @wrap(undo, trainer.fit_loop.epoch_loop.automatic_optimization, "_make_zero_grad_fn")
    def make(original: Any, *args: Any) -> None:
        receive(original(*args))


# The loops.


def accumulates(trainer: Any) -> bool:
    """Whether the present batch is followed by another before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


def may_accumulate(trainer: Any) -> bool:
    has_schedule = any(hasattr(callback, "get_accumulate_grad_batches") for callback in trainer.callbacks)
    return trainer.accumulate_grad_batches > 1 or has_schedule


def logged_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def optimizer_wrappers(trainer: Any) -> list[Any]:
    """What `LightningModule.optimizers()` gives."""
    return trainer.strategy._lightning_optimizers


def replace_loggers(trainer: Any, loggers: list[Any]) -> Undo:
    return override(trainer, "_loggers", loggers)


def training_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def validation_loaders(trainer: Any) -> list[Any]:
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    return loop._combined_loader.flattened


def training_data_source(trainer: Any) -> Any:
    """The loader, or the module or DataModule that makes it."""
    return trainer.fit_loop._data_source.instance


def new_training_loader(trainer: Any) -> Any:
    return trainer.fit_loop._data_source.dataloader()


def transfer_batch(trainer: Any, batch: Any) -> Any:
    """A batch after Lightning's conversions and the project's transfer hooks."""
    plugin = trainer.precision_plugin
    # The class's own method: the instance's is wrapped, to notice each new batch.
    batch = trainer.lightning_module._on_before_batch_transfer(type(plugin).convert_input(plugin, batch))
    return trainer.strategy.batch_to_device(batch)


def validation_results(trainer: Any) -> dict[str, torch.Tensor]:
    return dict(trainer._results.metrics(on_step=False)["callback"])


def logged_metric_objects(trainer: Any) -> dict[str, Any]:
    """The torchmetrics objects among `validation_results`, by the same names."""
    results = trainer._results
    logged = (result for result in results.values() if not result.is_tensor)
    return {results._forked_name(result, on_step=False)[1]: result.value for result in logged}


def progress_in(checkpoint: dict[str, Any]) -> tuple[int, int]:
    """The training steps and the epochs that a checkpoint has behind it."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    steps = loop.get("epoch_loop.state_dict", {}).get("_batches_that_stepped", 0)
    return steps, loop.get("epoch_progress", {}).get("current", {}).get("processed", 0)


def resume_by_epochs(trainer: Any) -> None:
    """With `max_steps`, Lightning would otherwise begin with an empty epoch, and run the hooks for its end."""
    override(trainer.fit_loop, "_iteration_based_training", lambda: False)


def prepare_data_early(trainer: Any, module: Any, datamodule: Any) -> None:
    """Run the `prepare_data` hooks ahead of a fit on one device, with the trainer as they would find it."""
    trainer.state.fn = part_of(trainer, "trainer.states").TrainerFn.FITTING
    trainer.strategy._lightning_module, trainer.datamodule = module, datamodule
    module.trainer = trainer
    if datamodule is not None:
        datamodule.trainer = trainer
    trainer._data_connector.prepare_data()


def skip_prepare_data(trainer: Any) -> None:
    override(trainer._data_connector, "prepare_data", lambda: None)


def stop_schedulers(trainer: Any) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    override(epoch_loop, "_update_learning_rates", lambda **_: None)


def stop_validating_by_time(trainer: Any) -> bool:
    """Returns whether it did. Lightning can since 2.6."""
    was_timed = getattr(trainer, "_val_check_time_interval", None) is not None
    if was_timed:
        trainer._val_check_time_interval = None
    return was_timed


def end_epoch_here(trainer: Any) -> None:
    """For the end of a step, before Lightning decides whether to validate."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def validate_after_each_epoch_only(undo: ExitStack, trainer: Any) -> None:
    def is_due(*_: Any) -> bool:
        return trainer.enable_validation and trainer.is_last_batch

    undo.callback(override(trainer.fit_loop.epoch_loop, "_should_check_val_fx", is_due))


def limit_validation(undo: ExitStack, trainer: Any, limits: Callable[[list[float]], list[float]]) -> None:
    """Before each validation of a fit, `limits` is given each loader's batches, and returns how many to use."""
    loop, restore = trainer.fit_loop.epoch_loop.val_loop, ExitStack()

    @wrap(undo, loop, "reset")
    def reset(original: Any) -> None:
        restore.callback(override(loop, "_max_batches", limits(loop._max_batches)))
        original()

    @wrap(undo, loop, "run")
    def run(original: Any) -> Any:
        with restore:
            return original()


def checkpoint_periods(callback: Any, trainer: Any) -> tuple[int, int, Any, bool]:
    """A ModelCheckpoint's steps, epochs and time between saves, and whether an epoch's end or a validation saves."""
    at_epoch_end = callback._save_on_train_epoch_end
    if at_epoch_end is None:
        validates_each_epoch = trainer.check_val_every_n_epoch == 1 and trainer.val_check_interval == 1.0
        at_epoch_end = validates_each_epoch or not trainer.enable_validation
    return callback._every_n_train_steps, callback.every_n_epochs or 0, callback._train_time_interval, at_epoch_end


def ignore_signals(trainer: Any) -> None:
    override(trainer._signal_connector, "register_signal_handlers", lambda: None)


def begin_epoch_again(trainer: Any) -> None:
    """Forget that this fit was resumed, so that the epoch's loader is started anew."""
    loop = trainer.fit_loop
    loop.epoch_loop.batch_progress.reset_on_run()
    loop.restarting = loop._resuming_from_checkpoint = False


def without_hyperparameters(owner: Any) -> Undo:
    return override(owner, "_hparams", {})


def dump_checkpoint(trainer: Any, weights_only: bool | None) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


# Strategies.


def ddp_options(strategy: Any) -> dict[str, Any]:
    """The arguments for DistributedDataParallel, to read or change."""
    return strategy._ddp_kwargs


def syncs_batch_norm(strategy: Any) -> bool:
    return bool(getattr(strategy, "_layer_sync", None))


def release_module(trainer: Any) -> None:
    trainer.strategy._lightning_module = trainer.strategy.model = None
    trainer.strategy.optimizers = []


def adds_distributed_sampler(trainer: Any) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def without_devices(strategy: Any, ranks_exist: bool) -> Any:
    """A copy of a parallel strategy that keeps its options, and has no devices or plugins yet."""
    blank = copy.copy(strategy)
    blank.accelerator = blank.parallel_devices = blank.cluster_environment = None
    blank._precision_plugin = blank._checkpoint_io = None
    if ranks_exist and hasattr(blank, "_start_method"):
        blank._start_method = "popen"  # ddp_spawn would start them all again
    return blank


def connector_of(trainer: Any) -> Any:
    """The object that holds a trainer's accelerator, strategy and plugins."""
    return trainer._accelerator_connector


def set_connector(trainer: Any, connector: Any) -> None:
    trainer._accelerator_connector = connector


def hand_over(old: Any, new: Any) -> None:
    """Move the module, optimizers and schedulers from one strategy to another."""
    if new is not old:
        new._lightning_module = new.model = old._lightning_module
        new.optimizers, new.lr_scheduler_configs = old.optimizers, old.lr_scheduler_configs


def set_launcher(strategy: Any, launcher: Any) -> None:
    strategy._launcher = launcher


def is_tuner_run(trainer: Any) -> bool:
    """Whether the fit is that of `Tuner.lr_find` or `Tuner.scale_batch_size`."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def reconnect(trainer: Any, environment: Any = None, **placement: Any) -> None:
    """Give a trainer other `accelerator`, `devices`, `num_nodes` and `strategy`, and keep its other choices."""
    old = trainer._accelerator_connector
    plugins = [environment or old._cluster_environment_flag, old.checkpoint_io, old._precision_plugin_flag]
    trainer._accelerator_connector = type(old)(
        plugins=[plugin for plugin in plugins if plugin],
        precision=None if old._precision_plugin_flag else old._precision_flag,
        sync_batchnorm=bool(old._layer_sync),
        use_distributed_sampler=old.use_distributed_sampler,
        **placement,
    )


def has_chosen_precision(trainer: Any) -> bool:
    connector = trainer._accelerator_connector
    return bool(connector._precision_plugin_flag) or connector._precision_flag != "32-true"
