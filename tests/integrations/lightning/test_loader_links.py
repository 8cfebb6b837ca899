"""Under the input settings, what a project does to its own loader and data set still reaches the training."""

import itertools

import numpy as np
import projects
import pytest
import torch
from helpers import distance, fit
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from trainperf import Unsupported

SETTINGS = [{"workers": 2}, {"micro_batch_size": 4}, {"batch_size": 8, "workers": 1, "prefetch": 1}]


class Scaled(Dataset):
    def __init__(self):
        self.rows, self.scale = projects.loaders(6)[0].dataset, 0.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.scale * self.rows[i][0], self.rows[i][1]


class Shifting(DataLoader):
    shift = passes = 0

    def __iter__(self):
        self.passes += 1
        return ((inputs + self.shift, labels) for inputs, labels in super().__iter__())


def negated(rows):
    inputs, labels = default_collate(rows)
    return -inputs, labels


class Steering(projects.Supervised):
    def __init__(self, kind):
        super().__init__(nn.Linear(6, 4))
        self.loader = kind(Scaled(), 8, shuffle=True)

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return self.loader

    def on_train_epoch_start(self):
        self.loader.dataset.scale = self.loader.shift = 1 + self.current_epoch
        if self.current_epoch:
            self.loader.collate_fn = negated


@pytest.mark.parametrize("reload", [0, 1])
@pytest.mark.parametrize("kind", [DataLoader, Shifting])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_hooks_still_steer_the_loader_and_its_data_set(settings, kind, reload):
    arguments = {"reload_dataloaders_every_n_epochs": reload, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    module, _ = fit(lambda: (Steering(kind),), settings, **arguments)
    assert distance(module, fit(lambda: (Steering(kind),), **arguments)[0]) < 1e-6
    assert (module.loader.num_workers, module.loader.batch_size) == (0, 8) and "_get_iterator" not in vars(
        module.loader
    )


class Cycling(DataLoader):
    """Keeps one iterator over all epochs, which it starts at once or when it is first needed."""

    def __init__(self, dataset, at_once):
        super().__init__(dataset, 8)
        self.stream = self.cycle(super().__iter__() if at_once else None)

    def cycle(self, first):
        passes = (DataLoader.__iter__(self) for _ in itertools.count())
        return itertools.chain.from_iterable(itertools.chain([first] if first else [], passes))

    def __iter__(self):
        return itertools.islice(self.stream, len(self))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_an_iterator_from_before_the_fit_is_refused_and_a_later_one_is_reached(settings):
    def build(at_once):
        module, train, _ = projects.mlp()
        return module, Cycling(train.dataset, at_once)

    with pytest.raises(Unsupported, match="Cycling, which keeps an iterator"):
        fit(lambda: build(True), settings)
    assert distance(fit(lambda: build(False), settings)[0], fit(lambda: build(False))[0]) < 1e-6


class Noisy(Dataset):
    def __init__(self):
        self.noise = np.random.default_rng(3)

    def __len__(self):
        return 16

    def __getitem__(self, i):
        return torch.tensor(self.noise.normal(size=6), dtype=torch.float32), i % 4


class Collecting(projects.Supervised):
    def on_train_batch_start(self, batch, batch_idx):
        self.rows = getattr(self, "rows", []) + batch[0].sum(1).tolist()


def test_added_workers_keep_the_augmentation_fresh():
    module, _ = fit(lambda: (Collecting(nn.Linear(6, 4)), DataLoader(Noisy(), 4)), {"workers": 2}, max_epochs=3)
    assert len(set(module.rows)) == 48


def test_persistent_workers_serve_micro_batches():
    def build():
        return projects.mlp(num_workers=1, persistent_workers=True, collate_fn=negated)

    assert distance(fit(build, {"micro_batch_size": 2})[0], fit(build)[0]) < 1e-6
