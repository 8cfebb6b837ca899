"""Datasets are generated from habits that defeat a few probes. Each input setting must give the script's own epochs."""

import random

import numpy as np
import pytest
import torch
from loader_helpers import prepared, train_on
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info
from torchvision import transforms
from user_datasets import write_photos

SAMPLES, EPOCHS = 40, 3


class Ramp:
    calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls


def paired_by_state(data, image):
    state = torch.get_rng_state()
    first = data.transform(image)
    torch.set_rng_state(state)
    return float((first - data.transform(image)).abs().sum())


def paired_by_seed(data, image):
    seed = random.randrange(2**31)
    first, second = ((torch.manual_seed(seed), data.transform(image))[1] for _ in range(2))
    return float((first - second).abs().sum())


def remembers(data, image):
    previous, data.previous = data.previous, image.size[0]
    return previous


def counts_in_array(data, image):
    data.visits[image.size[0]] += 1
    return int(data.visits.sum())


# Each gives a number for the sample. Those in RANDOM are the same only under the same seeds.
HABITS = {
    "paired by state": paired_by_state,
    "paired by seed": paired_by_seed,
    "ramp": lambda data, _: data.ramp(),
    "remembers": remembers,
    "counts in an array": counts_in_array,
    "worker's seed": lambda *_: torch.initial_seed() % 997,
    "worker's id": lambda *_: getattr(get_worker_info(), "id", -1),
    "level": lambda data, _: data.level,
    "own generator": lambda data, _: data.generator.random(),
    "global generator": lambda *_: np.random.rand(),
}
RANDOM = {"own generator", "global generator", "worker's seed"}


class Generated(Dataset):
    """`habits` has, for each, the samples to which it applies."""

    def __init__(self, habits):
        self.paths, self.habits = write_photos(8), [(HABITS[name], rows) for name, rows in habits.items()]
        self.transform = transforms.Compose(
            [transforms.RandomCrop(6), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        )
        self.ramp, self.previous, self.level = Ramp(), 0, 0
        self.visits, self.generator = np.zeros(64), random.Random(0)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, i):
        image = Image.open(self.paths[i % 8]).convert("RGB")
        numbers = [float(habit(self, image)) if i in rows else 0.0 for habit, rows in self.habits]
        return self.transform(image), i, torch.tensor(numbers, dtype=torch.float64)


def collate(samples):
    return default_collate(samples)


def generate(seed):
    chance = random.Random(seed)
    names = chance.sample(list(HABITS), chance.randint(1, 2))
    habits = {name: set(chance.sample(range(SAMPLES), chance.choice([1, 2, SAMPLES]))) for name in names}
    options = {"batch_size": chance.choice([5, 7]), "collate_fn": chance.choice([None, None, collate])}
    changing_step = chance.choice([None, None, chance.randrange(1, 16)])

    def after_step(loader, step):
        loader.dataset.level += step == changing_step

    return habits, options, after_step


# The script's number of workers, and the settings.
SETTINGS = [
    (0, {"transforms": "fused"}),
    (0, {"cache": "ram"}),
    (0, {"transforms": "fused", "cache": "disk"}),
    (0, {"workers": 2}),
    (2, {"workers": 0, "transforms": "fused"}),
    (1, {"persistent_workers": True, "prefetch": 3, "cache": "ram"}),
    (1, {"workers": 2, "transforms": "fused", "cache": "ram"}),
    (0, {"workers": 1, "persistent_workers": True, "pin_memory": True, "transforms": "fused"}),
]
CASES = [
    pytest.param(seed, marks=[] if seed < 8 else pytest.mark.slow if seed < 24 else pytest.mark.exhaustive)
    for seed in range(160)
]


@pytest.mark.parametrize("seed", CASES)
def test_whole_epochs(seed):
    (habits, options, after_step), (own, settings) = generate(seed), SETTINGS[seed % len(SETTINGS)]

    def make():
        order = torch.Generator().manual_seed(seed)
        return DataLoader(Generated(habits), shuffle=True, generator=order, num_workers=own, **options)

    expected = train_on(make(), EPOCHS, after_step)
    with prepared(make(), **settings) as (loader, _):
        seen = train_on(loader, EPOCHS, after_step)
    if settings.get("workers", 0) in (0, own):  # every random number is the script's
        assert [(batch[1:], draw) for batch, draw in seen] == [(batch[1:], draw) for batch, draw in expected], habits
        for (batch, _), (right, _) in zip(seen, expected, strict=True):
            assert np.abs(np.subtract(batch[0], right[0])).mean() <= 2 / 255
        return
    assert [batch[1] for batch, _ in seen] == [batch[1] for batch, _ in expected]
    numbers, right = (np.concatenate([batch[2] for batch, _ in batches]) for batches in (seen, expected))
    for name, ours, theirs in zip(habits, numbers.T, right.T, strict=True):
        if name in RANDOM:  # as varied
            assert len(set(ours)) == len(set(theirs)), habits
        else:
            assert ours.tolist() == theirs.tolist(), habits
