import importlib.util
import itertools
from collections import defaultdict
from pathlib import Path

import lightning
import numpy as np
import projects
import pytest
import torch
import torchvision
from helpers import QUIET, outbox, photo_folder, trial
from hypothesis import given, settings
from hypothesis import strategies as st

from trainperf.data import ImageFolderDataModule
from trainperf.data.image_folder import plan
from trainperf.data.image_folder.augmentation import CropAugmentation
from trainperf.data.transforms.dali_backend import GraphSpec, define_pipeline
from trainperf.records.rules import Split

needs_dali = pytest.mark.skipif(not importlib.util.find_spec("nvidia.dali"), reason="needs DALI")
LOADERS = ["torch", pytest.param("dali", marks=needs_dali)]
STD = torch.tensor(CropAugmentation(1).std).view(3, 1, 1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return photo_folder(tmp_path_factory.mktemp("photos"), width=301, height=217)


def labels(loader):
    return [label for _, batch in loader for label in batch.tolist()]


def pixels(loader):
    return torch.cat([images.cpu() for images, _ in loader]) * STD * 255


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("loader", LOADERS)
def test_order(root, loader, workers):
    def module(seed):
        return ImageFolderDataModule(root, 8, 4, loader=loader, workers=workers, seed=seed)

    train, val = module(0).train_dataloader(), module(0).val_dataloader()
    first, second = labels(train), labels(train)
    assert sorted(first) == sorted(second) == list(range(23)) and first != second
    assert labels(module(0).train_dataloader()) == first != labels(module(1).train_dataloader())
    for cut in (1, 2, 3):  # a sanity check, or an epoch cut short
        list(itertools.islice(val, cut)), list(itertools.islice(train, cut))
        assert labels(val) == list(range(11))
    train.set_epoch(1)
    assert labels(train) == second


@pytest.mark.parametrize("loader", LOADERS)
def test_under_lightnings_own_trainer(root, loader):
    data = ImageFolderDataModule(root, 8, 4, loader=loader)
    lightning.Trainer(**QUIET, max_epochs=2, limit_train_batches=2, accelerator="cpu").fit(projects.Seen("log"), data)
    seen = read_log("log")
    assert seen["val", 0, 0] == seen["val", 1, 0] == list(range(11))
    assert seen["train", 0, 0] != seen["train", 1, 0]


def read_log(path):
    seen = defaultdict(list)
    for stage, epoch, rank, *batch in map(str.split, Path(path).read_text().splitlines()):
        seen[stage, int(epoch), int(rank)] += map(int, batch)
    return seen


@pytest.mark.parametrize("cache", ["none", "ram"])
@pytest.mark.parametrize("loader", LOADERS)
def test_two_ranks(root, loader, cache, work):
    log = outbox() / "log"
    args, sanity = {"root": root, "log": str(log)}, {"trainer": {"num_sanity_val_steps": 1}}
    result = work(trial("seen", {"devices": 2, "loader": loader, "cache": cache}, args, sanity, max_epochs=2))
    assert result.metrics["val/samples"] == 11
    seen = read_log(log)
    for epoch in (0, 1):
        assert sorted(seen["val", epoch, 0] + seen["val", epoch, 1]) == list(range(11))
        assert len(set(seen["train", epoch, 0] + seen["train", epoch, 1])) == 22 == 2 * len(seen["train", epoch, 0])
    assert seen["train", 0, 0] != seen["train", 1, 0]


@pytest.mark.parametrize("size", [24, 256])
@pytest.mark.parametrize("cache", ["none", "ram", "disk"])
@pytest.mark.parametrize("loader", LOADERS)
def test_pixels_agree(root, loader, cache, size):
    plain = ImageFolderDataModule(root, size, 4)
    other = ImageFolderDataModule(root, size, 4, loader=loader, cache=cache, channels_last=True)
    assert next(iter(other.val_dataloader()))[0].is_contiguous(memory_format=torch.channels_last)
    assert (pixels(other.val_dataloader()) - pixels(plain.val_dataloader())).abs().mean() <= 1
    # The same crops and flips too. A JPEG that is shrunk while it is decoded is filtered a little differently.
    assert (pixels(other.train_dataloader()) - pixels(plain.train_dataloader())).abs().mean() <= 2


def test_validation_is_torchvisions_resize_and_centre_crop(root):
    steps = torchvision.transforms
    usual = steps.Compose(
        [
            steps.Resize(64),
            steps.CenterCrop(56),
            steps.ToTensor(),
            steps.Normalize(CropAugmentation(1).mean, CropAugmentation(1).std),
        ]
    )
    theirs = torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(f"{root}/val", usual), 4)
    assert (pixels(ImageFolderDataModule(root, 56).val_dataloader()) - pixels(theirs)).abs().mean() < 4


