"""A lightning.Trainer that applies Settings to any LightningModule and its loaders."""

from contextlib import ExitStack
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from torch import nn

from trainperf import values
from trainperf.applied import Ledger
from trainperf.errors import ConfigError, Unsupported
from trainperf.notes import NoteKind
from trainperf.rules import check_rules
from trainperf.settings import Settings
from trainperf.techniques.attention import explain_missing_kernel
from trainperf.techniques.channels_last import explain_broken_view
from trainperf.techniques.order import Techniques, apply_to_model, apply_to_optimizers, apply_to_process
from trainperf.techniques.precision import has_hardware
from trainperf.techniques.undo import override
from trainperf.trainer import hooks
from trainperf.trainer.arguments import lightning_arguments
from trainperf.trainer.checkpoints import save_sharded
from trainperf.trainer.loaders import Loaders
from trainperf.trainer.monitor import Monitor
from trainperf.trainer.sharding import ShardedStrategy


class Trainer(lightning.Trainer):
    """Takes Lightning's own arguments too, with Lightning's meaning.

    Args:
        settings: How to train. The default changes nothing.
        blocks: Class names or paths (`layers.*`) of the modules to checkpoint and shard. Default: the repeated ones.
        memory_budget: A limit on `memory/peak_mb`, such as "16GB". `micro_batch_size="auto"` keeps within it.
        sharded_checkpoints: Save folders to which each rank writes its own shards, in place of single files.
    """

    callbacks: list[lightning.Callback]

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        blocks: list[str] | None = None,
        memory_budget: str | int | None = None,
        sharded_checkpoints: bool = False,
        **arguments: Any,
    ) -> None:
        if not isinstance(settings, Settings | None):
            raise ConfigError(f"Trainer takes Settings first, not {type(settings).__name__}: Trainer(Settings(...)).")
        self.settings = settings or Settings()
        self._blocks, self._sharded_checkpoints, self._given = blocks, sharded_checkpoints, arguments
        arguments, self._precision = lightning_arguments(self.settings, arguments)
        super().__init__(**arguments)
        check_rules(self.settings, self.world_size, training=False)
        self._applied = Ledger(self.settings)
        budget = values.parsed("memory_budget", memory_budget, values.optional(values.size))
        self._monitor = Monitor(Loaders(self, self.settings, self._applied), budget)
        self.callbacks.insert(0, self._monitor)
        self._fused: list[Any] = []

    @property
    def metrics(self) -> dict[str, float]:
        """Speed, memory and loss scaling in the latest fit, under the usual names."""
        return dict(self._monitor.metrics)

    @property
    def applied(self) -> dict[str, Any]:
        """The value that each setting really had."""
        return self._applied.applied.as_dict()

    @property
    def no_effect(self) -> dict[str, str]:
        """The settings that changed nothing here, each with the reason."""
        return dict(self._applied.no_effect)

    @property
    def notes(self) -> list[str]:
        """Where the settings changed the maths, or are likely to disappoint."""
        return list(self._applied.notes)

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
        with ExitStack() as undo:
            # A run that resumes from this file decides for itself whether to fuse.
            for group in self._fused:
                undo.callback(group.update, fused=group["fused"])
                group["fused"] = None
            if self._sharded_checkpoints:
                save_sharded(self._checkpoint_connector.dump_checkpoint(weights_only), filepath, self.strategy)
                self.strategy.barrier()
            else:
                super().save_checkpoint(filepath, weights_only, storage_options)

    def _run(self, model: lightning.LightningModule, *args: Any, **kwargs: Any) -> Any:
        """Lightning calls this for fit, validate, test and predict, in every rank, however they were started."""
        applied, loaders = self._applied, self._monitor.loaders
        if self.state.fn == TrainerFn.FITTING:
            check_rules(self.settings, self.world_size)
            applied.record(**self.settings.as_dict())
            applied.no_effect, applied.notes = {}, []
        changes = Techniques(applied)
        started: list[bool] = []
        with changes.undo as undo:
            undo.callback(self._fused.clear)
            undo.callback(override(self, "accumulate_grad_batches", self.accumulate_grad_batches))
            undo.callback(override(self, "limit_train_batches", self.limit_train_batches))
            undo.callback(override(self, "val_check_interval", self.val_check_interval))
            hooks.time_steps(undo, self, self._monitor)
            hooks.hold_schedulers_on_skipped_steps(undo, self)
            hooks.read_sharded_checkpoints(undo, self)

            if loaders.owns_ranks:
                hooks.keep_random_state_at_start(undo, self)

            @hooks.wrap(undo, self.strategy, "setup")
            def setup(original: Any, trainer: Trainer) -> None:
                # configure_model has run and weights are restored; DDP and the optimizers are yet to come.
                self._prepare_model(changes)
                original(trainer)

            @hooks.wrap(undo, self._data_connector, "_prepare_dataloader")
            def prepare(original: Any, loader: Any, shuffle: bool, mode: RunningStage) -> Any:
                before = self.accumulate_grad_batches
                loader = loaders.prepare(self._source(loader), mode, lambda own: original(own, shuffle, mode))
                self._count_whole_batches(self.accumulate_grad_batches // before)
                return loader

            @hooks.wrap(undo, self.fit_loop, "on_run_start")
            def start(original: Any) -> None:
                if not started:  # Lightning's tuners run the loop more than once
                    started.append(True)
                    self._prepare_steps(changes)
                original()

            try:
                return super()._run(model, *args, **kwargs)
            except RuntimeError as error:
                if explained := self._explain(error):
                    raise explained from error
                raise

    def _source(self, loader: Any) -> Any:
        return loader

    def _prepare_model(self, changes: Techniques) -> None:
        settings, applied, strategy = self.settings, self._applied, self.strategy
        module, device, loaders = self.lightning_module, strategy.root_device, self._monitor.loaders
        applied.record(precision=self._precision)
        if self._precision in ("bf16", "fp16") and not has_hardware(self._precision, device):
            applied.note(
                NoteKind.EMULATED, f"{self._precision} is emulated: this device has no {self._precision} instructions."
            )
        if settings.strategy == "fsdp" and loaders.ranks == 1:
            applied.skip("strategy", "there is one data-parallel rank, so nothing to shard over")
        if settings.micro_batch_size == "auto" and self.state.fn == TrainerFn.FITTING:
            from trainperf.trainer.autosize import largest_micro_batch

            applied.record(micro_batch_size=largest_micro_batch(self))
        apply_to_process(changes, device)
        already_sharded = any(hasattr(param, "placements") for param in module.parameters())
        if not (already_sharded and isinstance(strategy, ShardedStrategy)):
            mesh = strategy.make_mesh() if isinstance(strategy, ShardedStrategy) else None
            # A compiled loss hides its count of valid tokens.
            counts_tokens = loaders.resizes and any(isinstance(m, nn.Embedding) for m in module.modules())
            apply_to_model(changes, module, device, self._blocks, mesh, keep_loss_visible=counts_tokens)
        if applied.applied.channels_last:
            hooks.convert_inputs(changes.undo, self)
        if loaders.owns_ranks and isinstance(strategy, DDPStrategy):
            # What trains on one device must train on several, spare heads and GANs included.
            strategy._ddp_kwargs = {
                "find_unused_parameters": True,
                "gradient_as_bucket_view": True,
            } | strategy._ddp_kwargs
        applied.record(threads=torch.get_num_threads(), accelerator=device.type)
        applied.record(devices=self.num_devices, num_nodes=self.num_nodes)

    def _count_whole_batches(self, pieces: int) -> None:
        """Limits given in batches go on meaning the user's batches, now that each is `pieces` micro-batches."""
        for name in ("limit_train_batches", "val_check_interval"):
            if isinstance(getattr(self, name), int):
                setattr(self, name, getattr(self, name) * pieces)

    def _prepare_steps(self, changes: Techniques) -> None:
        module, loaders = self.lightning_module, self._monitor.loaders
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups if not group.get("fused")]
        apply_to_optimizers(changes, module, self.optimizers)
        self._fused += [group for group in groups if group.get("fused")]
        split, combined = loaders.split, self.fit_loop._combined_loader
        if split is None or combined is None:
            return
        if len(combined.flattened) > 1:
            raise Unsupported(
                "batch_size, micro_batch_size and devices need one training loader, and there are several."
            )
        if split.accumulate > 1 and any(isinstance(c, GradientAccumulationScheduler) for c in self.callbacks):
            raise ConfigError("micro_batch_size and GradientAccumulationScheduler decide the same thing. Keep one.")
        if split.accumulate * split.ranks == 1:
            return
        if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in module.modules()):
            self._applied.note(
                NoteKind.BATCH_NORM, "BatchNorm sees only part of each batch, so this is not quite the same training."
            )
        if module.automatic_optimization:
            hooks.weight_losses(changes.undo, self, self._monitor)
        if loaders.rank:
            # With one seed, every rank would draw the same dropout masks and noise.
            torch.manual_seed((torch.initial_seed() + 1_000_003 * loaders.rank) % 2**63)

    def _explain(self, error: RuntimeError) -> Unsupported | None:
        if self._applied.applied.channels_last and (explained := explain_broken_view(error)):
            return explained
        if self._precision in ("bf16", "fp16") and "could not create a primitive" in str(error):
            cause = str(error).partition(". ")[0]
            return Unsupported(
                f"precision={self._precision}: this CPU has no kernel for the model ({cause}). Use fp32."
            )
        if self.settings.attention != "auto":
            return explain_missing_kernel(error, self.settings.attention)
        return None
