"""LightningDataModules for image folders and for images in memory."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from lightning import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info

from trainperf._utils.values import choice, integer, optional, parse_value
from trainperf.data.image_folder.augmentation import CropAugmentation
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.image_folder.index import ImageIndex, drop_unreadable, index_folder, unify_bit_depth
from trainperf.data.image_folder.layout import FolderLayout, find_layout, join_names, unused_files
from trainperf.data.image_folder.plan import EpochPlan
from trainperf.data.image_folder.sources import ImageFiles, ImageSet
from trainperf.data.skipped_files import SkippedFiles
from trainperf.errors import ConfigError
from trainperf.records.rules import Split
from trainperf.settings import Settings

_MAX_CLASS_NAMES = 10


class ImageDataModule(LightningDataModule):
    """Normalised `(images, labels)` for training and validation. As in a DataLoader, `batch_size` is per device."""

    def __init__(
        self, transform: CropAugmentation, settings: Settings, seed: int | None = None, drop_last: bool = False
    ) -> None:
        super().__init__()
        self.transform, self.settings, self.drop_last = transform, settings, drop_last
        self.batch_size = settings.batch_size or 32
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed

    def sources(self) -> tuple[ImageSet, ImageSet | None]:
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        self.sources()

    def train_dataloader(self) -> ImageLoader:
        return self._loader(self.sources()[0], training=True)

    def val_dataloader(self) -> ImageLoader | list[ImageLoader]:
        source = self.sources()[1]
        return self._loader(source, training=False) if source else []

    def test_dataloader(self) -> ImageLoader:
        """The validation images."""
        if not (source := self.sources()[1]):
            raise ConfigError("There are no validation images to test or predict on. Set val_fraction above 0.")
        return self._loader(source, training=False)

    def predict_dataloader(self) -> ImageLoader:
        return self.test_dataloader()

    def _loader(self, source: ImageSet, training: bool) -> ImageLoader:
        trainer, settings = self.trainer, self.settings
        if trainer:
            rank, ranks = trainer.global_rank, trainer.world_size
        else:
            rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        split = Split(self.batch_size * ranks, self.batch_size, ranks)
        return ImageLoader(
            EpochPlan(source, self.transform, training, split, rank, self.seed, self.drop_last),
            trainer.strategy.root_device if trainer else torch.device("cpu"),
            settings.loader,
            settings.workers,
            settings.prefetch,
            settings.cache,
            settings.channels_last,
            local_ranks=trainer.num_devices if trainer else 1,
        )


class ImageFolderDataModule(ImageDataModule):
    """Images in class folders, with the same batches under either loader and any cache. See docs/data.md.

    `root` holds splits such as `train/` and `val/`, or plain class folders, of which `val_fraction` is set aside by
    `seed`. An unset `seed` is the one given to `seed_everything`, or 0. With `layout="classes"`, the folders in
    `root` are the classes, whatever they look like.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: int = 224,
        batch_size: int = 32,
        *,
        loader: str = "torch",
        workers: int | None = None,
        prefetch: int | None = None,
        cache: str = "none",
        channels_last: bool = False,
        seed: int | None = None,
        val_fraction: float = 0.1,
        min_area: float = 0.08,
        flip: bool = True,
        drop_last: bool = False,
        skip_unreadable: bool = False,
        layout: str | None = None,
    ) -> None:
        if not 0 <= val_fraction < 1:
            raise ConfigError(f"val_fraction={val_fraction} is not valid: use a number from 0 to below 1.")
        if not 0 < min_area <= 1:
            raise ConfigError(f"min_area={min_area} is not valid: use a number above 0, up to 1.")
        pipeline = Settings(loader=loader, workers=workers, prefetch=prefetch, cache=cache)
        settings = replace(pipeline, batch_size=batch_size, channels_last=channels_last)
        super().__init__(
            CropAugmentation(parse_value("size", size, integer(1, 8192)), min_area, flip), settings, seed, drop_last
        )
        self.root = Path(root).expanduser()
        self.val_fraction, self.skip_unreadable = val_fraction, skip_unreadable
        self.layout = parse_value("layout", layout, optional(choice("auto", "classes")))
        self.skipped = 0  # unreadable files
        self.left_out = 0  # those, and the files of other formats or outside the splits
        self.data_notes: list[str] = []
        self._sources: tuple[ImageFiles, ImageFiles | None] | None = None

    @property
    def classes(self) -> list[str]:
        return self.sources()[0].index.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def sources(self) -> tuple[ImageFiles, ImageFiles | None]:
        if self._sources is None:
            layout = FolderLayout(self.root) if self.layout == "classes" else find_layout(self.root)
            left_out = SkippedFiles()
            train, *held_out = unify_bit_depth(
                [self._index(path, left_out) for path in (layout.train, layout.val) if path]
            )
            self.skipped = left_out.count
            if held_out:
                val = _relabelled(held_out[0], train.classes)
            else:
                train, val = _split(train, self.val_fraction, self.seed)
            self._describe(layout, train, val, left_out)
            self._sources = ImageFiles(train), ImageFiles(val) if len(val) else None
        return self._sources

    def _describe(self, layout: FolderLayout, train: ImageIndex, val: ImageIndex, left_out: SkippedFiles) -> None:
        def relative(folder: Path) -> str:
            return f"{folder.relative_to(self.root)}/"

        for path, why in unused_files(self.root, layout):
            left_out.add(os.path.relpath(path, self.root), why)
        self.left_out = left_out.count
        trained = (
            f"{len(train):,} images in {relative(layout.train)}"
            if layout.train != self.root
            else f"{len(train):,} images"
        )
        validated = f"{len(val):,} in {relative(layout.val)}" if layout.val else f"{len(val):,} set aside from them"
        self.data_notes = [
            f"Classes ({len(train.classes):,}): {join_names(train.classes, _MAX_CLASS_NAMES)}. "
            f"Training: {trained}. Validation: {validated}. {left_out.sentence()}"
        ]
        rank_zero_info(self.data_notes[0])

    def _index(self, folder: Path, left_out: SkippedFiles) -> ImageIndex:
        index, unreadable = drop_unreadable(index_folder(folder), self.skip_unreadable)
        for path in unreadable:
            left_out.add(os.path.relpath(path, self.root.resolve()), "unreadable")
        return index


def _relabelled(val: ImageIndex, classes: list[str]) -> ImageIndex:
    numbers = {name: i for i, name in enumerate(classes)}
    if unknown := [name for name in val.classes if name not in numbers]:
        raise ConfigError(f"{os.fsdecode(val.root)} has classes that training lacks: {', '.join(unknown[:5])}.")
    return replace(val, classes=classes, labels=np.array([numbers[name] for name in val.classes])[val.labels])


def _split(index: ImageIndex, fraction: float, seed: int) -> tuple[ImageIndex, ImageIndex]:
    """Set aside the same fraction of each class: at least one image, but never its last."""
    rng = np.random.default_rng(seed)
    held = np.zeros(len(index), bool)
    for members in np.split(np.arange(len(index)), np.flatnonzero(np.diff(index.labels)) + 1):
        count = min(len(members) - 1, max(1, round(fraction * len(members)))) if fraction else 0
        held[rng.permutation(members)[:count]] = True
    return index.select(np.flatnonzero(~held)), index.select(np.flatnonzero(held))