def test_augmentation_stays_random_with_a_cache(root):
    loader = ImageFolderDataModule(root, 16, 23, cache="ram").train_dataloader()
    (a, first), (b, second) = next(iter(loader)), next(iter(loader))
    assert ((a[first.argsort()] - b[second.argsort()]).abs().mean((1, 2, 3)) > 0.01).all()


def test_loading_leaves_the_models_random_numbers_and_threads_alone(root):
    before = torch.get_rng_state(), torch.get_num_threads()
    labels(ImageFolderDataModule(root, 8).train_dataloader())
    assert torch.equal(torch.get_rng_state(), before[0]) and torch.get_num_threads() == before[1]


@needs_dali
def test_the_gpu_graph_decodes_on_the_gpu():
    pipeline = define_pipeline(GraphSpec(decodes=True), True, True, batch_size=2, num_threads=1, device_id=None)
    pipeline._build_graph()
    assert [output.device for output in pipeline._graph_outputs] == ["gpu"]
    assert "mixed" in {op._op.device for op in pipeline._ops}


@pytest.mark.gpu
@pytest.mark.parametrize("loader", LOADERS)
def test_batches_arrive_on_the_gpu(root, loader):
    on_gpu = ImageFolderDataModule(root, 24, 4, loader=loader).val_dataloader()
    on_gpu.device = torch.device("cuda", 0)
    assert all(images.is_cuda and batch.is_cuda for images, batch in on_gpu)
    assert (pixels(on_gpu) - pixels(ImageFolderDataModule(root, 24, 4).val_dataloader())).abs().mean() <= 1


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 6), st.integers(0, 200), st.integers(1, 9))
def test_validation_batches_cover_each_sample_once(ranks, more, batch):
    of_ranks = [plan.validation_batches(ranks + more, batch, rank, ranks) for rank in range(ranks)]
    pieces = [piece for share in of_ranks for piece in share]
    assert sorted(np.concatenate(pieces)) == list(range(ranks + more))
    assert len({len(share) for share in of_ranks}) == 1 and all(0 < len(piece) <= batch + 1 for piece in pieces)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 4), st.data())
def test_micro_batches_cover_each_sample_once(ranks, micro, accumulate, data):
    split = Split(ranks * micro * accumulate, micro, ranks)
    count = data.draw(st.integers(1, split.batch))
    of_ranks = [plan.micro_batches(count, split, rank) for rank in range(ranks)]
    assert sorted(np.concatenate([piece for share in of_ranks for piece in share])) == list(range(count))
    assert len({len(share) for share in of_ranks}) == 1 and all(len(p) <= micro for share in of_ranks for p in share)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 3000), st.integers(1, 3000))
def test_crops_lie_inside_the_image(height, width):
    sizes = np.tile([height, width], (20, 1))
    for boxes in (
        CropAugmentation(8).random_boxes(sizes, np.random.default_rng(0)),
        CropAugmentation(8).centre_boxes(sizes),
    ):
        assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] >= 1).all() and (boxes[:, :2] + boxes[:, 2:] <= sizes).all()


def test_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    draw = torchvision.transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(torch.empty(3, 375, 500), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    ours = CropAugmentation(8).random_boxes(np.tile([375, 500], (3000, 1)), np.random.default_rng(0))
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=6) and ours.std(0) == pytest.approx(theirs.std(0), abs=6)
