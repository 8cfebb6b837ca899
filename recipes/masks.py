"""Images with a mask each, from folders."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, Dataset

from trainperf._utils.files import expanded
from trainperf.data.image_folder.augmentation import CropAugmentation
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.image_folder.index import ImageIndex, unify_bit_depth
from trainperf.data.image_folder.layout import join_names
from trainperf.data.image_folder.masks import Masks, describe_classes, find_classes
from trainperf.data.image_folder.module import ImageDataModule
from trainperf.data.image_folder.pairs import Pairs, read_pairs
from trainperf.data.image_folder.sources import ImageFiles, ImageSet
from trainperf.data.skipped_files import SkippedFiles
from trainperf.data.transforms.torch_backend import TransformJob, run_job
from trainperf.errors import ConfigError
from trainperf.recipes import shapes
from trainperf.recipes.splits import held_out
from trainperf.settings import Settings


class MaskData(ImageDataModule):
    """Normalised images of `size` x `size`, and a class number for each pixel. See docs/recipes.md for the folders.

    Training takes a random crop of at least `min_area` of an image, and a flip. The other stages see all of it.
    """

    epochs_to_train = 3

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        size: int | None = None,
        batch_size: int = 8,
        *,
        images: str | None = None,
        masks: str | None = None,
        ignore_index: int | str | None = "auto",
        val_fraction: float = 0.1,
        min_area: float = 0.5,
        flip: bool = True,
        skip_unreadable: bool = False,
        name: str = "masks",
    ) -> None:
        if not 0 <= val_fraction <= 1:
            raise ConfigError(f"val_fraction={val_fraction} is not valid: use a number from 0 to 1.")
        if not 0 < min_area <= 1:
            raise ConfigError(f"min_area={min_area} is not valid: use a number above 0, up to 1.")
        size = size or (shapes.SIZE if root is None else 256)
        transform = CropAugmentation(size, min_area, flip, val_crop=None)
        super().__init__(transform, Settings(batch_size=batch_size), drop_last=True)
        self.root = shapes.shapes_folder() if root is None else expanded(root)
        self.folders = tuple(None if folder is None else str(folder) for folder in (images, masks))
        self.ignore_index, self.val_fraction, self.skip_unreadable = ignore_index, val_fraction, skip_unreadable
        self.data_notes: list[str] = []
        self._left_out = SkippedFiles()

    @property
    def classes(self) -> list[str]:
        """Each class's value in the masks, such as "0", "255" or "#ff0000"."""
        return self._masks.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def skipped(self) -> int:
        return self._left_out.count

    def setup(self, stage: str | None = None) -> None:
        if stage != "predict":  # which needs no masks
            self.sources()

    def sources(self) -> tuple[ImageFiles, ImageFiles | None]:
        return self._files("train"), self._files("val") if len(self._splits["val"]) else None

    def train_dataloader(self) -> ImageLoader:
        if not len(self._splits["train"]):
            raise ConfigError(f"{self.root} leaves no masks to train on. Add a training folder, or lower val_fraction.")
        return super().train_dataloader()

    def test_dataloader(self) -> ImageLoader:
        split = "test" if len(self._splits["test"]) else "val"
        if not len(self._splits[split]):
            raise ConfigError(f"{self.root} leaves no masks to test on. Add a test folder, or raise val_fraction.")
        return self._loader(self._files(split), training=False)

    def predict_dataloader(self) -> DataLoader[Any]:  # type: ignore[override]
        """The images that have no masks; if there are none, those for testing."""
        chosen = np.flatnonzero([pair.mask is None for pair in self._pairs.pairs])
        if not len(chosen):
            chosen = next(self._splits[split] for split in ("test", "val", "train") if len(self._splits[split]))
        return DataLoader(WholeImages(self._pairs.index.select(chosen), self.transform), batch_size=self.batch_size)

    def _loader(self, source: ImageSet, training: bool) -> ImageLoader:
        loader, masks = super()._loader(source, training), self._masks
        # A model that was trained on other files keeps its own numbers, although these may lack some of its classes.
        classes = getattr(self.trainer.lightning_module if self.trainer else None, "classes", masks.classes)
        if unknown := [name for name in masks.classes if name not in classes]:
            raise ConfigError(
                f"The masks in {self.root} hold {join_names(unknown)}, and the model's classes are "
                f"{join_names(classes)}. Save the masks as those of the training, or set data.ignore_index."
            )
        loader.plan.masks = replace(masks, classes=list(classes))
        return loader

    def _files(self, split: str) -> ImageFiles:
        index, chosen = self._pairs.index, self._splits[split]
        return ImageFiles(index.select(chosen))

    @functools.cached_property
    def _pairs(self) -> Pairs:
        pairs = read_pairs(self.root, self.folders[0], self.folders[1], self.skip_unreadable, self._left_out)
        return replace(pairs, index=unify_bit_depth([pairs.index])[0])

    @functools.cached_property
    def _masks(self) -> Masks:
        paths = [str(self.root.resolve() / pair.mask) if pair.mask else "" for pair in self._pairs.pairs]
        if not any(paths):
            raise ConfigError(
                f"{self.root} has images and no masks. Expected files such as images/1.jpg and masks/1.png; "
                "name other folders with data.images and data.masks."
            )
        contents = [content for content in self._pairs.contents if content]
        return replace(find_classes(list(filter(None, paths)), contents, self.ignore_index), paths=paths)

    @functools.cached_property
    def _splits(self) -> dict[str, np.ndarray]:
        """The positions of each split's images, of those that have masks."""
        pairs, digests = self._pairs.pairs, self._pairs.digests
        train, val, test = (
            np.flatnonzero([pair.split == split and pair.mask is not None for pair in pairs])
            for split in ("train", "val", "test")
        )
        source = "set aside from them"
        if len(val):
            trained, source = {digests[i] for i in train}, "in their own folder"
            if repeated := sum(digests[i] in trained for i in val):
                source += f", of which {repeated:,} are copies of training images, so the scores are too good"
        else:
            is_val = np.array(held_out([digests[i] for i in train], self.val_fraction), bool)
            train, val = train[~is_val], train[is_val]
        unlabelled = sum(pair.mask is None for pair in pairs)
        self.data_notes = [
            f"{describe_classes(self._masks)} Training: {len(train):,} images. Validation: {len(val):,} {source}. "
            + (f"Without masks, for prediction only: {unlabelled:,}. " if unlabelled else "")
            + self._left_out.sentence()
        ]
        rank_zero_info(self.data_notes[0])
        return {"train": train, "val": val, "test": test}


@dataclass
class WholeImages(Dataset[dict[str, Any]]):
    """Each image as validation sees it, with its path, and its height and width in the file."""

    index: ImageIndex
    transform: CropAugmentation

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> dict[str, Any]:
        original, size = self.index.sizes[i].tolist(), (self.transform.size,) * 2
        source = ImageFiles(self.index).images_at(np.array([i]), may_downscale=False)
        job = TransformJob(self.transform.pipeline, source, [(((0, 0, *original), size), False, None)], size)
        return {"images": run_job(job).finish()[0], "paths": self.index.path(i), "sizes": torch.tensor(original)}
