"""`prepare_dataloader` in a plain loop, with no trainer."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from helpers import photo_folder
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from trainperf.data import ImageFolderDataModule
from trainperf.data.batching import Share
from trainperf.data.loader import rebuild
from trainperf.data.loader.context import LoaderContext
from trainperf.data.loader.manager import LoaderManager
from trainperf.data.loader.prepare import prepare_dataloader
from trainperf.records.applied import Ledger
from trainperf.settings import Settings


class Subclass(DataLoader):
    pass


def seeded_epoch(loader):
    torch.manual_seed(0)
    return list(loader), torch.get_rng_state()


def test_preparing_loads_no_lightning():
    code = "import sys, trainperf.data.loader.manager; print([m for m in sys.modules if 'lightning' in m])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.parametrize("cache", ["none", "ram"])
def test_fused_transforms_keep_the_batches_and_the_random_state(cache):
    photo_folder("photos", 6, 0)
    steps = [transforms.RandomResizedCrop(16), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    loader = DataLoader(ImageFolder("photos/train", transforms.Compose(steps)), 4, shuffle=True)
    ledger = Ledger(Settings(transforms="fused", cache=cache))
    with ExitStack() as undo:
        prepared = prepare_dataloader(loader, ledger.asked, LoaderContext(), undo, ledger=ledger)
        (expected, expected_rng), (actual, rng) = seeded_epoch(loader), seeded_epoch(prepared.loader)
    assert not ledger.no_effect and prepared.interceptor.fetcher.strategy.fusion and torch.equal(rng, expected_rng)
    for (images, labels), (fused, fused_labels) in zip(expected, actual, strict=True):
        assert torch.equal(labels, fused_labels) and (images - fused).abs().mean() < 1 / 255


def test_a_subclass_is_changed_in_place_and_restored():
    loader = Subclass(TensorDataset(torch.arange(12)), 2)
    with ExitStack() as undo:
        prepared = prepare_dataloader(loader, Settings(batch_size=8), LoaderContext(accumulation=2), undo)
        assert prepared.loader is loader and [len(batch) for (batch,) in loader] == [4] * 3
    assert [len(batch) for (batch,) in loader] == [2] * 6


def test_only_the_training_loader_is_recorded():
    ledger = Ledger(Settings(transforms="fused"))
    for stage, skipped in (("validate", []), ("train", ["transforms"])):
        prepare_dataloader(DataLoader(["text"]), ledger.asked, LoaderContext(), ExitStack(), stage=stage, ledger=ledger)
        assert list(ledger.no_effect) == skipped


def test_until_auto_is_settled_the_first_batch_is_collated_at_each_size():
    with ExitStack() as undo:
        loaders = LoaderManager(Ledger(Settings(micro_batch_size="auto")), undo, LoaderContext())
        loader = DataLoader(range(24), 12, collate_fn=list)
        loaders.receive(next(iter(loaders.prepare(loader))))
        assert all(loaders.batch_info.parts[0, size] == list(range(size)) for size in (1, 2, 3, 4, 6))
        assert loaders.share(lambda: 0) == Share(12, 12) and not loaders.uses_micro_batches
        loaders.set_micro_batch_size(4)
        assert loaders.uses_micro_batches and loaders.ledger.applied.micro_batch_size == 4


def test_an_image_loader_is_inspected_like_a_dataloader():
    photo_folder("photos", 6, 3)
    loader = ImageFolderDataModule("photos", 8, 4, workers=1).train_dataloader()
    assert (rebuild.batch_size_of(loader), loader.num_workers, rebuild.shards_itself(loader)) == (4, 1, False)
    loader = rebuild.without_workers(loader).subset(np.array([0, 2, 4, 5]), batch_size=2)
    loader.set_epoch(3)
    indices = list(loader.batch_sampler)
    assert [labels.tolist() for _, labels in loader] == [loader.plan.source.labels[i].tolist() for i in indices]
    assert loader.num_workers == 0 and sorted(np.concatenate(indices)) == [0, 1, 2, 3] and len(indices) == 2
