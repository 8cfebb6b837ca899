"""A fast path that goes wrong, early or late, gives way to the dataset's own code."""

import importlib.util
import itertools
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import photo_folder
from loader_helpers import against_original, prepared, train_on
from torch.utils.data import DataLoader, Subset, TensorDataset
from user_datasets import Photos

from trainperf import Unsupported
from trainperf.data import ImageFolderDataModule, fallback
from trainperf.data.image_folder import backends
from trainperf.data.loader import in_memory
from trainperf.data.loader.reader import BatchReader
from trainperf.data.transforms.dali_backend import DaliBackend


def table(workers=0):
    return DataLoader(TensorDataset(torch.arange(80.0)), 2, num_workers=workers)


def plant(monkeypatch, fault, first_row):
    """From this row on, batch indexing passes its result through `fault`."""
    fetch = in_memory.fetch_batch

    def faulty(dataset, keys):
        return fault(fetch(dataset, keys)) if len(keys) == 2 and keys[0] >= first_row else fetch(dataset, keys)

    monkeypatch.setattr(in_memory, "fetch_batch", faulty)


def shifted(batch):
    return [batch[0] + 1]


@pytest.mark.parametrize("stage", ["train", "validate"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_late_difference_ends_the_setting(workers, stage, monkeypatch):
    plant(monkeypatch, shifted, 20)
    with prepared(table(workers), stage, transforms="fused") as (loader, ledger):
        first, second = (torch.cat([rows for (rows,) in loader]) for _ in range(2))
    assert torch.equal(second, torch.arange(80.0)) and torch.equal(first[-8:], second[-8:])
    assert "different values" in ledger.switched_off["transforms"] and len(ledger.notes) == 1


def test_the_batch_that_shows_the_difference_is_delivered_right(monkeypatch):
    plant(monkeypatch, shifted, 0)
    assert against_original(table, {"transforms": "fused"}).switched_off
    with prepared(table(), transforms="fused", guard="none") as (loader, ledger):
        assert next(iter(loader))[0].tolist() == [1, 2] and not ledger.switched_off


def test_a_late_error_in_a_fast_path_is_not_the_runs(monkeypatch):
    plant(monkeypatch, lambda batch: 1 / 0, 30)
    assert not against_original(table, {"transforms": "fused"}).no_effect


class Counted(Photos):
    def __getitem__(self, i):
        self.history.append(float(torch.rand(())))
        return self.pipeline(self.load(i)), len(self.history)


def counted():
    dataset = Counted()
    dataset.history = []
    return DataLoader(dataset, 2, shuffle=True)


@pytest.mark.parametrize("settings", [{"transforms": "fused"}, {"cache": "ram"}], ids=str)
def test_checks_and_second_reads_leave_no_trace(settings, monkeypatch):
    original, read, calls = counted(), BatchReader.read, itertools.count()
    expected = train_on(original, 3)

    def sometimes_given_up(self, keys, *args):
        samples = read(self, keys, *args)
        if next(calls) % 3 == 2:
            fallback.read_original()
        return samples

    monkeypatch.setattr(BatchReader, "read", sometimes_given_up)
    with prepared(counted(), **settings) as (loader, _):
        seen = train_on(loader, 3)
    assert [(batch[1], draw) for batch, draw in seen] == [(batch[1], draw) for batch, draw in expected]
    assert (loader.dataset.history, loader.dataset.opened) == (original.dataset.history, 24)


def test_only_the_setting_at_fault_ends(monkeypatch):
    with prepared(DataLoader(Photos(), 4), transforms="fused", cache="ram") as (loader, ledger):
        read = BatchReader.read_fused
        monkeypatch.setattr(BatchReader, "read_fused", lambda self, keys, fused: read(self, keys[::-1], fused))
        assert [int(label) for _, labels in loader for label in labels] == list(range(8))
    assert list(ledger.switched_off) == ["transforms"] and ledger.applied.cache == "ram"


class Unseeded(Photos):
    def __getitem__(self, i):
        return self.pipeline(self.load(i)) + random.Random().random(), i


def test_a_dataset_that_differs_from_itself_is_not_blamed_on_the_setting():
    with prepared(DataLoader(Unseeded(), 4), cache="ram") as (loader, ledger):
        assert len(list(loader)) == 2
    assert "from the same random state" in ledger.switched_off["cache"]


def test_a_dataset_with_an_iterator_is_not_probed():
    dataset = Photos()
    dataset.tickets = itertools.count()
    with prepared(DataLoader(dataset), transforms="fused", cache="ram") as (_, ledger):
        assert "dataset.tickets" in ledger.no_effect["cache"] == ledger.no_effect["transforms"]


@pytest.mark.skipif(not importlib.util.find_spec("nvidia.dali"), reason="needs DALI")
@pytest.mark.parametrize("fault", [lambda raw: 1 / 0, lambda raw: replace(raw, images=255 - raw.images)])
def test_torch_takes_over_from_dali(fault, monkeypatch):
    expected = train_on(DataLoader(Photos(), 4))
    with prepared(DataLoader(Photos(), 4), loader="dali") as (loader, ledger):
        run = DaliBackend.run
        monkeypatch.setattr(DaliBackend, "run", lambda *args: fault(run(*args)))
        seen = train_on(loader)
    assert list(ledger.switched_off) == ["loader"] and seen[1:] == expected[1:]
    assert (torch.tensor(seen[0][0][0]) - torch.tensor(expected[0][0][0])).abs().mean() < 2 / 255


REFUSED = [
    (lambda: DataLoader(range(4), None), {"cache": "ram"}),
    (lambda: DataLoader(Photos(), collate_fn=len), {"loader": "dali"}),
    (lambda: [1, 2], {"workers": 1}),
]


@pytest.mark.parametrize(("make", "settings"), REFUSED)
def test_under_exec_a_refused_setting_is_skipped(make, settings):
    with pytest.raises(Unsupported), prepared(make(), **settings):
        pass
    assert list(against_original(make, settings | {"skips_failures": True}).no_effect) == list(settings)


def test_under_exec_batch_size_is_still_refused():
    with pytest.raises(Unsupported), prepared([1, 2], skips_failures=True, batch_size=2):
        pass


def test_under_exec_a_cache_folder_that_cannot_be_written_is_skipped(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TRAINPERF_CACHE", "file/cache")
    ledger = against_original(lambda: DataLoader(Photos(), 4), {"cache": "disk", "skips_failures": True})
    assert "TRAINPERF_CACHE" in ledger.no_effect["cache"]


def test_under_exec_an_image_loader_goes_on_without_its_added_workers(monkeypatch):
    photo_folder("tree", 8, 2)
    run_job = backends.run_job

    def without_shared_memory(*args, **kwargs):
        if torch.utils.data.get_worker_info():
            raise RuntimeError("unable to allocate shared memory")
        return run_job(*args, **kwargs)

    monkeypatch.setattr(backends, "run_job", without_shared_memory)
    settings = {"workers": 1, "skips_failures": True}
    ledger = against_original(lambda: ImageFolderDataModule("tree", 8, 2).train_dataloader(), settings)
    assert list(ledger.switched_off) == ["workers"]


class Rescaling(Photos):
    """Each read changes its sample's boxes for good."""

    def __getitem__(self, index):
        self.boxes[index, 0] *= 2
        self.records[index]["box"][0] += 1
        return self.pipeline(self.load(index)), self.boxes[index, 0], self.records[index]["box"][0]


@pytest.mark.parametrize("settings", [{"transforms": "fused"}, {"cache": "ram"}])
def test_a_check_takes_back_its_writes_to_large_state(settings):
    def labels(**settings):
        dataset = Rescaling(count=23)
        dataset.boxes, dataset.records = np.ones((10_000, 1000)), [{"box": [0]} for _ in range(10_000)]
        with prepared(DataLoader(Subset(dataset, range(22, 2, -1)), 4), **settings) as (loader, _):
            return [(boxes.tolist(), records.tolist()) for _ in range(2) for _, boxes, records in loader]

    assert labels(**settings) == labels()
