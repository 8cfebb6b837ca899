import functools
import os
import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from loader_helpers import prepared
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from trainperf._utils.rng import find_generators

MODULE_LEVEL = np.random.default_rng(0)


def from_module_level():
    return MODULE_LEVEL.random()


def from_argument(generator):
    return torch.rand((), generator=generator, dtype=torch.float64).item()


def in_closure():
    generator = random.Random(0)
    return lambda: generator.random()


class InSlot:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = np.random.RandomState(0)

    def __call__(self):
        return self.generator.normal()


class InClass:
    generator = np.random.Generator(np.random.SFC64(0))

    def __call__(self):
        return self.generator.random()


class Draws(Dataset):
    def __init__(self, *sources):
        self.sources = sources

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [source() for source in self.sources]


class Collate:
    def __init__(self):
        self.generator = random.Random(1)

    def __call__(self, rows):
        return [[*row, self.generator.random()] for row in rows]


def picklable_sources():
    partial = functools.partial(from_argument, torch.Generator())
    return [from_module_level, partial, InSlot(), InClass(), np.random.default_rng(1).random, np.random.rand]


def epochs(loader, count=2, seed=0):
    torch.manual_seed(seed)
    return np.array([row for _ in range(count) for batch in loader for row in batch])


def distinct(table):
    return [len(set(column)) for column in table.T]


def test_every_generator_is_fresh_in_each_added_worker_and_epoch_and_follows_the_seed():
    data = ConcatDataset([Subset(Draws(*picklable_sources(), in_closure()), range(4))])
    for keeps in (False, True):
        with prepared(DataLoader(data, 2, collate_fn=Collate()), workers=2, persistent_workers=keeps) as (
            loader,
            ledger,
        ):
            table = epochs(loader)
            assert distinct(table) == [8] * 8 and not ledger.no_effect
            assert (epochs(loader) == table).all() and (epochs(loader, seed=1) != table).all()


@pytest.mark.exhaustive
def test_spawned_workers_are_kept_with_the_same_numbers(monkeypatch, tmp_path):
    source = open(__file__).read().replace("import lightning as L", "").replace("from loader_helpers", "#")
    (tmp_path / "spawned_draws.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    import spawned_draws as module

    data = module.Draws(*(source for source in module.picklable_sources() if type(source) is not functools.partial))
    data.sources = data.sources[:-1]  # pickling NumPy's function copies its generator
    original = DataLoader(data, 2, num_workers=1, collate_fn=module.Collate(), multiprocessing_context="spawn")
    with prepared(original, persistent_workers=True) as (loader, ledger):
        assert (epochs(loader) == epochs(original)).all() and not ledger.no_effect


def test_generators_in_step_stay_so_and_one_seeded_for_each_index_is_unchanged():
    generator = random.Random()

    def seeded():
        generator.seed(5)
        return generator.random()

    data = Draws(np.random.default_rng(3).random, np.random.default_rng(3).random, seeded)
    with prepared(DataLoader(data, 2, collate_fn=list), workers=2) as (loader, _):
        table = epochs(loader)
    assert (table[:, 0] == table[:, 1]).all() and distinct(table) == [8, 8, 1] and table[0, 2] == seeded()


def test_a_generator_that_one_record_of_many_holds_is_fresh_too():
    records = [{"label": i} for i in range(5000)]
    records[4000]["noise"] = random.Random(0)
    with prepared(DataLoader(Draws(lambda: records[4000]["noise"].random()), collate_fn=list), workers=1) as (
        loader,
        _,
    ):
        assert distinct(epochs(loader)) == [8]


def test_a_read_that_puts_the_generator_back_does_not_repeat_in_added_workers():
    def peek():
        with torch.random.fork_rng([]):
            return torch.rand(()).item()

    with prepared(DataLoader(Draws(peek), 1, collate_fn=list), workers=1) as (loader, _):
        assert distinct(epochs(loader)) == [8]


def test_the_users_init_runs_and_its_fixed_seed_does_not_repeat_epochs():
    def init(worker_id):
        os.umask(worker_id)
        np.random.seed(worker_id)

    data = Draws(lambda: (mask := os.umask(0)) + 0 * os.umask(mask), np.random.rand)
    with prepared(DataLoader(data, 2, collate_fn=list, worker_init_fn=init), workers=2) as (loader, _):
        assert distinct(epochs(loader)) == [2, 8]


@pytest.mark.parametrize("settings", [{"workers": 0}, {"persistent_workers": True}], ids=str)
def test_lightnings_seeding_of_workers_is_kept(settings):
    L.seed_everything(0, workers=True)
    options = {"num_workers": 2, "collate_fn": list, "worker_init_fn": pl_worker_init_function}
    original = DataLoader(Draws(np.random.rand, random.random), **options)
    with prepared(original, **settings) as (loader, ledger):
        assert (epochs(loader) == epochs(original)).all() and not ledger.no_effect


def test_samples_are_not_searched_but_many_datasets_are():
    samples = [{"label": i} for i in range(1000)]
    samples[500]["generator"] = random.Random()
    assert find_generators([samples]) == []
    assert len(find_generators([[{"generator": random.Random(i)} for i in range(200)]])) == 200
    assert len(find_generators([ConcatDataset([Draws()] * 200 + [Draws(random.Random(0).random)])])) == 1
