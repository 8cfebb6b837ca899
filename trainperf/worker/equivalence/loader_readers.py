"""Do the loaders under some of the settings feed what plain Lightning's do?

These fits run the project's hooks for the start of training and of each epoch, and read the loader without training.
"""

import itertools
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from trainperf._utils.fingerprint import fingerprint
from trainperf._utils.optional import np
from trainperf._utils.patch import wrap
from trainperf._utils.tree import tensors_in
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader import rebuild
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.worker.equivalence.plan import CheckPlan
from trainperf.worker.equivalence.short_fits import FitObserver, seed_all

EPOCHS = 3
MOST_KEYS = 200_000
_PROBE_SAMPLES = 8
_IMAGE_BATCHES, _THUMBNAIL = 2, 4


@dataclass(eq=False)
class LoaderReader(FitObserver):
    """Takes the place of each epoch's training. `epochs` holds what `read` made of each."""

    plan: CheckPlan
    seed: int
    epochs: list[Any] = field(default_factory=list)
    switched_off: dict[str, str] = field(default_factory=dict)  # by the loader's own checks, as in a real run

    def read(self, trainer: Any, batches: Any) -> Any:
        raise NotImplementedError

    def prepare(self, undo: ExitStack, trainer: Any, module: Any) -> None:
        trainer.limit_train_batches, trainer.limit_val_batches, trainer.val_check_interval = 1.0, 0, 1.0
        trainer.fit_loop.max_epochs = max(EPOCHS, trainer.max_epochs) if trainer.max_epochs > 0 else -1
        seed_all(self.seed + (0 if self.plan.adds_ranks else trainer.global_rank), trainer.strategy.root_device)

        @wrap(undo, trainer.fit_loop.epoch_loop, "run")
        def read_epoch(original: Any, fetcher: Any) -> None:
            trainer.fit_loop.epoch_loop.on_run_start(fetcher)
            self.epochs.append(self.read(trainer, (batch for batch, *_ in iter(lambda: next(fetcher), None))))
            if hasattr(trainer, "trainperf"):
                self.switched_off = dict(trainer.trainperf.ledger.switched_off)
            if len(self.epochs) == min(EPOCHS, self.plan.real_epochs):
                raise Done

        @wrap(undo, trainer.fit_loop, "on_advance_end")
        def end_epoch(original: Any) -> None:
            # The hooks for an epoch's end expect steps to have run.
            trainer.fit_loop.epoch_progress.increment_processed()
            trainer.fit_loop.epoch_progress.increment_completed()


class TensorDigest(NamedTuple):
    """Fused transforms and DALI round differently, so images also have thumbnails."""

    digest: str
    thumbnails: np.ndarray | None


class KeyReader(LoaderReader):
    """The keys that each batch of an epoch asks its dataset for. No sample is loaded."""

    def loader(self, undo: ExitStack, trainer: Any, loader: Any, training: bool) -> Any:
        if not isinstance(loader, DataLoader):
            return rebuild.without_workers(loader)
        rebuild.modify(undo, loader, rebuild.NO_WORKERS)  # in place, since hooks may hold it
        return loader

    def read(self, trainer: Any, batches: Any) -> list[list[str]] | None:
        loader = trainer.train_dataloader
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        if is_stream or not isinstance(loader, DataLoader | ImageLoader):
            return None
        keys = loader.batch_sampler or ([key] for key in loader.sampler)
        most = MOST_KEYS // (self.plan.real_batch or 1000) + 1
        return [[str(key) for key in batch] for batch in itertools.islice(keys, most)]


@dataclass(eq=False)
class ProbeReader(LoaderReader):
    """Digests of batches that all ask for the same few samples, so that only augmentation tells them apart."""

    batches: int = 0  # in an epoch, over all ranks
    keys: dict[int, list[Any]] = field(default_factory=dict)  # for each loader, chosen by the first fit

    def __post_init__(self) -> None:
        self._loads: Counter[int] = Counter()

    def loader(self, undo: ExitStack, trainer: Any, loader: Any, training: bool) -> Any:
        if not training or not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return loader
        self._loads[trainer.current_epoch] += 1
        is_batched = loader.batch_sampler is not None
        first = next(iter(loader.batch_sampler)) if loader.batch_sampler is not None else [next(iter(loader.sampler))]
        chosen = itertools.islice(itertools.cycle(first), probe_size(self.plan))
        keys = self.keys.setdefault(self._loads[trainer.current_epoch], list(chosen))
        ranks = self._ranks(trainer)
        is_shared_out = self.plan.adds_ranks and not rebuild.shards_itself(loader)
        batch = [key for key in keys for _ in range(ranks if is_shared_out else 1)]
        batches = [batch] * (self.batches // ranks)
        order: Any = [key for batch in batches for key in batch]
        # Lightning and the settings leave a distributed sampler's share alone.
        changes: dict[str, Any] = {"sampler": order if is_shared_out else _FixedOrder(order)}
        if rebuild.batch_size_of(loader):
            changes |= {"batch_size": len(batch), "batch_sampler": BatchSampler(changes["sampler"], len(batch), False)}
        elif is_batched:
            changes["batch_sampler"] = batches if is_shared_out else _FixedOrder(batches)
        rebuild.modify(undo, loader, changes)
        return loader

    def read(self, trainer: Any, batches: Any) -> list[tuple["TensorDigest", ...]]:
        """Each tensor of each batch."""
        chosen = itertools.islice(batches, self.batches // self._ranks(trainer))
        return [tuple(TensorDigest(fingerprint(t), _thumbnails(t)) for t in tensors_in(batch)) for batch in chosen]

    def _ranks(self, trainer: Any) -> int:
        return self.plan.data_ranks if trainer.world_size > 1 else 1


class ImageReader(LoaderReader):
    """The labels and thumbnails of the first batches. Decoders round differently, so pixels cannot be hashed."""

    def read(self, trainer: Any, batches: Any) -> tuple[np.ndarray, np.ndarray]:
        images, labels = (torch.cat(parts) for parts in zip(*itertools.islice(batches, _IMAGE_BATCHES), strict=True))
        return labels.cpu().numpy(), torch.nn.functional.adaptive_avg_pool2d(images, _THUMBNAIL).cpu().numpy()


class _FixedOrder(DistributedSampler[Any]):
    def __init__(self, order: Collection[Any]) -> None:
        super().__init__(order, 1, 0)  # type: ignore[arg-type]
        self.order = order

    def __iter__(self) -> Any:
        return iter(self.order)


def probe_size(plan: CheckPlan) -> int:
    return min(_PROBE_SAMPLES, plan.real_batch // plan.shares) if plan.real_batch else _PROBE_SAMPLES


def _thumbnails(tensor: torch.Tensor) -> np.ndarray | None:
    is_images = tensor.dim() == 4 and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
    if not is_images or not (tensor.is_floating_point() or tensor.dtype == torch.uint8):
        return None
    return torch.nn.functional.adaptive_avg_pool2d(tensor.detach().float(), _THUMBNAIL).cpu().numpy()
