"""The equivalence check on datasets that hold a database, or keep state."""

import lmdb
import projects
import pytest
import torch
from helpers import trial
from torch.utils.data import DataLoader, Dataset

pytestmark = pytest.mark.slow


class Records(Dataset):
    def __init__(self, path, is_lazy):
        self.path, self.environment = path, None
        with self.open() as environment:
            self.count = environment.stat()["entries"]
        self.environment = None if is_lazy else self.open()

    def open(self):
        return lmdb.open(self.path, readonly=True, lock=False)

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        self.environment = self.environment or self.open()
        with self.environment.begin() as transaction:
            return torch.tensor(list(transaction.get(b"%d" % i))).float(), i % 4


def from_database(path, is_lazy, workers):
    return projects.mlp()[0], DataLoader(Records(path, is_lazy), 4, num_workers=workers)


@pytest.mark.parametrize(("is_lazy", "workers"), [(True, 1), (False, 0)])
def test_an_lmdb_is_not_opened_twice(is_lazy, workers, work, tmp_path):
    with lmdb.open(str(tmp_path / "rows")) as database, database.begin(write=True) as transaction:
        for i in range(16):
            transaction.put(b"%d" % i, bytes([i % 3] * 6))
    settings = {"micro_batch_size": 2, "prefetch": 3}
    arguments = {"path": str(tmp_path / "rows"), "is_lazy": is_lazy, "workers": workers}
    result = work(trial(f"{__file__}:from_database", settings, arguments, task="check", max_epochs=2))
    assert result.equivalence.verdict == "same", result.equivalence


class Counting(Dataset):
    reads = 0

    def __len__(self):
        return 64

    def __getitem__(self, i):
        self.reads += 1
        return torch.full((6,), self.reads / 100), i % 4


def counting():
    return projects.mlp()[0], DataLoader(Counting(), 4)


def test_a_setting_that_steps_aside_is_not_called_the_same(work):
    result = work(trial(f"{__file__}:counting", {"workers": 1}, task="check", max_epochs=2))
    assert result.applied["workers"] == 0 and "dataset.reads" in result.no_effect["workers"]
