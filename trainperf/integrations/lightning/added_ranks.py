"""Keep a project that was written for other ranks than the settings give from noticing the change."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from trainperf._utils.patch import override, wrap
from trainperf._utils.rng import preserve_rng
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader.rebuild import batch_size_of
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.placement import Placement
from trainperf.integrations.lightning.shared_data import share_one_dataset
from trainperf.records.notes import NoteKind

# Readers of the world size that must always get the true one.
_FRAMEWORKS = ("lightning.", "lightning_fabric.", "pytorch_lightning.", "torch.", "torchmetrics.", "trainperf.")


def act_as_one_device(undo: ExitStack, trainer: Any) -> None:
    strategy = trainer.strategy

    @wrap(undo, strategy, "setup_environment")
    def join(original: Any) -> None:
        # Lightning seeds again when it joins the ranks, which would shuffle the data unlike one device does.
        with preserve_rng(torch.device("cpu")):
            original()

    if trainer.world_size == 1:
        return
    if trainer.trainperf.own_placement.ranks == 1:
        share_one_dataset(undo, trainer)

    @internals.around_plateau_metric(undo, trainer)
    def agree(original: Any, name: str) -> Any:
        # Logged without sync_dist, it would differ by rank, and then so would the learning rates.
        value = original(name)
        return value if value is None else strategy.reduce(value.to(strategy.root_device, copy=True))

    if isinstance(strategy, internals.part_of(trainer, "strategies").DDPStrategy):
        options = internals.ddp_options(strategy)
        if not options.get("static_graph"):
            options["find_unused_parameters"] = True  # spare heads, GANs, and layers that some batches skip
        options.setdefault("gradient_as_bucket_view", True)


def log_over_all_ranks(undo: ExitStack, trainer: Any) -> None:
    """An ImageLoader splits an evaluation over the ranks, where any other loader runs whole on each."""

    def run(original: Any) -> Any:
        with ExitStack() as patches:
            wrap(patches, trainer.lightning_module, "log")(functools.partial(_log, trainer))
            return original()

    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        wrap(undo, loop, "run")(run)


def _log(trainer: Any, original: Any, *args: Any, **options: Any) -> Any:
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    is_split = any(isinstance(each, ImageLoader) for each in (loaders if isinstance(loaders, list) else [loaders]))
    if is_split and len(args) <= 2 and not options.get("rank_zero_only"):
        options["sync_dist"] = True
    return original(*args, **options)


class WorldSizeReaders:
    """Handles a project that sizes its batch or its learning rate by the number of devices."""

    def __init__(self, trainer: Any, own: Placement) -> None:
        self.trainer, self.own = trainer, own
        self.original_batch_size = functools.cache(self._original_batch_size)
        self._was_read = self._pretending = False
        self._data_before_setup: Any = None

    def watch(self, undo: ExitStack) -> None:
        """The global batch stays as it was, so `configure_optimizers` is told the project's own number of ranks."""
        trainer, own = self.trainer, self.own
        source = internals.training_data_source(trainer)
        self._data_before_setup = _copy_for_setup(source) if hasattr(source, "train_dataloader") else None
        patches = undo.enter_context(ExitStack())
        for name, size in {"world_size": own.ranks, "num_devices": own.on_node, "num_nodes": own.num_nodes}.items():
            watched = property(self._watched(getattr(type(trainer), name).fget, size))
            patches.callback(override(type(trainer), name, watched))
        patches.callback(override(dist, "get_world_size", self._watched(dist.get_world_size, own.ranks)))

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

    def _original_batch_size(self, size: int) -> int:
        """The batch size that the project chooses on its own ranks. It may have divided `size` by the new ones."""
        if not self._was_read or self._data_before_setup is None:
            return size
        try:
            with ExitStack() as undo, self._pretend(True), preserve_rng(self.trainer.strategy.root_device):
                undo.callback(override(type(self.trainer), "global_rank", 0))
                undo.callback(override(dist, "get_rank", lambda group=None: 0))
                data = _copy_for_setup(self._data_before_setup)
                data.trainer = self.trainer
                data.setup("fit")
                return batch_size_of(data.train_dataloader()) or size
        except Exception as error:
            self.trainer.trainperf.ledger.note(
                NoteKind.UNCERTAIN,
                f"The project reads the number of devices, and making its loader again failed ({error!r}). "
                f"Its batch is taken to be {size}; if it has divided that already, give batch_size.",
            )
            return size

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


def _copy_for_setup(source: Any) -> Any:
    """A copy on which `setup` can run without touching the original. Datasets and layers are shared."""
    copied = copy.copy(source)
    for name, value in vars(copied).items():
        if isinstance(value, dict | list | set):
            vars(copied)[name] = copy.copy(value)
    return copied
