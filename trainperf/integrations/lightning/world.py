"""The ranks of a run, set against those that the project chose for itself."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from trainperf._utils.patch import wrap
from trainperf._utils.rng import global_random_state
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.placement import Placement

# Readers of the world size that must always get the true one.
_FRAMEWORKS = ("lightning.", "lightning_fabric.", "pytorch_lightning.", "torch.", "torchmetrics.", "trainperf.")


@dataclass(eq=False)
class World:
    trainer: Any
    own: Placement
    tensor_parallel: int
    _was_read: bool = False
    _pretending: bool = False
    _data_before_setup: Any = field(default=None, repr=False)

    @property
    def ranks(self) -> int:
        """Ranks that see different data."""
        return self.trainer.world_size // self.tensor_parallel

    @property
    def rank(self) -> int:
        return self.trainer.global_rank // self.tensor_parallel

    @functools.cached_property
    def is_ours(self) -> bool:
        """Whether the settings changed the ranks. They then share the batch that the project's own would see."""
        return Placement.of(self.trainer).ranks != self.own.ranks or self.tensor_parallel > 1

    @property
    def own_ranks(self) -> int:
        """The ranks that each take one of the project's batches in a step."""
        return self.own.ranks if self.is_ours else self.ranks

    def gather(self, value: Any) -> list[Any]:
        """The value that each rank passed."""
        if self.trainer.world_size == 1:
            return [value]
        gathered = [None] * self.trainer.world_size
        with torch.inference_mode(False):
            dist.all_gather_object(gathered, value)
        return gathered

    def watch_readers(self, undo: ExitStack) -> None:
        """Notice a project that sizes its batch or its learning rate by the number of devices.

        The global batch does not change with our ranks, so `configure_optimizers` is told the project's own.
        """
        trainer, own = self.trainer, self.own
        source = internals.training_data_source(trainer)
        self._data_before_setup = _twin(source) if hasattr(source, "train_dataloader") else None
        sizes = {"world_size": own.ranks, "num_devices": own.on_node, "num_nodes": own.num_nodes}
        patches = undo.enter_context(ExitStack())
        for name, size in sizes.items():
            watched = property(self._watched(getattr(type(trainer), name).fget, size))
            patches.enter_context(mock.patch.object(type(trainer), name, watched))
        patches.enter_context(mock.patch.object(dist, "get_world_size", self._watched(dist.get_world_size, own.ranks)))

        @wrap(undo, trainer.strategy, "setup_optimizers")
        def configure(original: Any, *args: Any) -> None:
            with self._pretend(True):
                original(*args)

        @wrap(undo, trainer.fit_loop, "setup_data")
        def load(original: Any) -> None:
            with self._pretend(False):  # `estimated_stepping_batches` asks for the loader in configure_optimizers
                original()

        @wrap(undo, trainer.fit_loop, "advance")
        def train(original: Any) -> None:
            if not trainer.reload_dataloaders_every_n_epochs:
                patches.close()
            original()

    def own_loader(self) -> Any | None:
        """The training loader as the project makes it on its own ranks, if it may depend on their number."""
        if not self._was_read or self._data_before_setup is None:
            return None
        restore_random = global_random_state(self.trainer.strategy.root_device)
        first_rank = mock.patch.object(type(self.trainer), "global_rank", 0)
        with self._pretend(True), first_rank, mock.patch.object(dist, "get_rank", lambda group=None: 0):
            data = _twin(self._data_before_setup)
            data.trainer = self.trainer
            data.setup("fit")
            loader = data.train_dataloader()
        restore_random()
        return loader

    def _watched(self, read: Callable[..., int], own_value: int) -> Callable[..., int]:
        def watched(*args: Any, **kwargs: Any) -> int:
            if f"{sys._getframe(1).f_globals.get('__name__')}.".startswith(_FRAMEWORKS):
                return read(*args, **kwargs)
            self._was_read = True
            return own_value if self._pretending else read(*args, **kwargs)

        return watched

    @contextlib.contextmanager
    def _pretend(self, pretending: bool) -> Iterator[None]:
        before, self._pretending = self._pretending, pretending
        try:
            yield
        finally:
            self._pretending = before


def _twin(source: Any) -> Any:
    """A copy on which `setup` can run without touching the original. Data sets and layers are shared."""
    twin = copy.copy(source)
    for name, value in vars(twin).items():
        if isinstance(value, dict | list | set):
            vars(twin)[name] = copy.copy(value)
    return twin
