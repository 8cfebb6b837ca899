"""Describe a Lightning Trainer to the framework-free `LoaderManager`, and hand it each training batch."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.data.batching import Share
from trainperf.data.loader.context import LoaderContext
from trainperf.data.loader.interceptor import BatchInfo
from trainperf.data.loader.manager import LoaderManager
from trainperf.data.loader.rebuild import batch_size_of
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.world import World
from trainperf.measure.batches import count_samples
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")


class Loaders:
    def __init__(self, world: World, ledger: Ledger, undo: ExitStack) -> None:
        self.world, self.trainer, self.ledger, self.asked, self._undo = world, world.trainer, ledger, ledger.asked, undo
        self._original_batch_size = functools.cache(self._find_original_batch_size)
        self._is_receiving = False
        self.manager = LoaderManager(ledger, undo, self._context())

    def prepare(self, loader: Any, stage: Any, add_sampler: Callable[[Any], Any]) -> Any:
        stage = "validate" if stage == "sanity_check" else str(getattr(stage, "value", stage))
        self.manager.context = self._context()
        loader = self.manager.prepare(loader, stage, add_sampler)
        self._check_optimization()
        if self.manager.train.interceptor and not self._is_receiving:
            self._is_receiving = True
            wrap(self._undo, self.trainer.precision_plugin, "convert_input")(self._receive)
        return loader

    def share_of(self, batch: Any, position: int) -> Share:
        return self.manager.share(lambda: count_samples(batch, self.train, position))

    def limit_micro_batches(self, size: int | None) -> None:
        self.manager.set_micro_batch_size(size)
        self._check_optimization()

    def _receive(self, original: Any, batch: Any) -> Any:
        if self.trainer.training and len(internals.training_loaders(self.trainer)) == 1:
            self.manager.receive(batch)
        return original(batch)

    def _check_optimization(self) -> None:
        if self.manager.uses_micro_batches and not self.trainer.lightning_module.automatic_optimization:
            raise Unsupported("micro_batch_size needs automatic optimization, and this module steps by hand.")

    def _context(self) -> LoaderContext:
        trainer, world = self.trainer, self.world
        return LoaderContext(
            device=trainer.strategy.root_device,
            rank=world.rank,
            ranks=world.ranks,
            tensor_parallel=world.tensor_parallel,
            local_ranks=trainer.num_devices,
            original_ranks=world.own_ranks if world.is_ours else None,
            original_batch_size=self._original_batch_size,
            accumulation=trainer.accumulate_grad_batches,
            adds_distributed_sampler=internals.adds_distributed_sampler(trainer),
            has_transfer_hooks=self._has_transfer_hooks(),
            epoch=lambda: -1 if trainer.sanity_checking else trainer.current_epoch,
        )

    def _has_transfer_hooks(self) -> bool:
        hooks = internals.part_of(self.trainer, "core.hooks").DataHooks
        owners = [owner for owner in (self.trainer.lightning_module, self.trainer.datamodule) if owner is not None]
        methods = [(getattr(owner, name), getattr(hooks, name)) for owner in owners for name in _TRANSFER_HOOKS]
        return any(getattr(method, "__func__", None) is not default for method, default in methods)

    def _find_original_batch_size(self, size: int) -> int:
        """The project may have divided its batch by the number of devices, which the settings have changed."""
        try:
            return batch_size_of(self.world.own_loader()) or size
        except Exception as error:
            self.ledger.note(
                NoteKind.UNCERTAIN,
                f"The project reads the number of devices, and making its loader again failed ({error!r}). "
                f"Its batch is taken to be {size}; if it has divided that already, give batch_size.",
            )
            return size

    # What the rest of the adapter reads of the manager.
    train = property(lambda self: self.manager.train.loader)
    in_flight = property(lambda self: self.manager.train.prefetched_batches)
    fill_seconds = property(lambda self: self.manager.cache_fill_seconds)
    micro = property(lambda self: self.manager.micro_batch_size)
    may_split = property(lambda self: self.manager.may_split)
    resizes = property(lambda self: self.manager.resizes)
    splits_steps = property(lambda self: self.manager.uses_micro_batches)
    collates_itself = property(lambda self: self.manager.has_custom_collate)
    size_of = staticmethod(batch_size_of)

    @property
    def arrival(self) -> BatchInfo:
        return self.manager.batch_info

    @arrival.setter
    def arrival(self, info: BatchInfo) -> None:
        self.manager.batch_info = info

    def whole_batch(self, loader: Any) -> int | None:
        return self.manager.global_batch_size(loader)
