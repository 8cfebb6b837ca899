"""Data sets as users write them, and a training that only looks at its batches."""

import copy
import warnings
from pathlib import Path

import lightning
import numpy as np
import projects
import torch
from helpers import QUIET, photo
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1

import trainperf


def augment(size=16):
    steps = [v1.Resize(size + 4), v1.RandomCrop(size), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 1.0)]
    return v1.Compose(steps)


def write_photos(count=8, folder="photos"):
    Path(folder).mkdir(exist_ok=True)
    for i in range(count):
        if not (path := Path(folder, f"{i}.jpg")).exists():
            photo(i, 40 + i, 30).save(path, quality=92)
    return sorted(map(str, Path(folder).glob("*.jpg")))


class Photos(Dataset):
    def __init__(self, pipeline=None, count=8, folder="photos"):
        self.paths, self.pipeline, self.opened = write_photos(count, folder), pipeline or augment(), 0

    def __len__(self):
        return len(self.paths)

    def load(self, i):
        self.opened += 1
        return Image.open(self.paths[i]).convert("RGB")

    def __getitem__(self, i):
        return self.pipeline(self.load(i)), i


def photos_with(read, *args):
    return type("Mine", (Photos,), {"__getitem__": read})(*args)


class Arrays(Dataset):
    def __init__(self, pipeline):
        self.images, self.steps = np.stack([photo(i, 20, 20).convert("L") for i in range(8)]), {"train": pipeline}

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        return {"image": self.steps["train"](Image.fromarray(self.images[i])), "name": f"n{i}", "label": np.int64(i)}


class Looking(lightning.LightningModule):
    """`hook(module, data set)` runs at the start of each epoch."""

    def __init__(self, hook=None):
        super().__init__()
        self.weight, self.seen, self.hook = torch.nn.Parameter(torch.ones(())), [], hook

    def on_train_epoch_start(self):
        if self.hook:
            self.hook(self, self.trainer.train_dataloader.dataset)

    def training_step(self, batch, batch_idx):
        self.seen.append(copy.deepcopy(batch))
        return self.weight * torch.rand(())  # as dropout would draw

    def validation_step(self, batch, batch_idx):
        self.seen.append(copy.deepcopy(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def look(make, settings=None, module=None, **arguments):
    """The batches of two epochs, and the trainer. `make` returns the loader, or also one for validation."""
    lightning.seed_everything(0)
    module, loaders = module or Looking(), make()
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(**QUIET | {"max_epochs": 2, "accelerator": "cpu"} | arguments)
        if settings is not None:
            trainperf.attach(trainer, trainperf.Settings(**settings)).trainperf.monitor.probes = False
        trainer.fit(module, *loaders if isinstance(loaders, tuple) else [loaders])
    return module.seen, trainer


def assert_alike(expected, got, levels=0):
    """Images within a mean of so many 255ths, and all else equal."""
    assert type(expected) is type(got)
    if isinstance(expected, dict):
        assert_alike(list(expected.items()), list(got.items()), levels)
    elif isinstance(expected, list | tuple):
        for pair in zip(expected, got, strict=True):
            assert_alike(*pair, levels)
    elif torch.is_tensor(expected):
        assert (expected.shape, expected.dtype) == (got.shape, got.dtype)
        assert (expected.double() - got.double().cpu()).abs().mean() <= levels / 255 * (expected.dim() > 2)
    else:
        assert expected == got


def project(folder, random=True):
    """For trials."""
    pipeline = augment() if random else v1.Compose([v1.Resize((16, 16)), v1.ToTensor()])
    data = photos_with(lambda self, i: (self.pipeline(self.load(i)), i % 4), pipeline, 16, folder)
    return projects.cnn()[0], DataLoader(data, 4, shuffle=True), DataLoader(data, 4)
