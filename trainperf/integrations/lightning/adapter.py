"""Answer a `Run`'s questions about a Lightning Trainer."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from trainperf._utils import torch_internals
from trainperf._utils.patch import override
from trainperf._utils.source import is_library, names_used
from trainperf._utils.world import World
from trainperf.core.adapter import Adapter
from trainperf.data.loader.context import LoaderContext
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.added_ranks import WorldSizeReaders
from trainperf.integrations.lightning.amp import Mixed, skipped_last_step
from trainperf.integrations.lightning.placement import Placement
from trainperf.integrations.lightning.sharding import ShardedStrategy
from trainperf.records import metrics

_STEPS = {"train": "training_step", "validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


class LightningAdapter(Adapter):
    def __init__(self, trainer: Any) -> None:
        attachment, self.trainer = trainer.trainperf, trainer
        own, tensor_parallel = attachment.own_placement, attachment.settings.tensor_parallel
        overrides_ranks = Placement.of(trainer).ranks != own.ranks or tensor_parallel > 1
        world = World(trainer.world_size, tensor_parallel, own.ranks if overrides_ranks else None)
        super().__init__(trainer.strategy.root_device, world)
        self.is_training, self.step_methods = trainer.state.fn == "fit", _STEPS
        self.is_sharded, self.is_sharded_by_script = (
            isinstance(trainer.strategy, ShardedStrategy),
            own.strategy != "ddp",
        )
        self.world_size_readers = WorldSizeReaders(trainer, own)
        self.has_begun_backward = False  # on the current batch

    @property
    def epoch(self) -> int:
        return self.trainer.current_epoch

    @property
    def global_step(self) -> int:
        return self.trainer.global_step

    @property
    def is_last_batch(self) -> bool:
        return self.trainer.is_last_batch

    @property
    def may_accumulate(self) -> bool:
        return internals.may_accumulate(self.trainer)

    @property
    def is_accumulating(self) -> bool:
        return internals.accumulates(self.trainer)

    @property
    def skipped_step(self) -> bool:
        return skipped_last_step(self.trainer)

    def loader_context(self) -> LoaderContext:
        trainer = self.trainer
        hooks = internals.part_of(trainer, "core.hooks").DataHooks
        owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]
        methods = [(getattr(owner, name), getattr(hooks, name)) for owner in owners for name in _TRANSFER_HOOKS]
        return LoaderContext(
            device=self.device,
            world=self.world,
            local_ranks=trainer.num_devices,
            original_batch_size=self.world_size_readers.original_batch_size,
            accumulation=trainer.accumulate_grad_batches,
            adds_distributed_sampler=internals.adds_distributed_sampler(trainer),
            has_transfer_hooks=any(getattr(method, "__func__", None) is not default for method, default in methods),
            epoch=lambda: -1 if trainer.sanity_checking else trainer.current_epoch,
        )

    @property
    def manual_optimization(self) -> bool:
        return not self.trainer.lightning_module.automatic_optimization

    @property
    def has_several_loaders(self) -> bool:
        return len(internals.training_loaders(self.trainer)) > 1

    def why_no_replay(self, stage: str) -> str | None:
        if stage == "train" and self.manual_optimization:
            return "it steps the optimizer itself, and so cannot be run as an experiment"
        return "it fetches its own batches" if self._takes_iterator(stage) else None

    def check_splitting(self, uses_micro_batches: bool) -> None:
        strategy = self.trainer.strategy
        if self._takes_iterator("train"):
            raise Unsupported("micro_batch_size and devices cannot split a training_step that takes dataloader_iter.")
        if not uses_micro_batches:
            return
        if self.manual_optimization:
            raise Unsupported(
                "micro_batch_size needs automatic optimization, and this module uses manual optimization."
            )
        if strategy.handles_gradient_accumulation:
            raise Unsupported(
                f"micro_batch_size cannot be used with {type(strategy).__name__}, which accumulates itself."
            )
        if getattr(strategy.model, "static_graph", False):
            raise Unsupported("micro_batch_size cannot accumulate under DDP's static_graph=True. Remove one of them.")

    def _takes_iterator(self, stage: str) -> bool:
        return "dataloader_iter" in inspect.signature(getattr(self.trainer.lightning_module, _STEPS[stage])).parameters

    def uses_output(self, stage: str) -> bool:
        name = f"on_{'validation' if stage == 'validate' else stage}_batch_end"
        hooks = (getattr(owner, name) for owner in (self.trainer.lightning_module, *self.trainer.callbacks))
        return stage == "predict" or not all(is_library(getattr(hook, "__module__", None)) for hook in hooks)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        plugin, is_evaluating = self.trainer.precision_plugin, self.trainer.evaluating or self.trainer.sanity_checking
        return plugin.val_step_context() if is_evaluating else plugin.train_step_context()

    @property
    def loss_scale(self) -> float:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return scaler.get_scale() if scaler else 1

    def stateful_objects(self) -> list[Any]:
        trainer = self.trainer
        own = (each for each in (*trainer.callbacks, trainer.datamodule) if not is_library(type(each).__module__))
        return [*own, *(config.scheduler for config in trainer.lr_scheduler_configs), *self._data_in_reach()]

    def _data_in_reach(self) -> Iterator[Any]:
        """A step may tell its dataset or sampler which samples are hard. Saving them for any other would be slow."""
        code = getattr(inspect.unwrap(self.trainer.lightning_module.training_step), "__code__", None)
        for loader in internals.training_loaders(self.trainer) if code and _names_data(code) else ():
            yield from (getattr(loader, name, None) for name in ("sampler", "batch_sampler"))
            while (loader := getattr(loader, "__dict__", {}).get("dataset")) is not None:  # as in a Subset
                yield loader

    @contextlib.contextmanager
    def hold_optimizers(
        self, backward: Callable[..., None], step: Callable[[torch.optim.Optimizer], None]
    ) -> Iterator[None]:
        def held_step(optimizer: torch.optim.Optimizer, closure: Any = None, **_: Any) -> Any:
            output = closure() if closure else None
            step(optimizer)
            return output

        with contextlib.ExitStack() as undo:
            undo.callback(override(self.trainer.lightning_module, "manual_backward", backward))
            for optimizer in (*self.trainer.optimizers, *internals.optimizer_wrappers(self.trainer)):
                undo.callback(override(optimizer, "step", functools.partial(held_step, optimizer)))
            yield

    def can_retry(self) -> bool:
        """With several ranks, only if this one has not yet taken part in a collective of the step."""
        if self.world.size == 1:
            return True
        syncs = any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in self.trainer.lightning_module.modules())
        return not (syncs or self.is_sharded or self.is_sharded_by_script or self.has_begun_backward)

    def prepare_retry(self) -> None:
        if isinstance(self.wrapped_model, torch.nn.parallel.DistributedDataParallel):
            self.wrapped_model.require_forward_param_sync = False  # the buffers have been broadcast for this batch

    def transfer(self, batch: Any) -> Any:
        return internals.transfer_batch(self.trainer, batch)

    @contextlib.contextmanager
    def capture_logs(self, logged: dict[str, dict[str, Any]]) -> Iterator[None]:
        module = self.trainer.lightning_module

        def record(name: str, value: Any, *args: Any, **options: Any) -> None:
            if args:
                names = list(inspect.signature(type(module).log).parameters)[3:]
                options = dict(zip(names, args, strict=False)) | options
            logged[name] = {"value": value.detach().clone() if torch.is_tensor(value) else value, **options}

        with contextlib.ExitStack() as undo:
            undo.callback(override(module, "log", record))
            yield

    @contextlib.contextmanager
    def mute_loggers(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(internals.replace_loggers(self.trainer, list(map(_MutedLogger, self.trainer.loggers))))
            undo.callback(setattr, self.trainer, "should_stop", self.trainer.should_stop)
            yield

    def log(self, name: str, **arguments: Any) -> None:
        self.trainer.lightning_module.log(name, **arguments)

    @property
    def wrapped_model(self) -> torch.nn.Module:
        return self.trainer.strategy.model

    def device_mesh(self) -> DeviceMesh | None:
        is_done = any(map(torch_internals.is_sharded, self.trainer.lightning_module.parameters()))
        return self.trainer.strategy.make_mesh() if self.is_sharded and not is_done else None

    def barrier(self) -> None:
        self.trainer.strategy.barrier()

    def child_ranks(self) -> list[int]:
        return [process.pid for process in getattr(self.trainer.strategy.launcher, "procs", [])]

    @property
    def log_interval(self) -> int:
        return self.trainer.log_every_n_steps or 1000

    def log_metrics(self, figures: dict[str, float]) -> None:
        trainer = self.trainer
        # If the module logs a metric of the same name, that one is kept.
        figures = {key: value for key, value in figures.items() if key not in trainer.logged_metrics}
        for logger in trainer.loggers:
            with trainer.trainperf.monitor.measuring(f"What goes to {type(logger).__name__}"):
                logger.log_metrics(figures, step=internals.logged_step(trainer))

    def loss_scaling_metrics(self) -> dict[str, float]:
        plugin = self.trainer.precision_plugin
        if getattr(plugin, "scaler", None) is None:
            return {}
        skipped = {metrics.SKIPPED_STEPS: plugin.skipped_steps} if isinstance(plugin, Mixed) else {}
        return {metrics.LOSS_SCALE: plugin.scaler.get_scale(), **skipped}


@functools.cache
def _names_data(code: types.CodeType) -> bool:
    return any(word in name for name in names_used(code) for word in ("dataset", "sampler", "datamodule", "train_data"))


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class _MutedLogger:
    """Answers as the logger does, and logs nothing."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._logger)

    def __getattr__(self, name: str) -> Any:
        if name == "experiment":
            return internals.part_of(self._logger, "loggers.logger").DummyLogger().experiment
        value = getattr(self._logger, name)
        return _ignore if name.startswith("log") and callable(value) else value
