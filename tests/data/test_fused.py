"""Under `transforms=fused` a training gets the batches that it got before, whatever its dataset is like."""

import importlib.util
import os
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
import user_datasets
from helpers import photo_folder, trial
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from user_datasets import Arrays, Looking, Photos, assert_alike, augment, look, photos_with

from trainperf import Settings, Unsupported
from trainperf.analysis.findings import suggest_settings
from trainperf.data.loader import in_memory
from trainperf.data.loader.costs import input_pipeline
from trainperf.data.transforms import operations
from trainperf.records.applied import Applied
from trainperf.records.evidence import Evidence

FUSED = {"transforms": "fused"}
MODULE_LEVEL = augment()
needs_dali = pytest.mark.skipif(not importlib.util.find_spec("nvidia.dali"), reason="needs DALI")


class Wrapper(Dataset):
    def __init__(self, inner, transform):
        self.inner, self.tf = inner, transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, i):
        image, label = self.inner[i]
        return self.tf(image), label


def folder(transform=None):
    return ImageFolder(((os.path.exists("tree") and "tree") or photo_folder("tree", 8, 0)) + "/train", transform)


def in_second_version():
    return v2.Compose([v2.ToImage(), v2.RandomResizedCrop(12), v2.ToDtype(torch.float32, True), v2.RandomErasing()])


def two_views():
    base = augment()
    return Photos(lambda image: [base(image), base(image)])


def with_unknown_steps():
    steps = [v1.RandomResizedCrop(20), v1.RandomRotation(20), v1.RandomCrop(16), v1.ToTensor()]
    return Photos(v1.Compose(steps))


KINDS = {
    "own class": Photos,
    "folder, second version": lambda: Subset(folder(in_second_version()), [5, 0, 3, 2, 1]),
    "arrays in a dict": lambda: Arrays(v1.Compose([v1.RandomCrop(20, 2), v1.ToTensor()])),
    "one transform": lambda: Arrays(v1.ToTensor()),
    "wrapped and joined": lambda: ConcatDataset(
        [Wrapper(folder(), augment()), Photos(v1.Compose([v1.Resize((16, 16)), v1.ToTensor()]))]
    ),
    "module level": lambda: photos_with(lambda self, i: MODULE_LEVEL(self.load(i))),
    "two views": two_views,
    "its own draws": lambda: photos_with(lambda self, i: (self.pipeline(self.load(i)), torch.rand(2), random.random())),
    "unknown steps": with_unknown_steps,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_batches_in_the_same_order(kind):
    def loader():
        return DataLoader(KINDS[kind](), 4, shuffle=True)

    seen, trainer = look(loader, FUSED)
    assert trainer.trainperf.ledger.applied.transforms == "fused", trainer.trainperf.no_effect
    assert_alike(look(loader)[0], seen, levels=1)


@pytest.mark.parametrize(
    ("make", "collate"),
    [
        (lambda: Photos(v1.Compose([v1.Resize(20), v1.ToTensor()])), lambda rows: [image * 2 for image, _ in rows]),
        (lambda: photos_with(lambda s, i: {"x": s.pipeline(s.load(i))}), lambda rows: default_collate(rows)["x"]),
    ],
)
def test_a_collate_function_gets_real_samples(make, collate):
    def loader():
        return DataLoader(make(), 4, collate_fn=collate)

    seen, trainer = look(loader, FUSED)
    assert not trainer.trainperf.no_effect
    assert_alike(look(loader)[0], seen, levels=2)


def test_workers_validation_and_the_models_layout():
    def loaders():
        check = Photos(v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.ToTensor()]))
        return DataLoader(Photos(), 4, shuffle=True, num_workers=1), DataLoader(check, 3)

    module = Looking()
    module.convolution = torch.nn.Conv2d(3, 3, 1)
    seen, trainer = look(loaders, FUSED | {"channels_last": True}, module)
    assert_alike(look(loaders)[0], seen, levels=1)
    assert seen[-1][0].is_contiguous(memory_format=torch.channels_last)
    assert trainer.train_dataloader.dataset.opened == 0  # as before, only its workers read it


def test_hooks_see_and_steer_the_users_own_objects():
    def hook(module, data):
        assert type(data) is Photos and type(data.pipeline) is v1.Compose
        module.seen.append([data[0], next(iter(module.trainer.train_dataloader))])
        if module.current_epoch == 1:
            data.pipeline.transforms[1].size = (12, 12)
        if module.current_epoch == 2:
            data.pipeline = with_unknown_steps().pipeline

    class Early(Looking):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0].view(-1, 1, 2), batch[1]

    runs = [look(lambda: DataLoader(Photos(), 4), given, Early(hook), max_epochs=3)[0] for given in (None, FUSED)]
    assert_alike(*runs, levels=1)


def test_a_wrong_operation_is_found_out_and_the_original_runs(monkeypatch):
    monkeypatch.setattr(operations.Flip, "apply", lambda self, images, parameters: images)
    seen, trainer = look(lambda: DataLoader(Photos(), 4), FUSED)
    assert (
        "on real samples it gave" in trainer.trainperf.no_effect["transforms"]
        and trainer.trainperf.ledger.applied.transforms == "original"
    )
    assert_alike(look(lambda: DataLoader(Photos(), 4))[0], seen)


def test_a_dataset_that_no_seed_repeats_cannot_be_checked():
    data = photos_with(lambda self, i: (self.pipeline(self.load(i)), np.random.default_rng().random()))
    assert "does not repeat itself" in look(lambda: DataLoader(data, 4), FUSED)[1].trainperf.no_effect["transforms"]


def test_noise_is_decoded_at_its_full_size():
    data = Photos(v1.Compose([v1.RandomResizedCrop(24, (0.5, 1)), v1.ToTensor()]))
    for i, path in enumerate(data.paths):
        Image.fromarray(np.random.default_rng(i).integers(0, 2, (130, 130, 3), np.uint8) * 255).save(path, quality=98)
    assert_alike(*(look(lambda: DataLoader(data, 4), given)[0] for given in (None, FUSED)), levels=2)


class Rows(Dataset):
    def __init__(self):
        self.x, self.y, self.scale = np.random.default_rng(0).normal(size=(30, 5)), torch.arange(30), 2

    def __len__(self):
        return 30

    def __getitem__(self, i):
        return {"x": torch.tensor(self.x[i] / self.scale, dtype=torch.float32), "y": int(self.y[i])}


def table():
    return TensorDataset(torch.randn(5, 21).T, torch.arange(21))


@pytest.mark.parametrize(
    "make", [table, Rows, lambda: Subset(ConcatDataset([table(), Subset(table(), [3, 1])]), torch.randperm(23)[:21])]
)
def test_data_in_memory_is_fetched_by_the_batch(make, monkeypatch):
    def loader():
        return DataLoader(make(), 5, shuffle=True)

    expected, fetched, fetch_batch = look(loader)[0], [], in_memory.fetch_batch
    monkeypatch.setattr(
        in_memory, "fetch_batch", lambda data, keys: fetched.append(batch := fetch_batch(data, keys)) or batch
    )
    seen, trainer = look(loader, FUSED)
    assert (
        not trainer.trainperf.no_effect and len(fetched) >= len(seen) and trainer.trainperf.monitor.samples in (42, 60)
    )
    assert_alike(expected, seen)


def in_place(self, i):
    row = self.x[i]
    row *= self.scale
    return row


def hides_its_branch(self, i):
    try:
        return self.x[i] if self.y[i] != 7 else -self.x[i]
    except:  # noqa: E722
        return self.x[i]


def cut_short(self, i):
    return self.x[i][:20]


@pytest.mark.parametrize("read", [lambda self, i: self.x[i] / self.x[i].max(), in_place, hides_its_branch, cut_short])
def test_rows_that_a_batch_would_mix_are_read_one_by_one(read):
    kind = type("Mine", (Rows,), {"__getitem__": read})
    seen, trainer = look(lambda: DataLoader(kind(), 5), FUSED)
    assert "transforms" in trainer.trainperf.no_effect
    assert_alike(look(lambda: DataLoader(kind(), 5))[0], seen)


def test_a_hugging_face_table():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"ids": [[i, 2] for i in range(9)], "text": list("abcdefghi")}).with_format(
        "torch"
    )
    seen, trainer = look(lambda: DataLoader(data, 4, shuffle=True), FUSED)
    assert not trainer.trainperf.no_effect
    assert_alike(look(lambda: DataLoader(data, 4, shuffle=True))[0], seen)


@needs_dali
@pytest.mark.parametrize(
    ("kind", "workers"), [("own class", 0), ("folder, second version", 1), ("arrays in a dict", 0)]
)
def test_dali_on_the_users_own_dataset(kind, workers):
    def loader():
        return DataLoader(KINDS[kind](), 8, shuffle=True, num_workers=workers)

    seen, trainer = look(loader, {"loader": "dali"})
    assert (
        trainer.trainperf.ledger.applied.loader == "dali"
        and trainer.trainperf.run.loaders.train.interceptor.transfer.dali._pipelines
    )
    assert_alike(look(loader)[0], seen, levels=2)


@needs_dali
def test_dali_is_refused_where_it_would_have_nothing_to_do():
    with pytest.raises(Unsupported, match="uses what its transform returns"):
        look(lambda: DataLoader(photos_with(lambda self, i: -self.pipeline(self.load(i))), 4), {"loader": "dali"})


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [FUSED, {"loader": "dali"}, {"pin_memory": True}], ids=str)
def test_batches_leave_the_loader_on_the_gpu(settings):
    def loader():
        return DataLoader(Photos(), 4, num_workers=1)

    def hook(module, data):
        assert next(iter(module.trainer.train_dataloader))[0].is_cuda == hasattr(module.trainer, "trainperf")

    assert_alike(look(loader, None, Looking(hook))[0], look(loader, settings, Looking(hook), accelerator="cuda")[0], 2)


def test_diagnose_gets_each_operations_cost_and_suggests_fusing():
    pipeline = input_pipeline(DataLoader(with_unknown_steps(), 4))
    fused = {step.name: step.fused for step in pipeline.steps}
    assert fused["RandomCrop"] and fused["ToTensor"] and not fused["RandomRotation"] and not pipeline.suits_dali
    assert all(step.ms > 0 for step in pipeline.steps) and "the rest of __getitem__" in fused
    evidence = Evidence.from_json(Evidence(pipeline=input_pipeline(DataLoader(Photos(), 4))).to_json())
    suggested = suggest_settings(evidence, defaultdict(float, input=0.9), "input", Applied.from_stored({}), Settings())
    assert [suggestion.changes for suggestion in suggested[:2]] == [
        FUSED,
        FUSED | {"cache": "disk"},
    ] and evidence.suits_dali


def test_diagnose_suggests_no_cache_that_would_have_no_effect():
    class Noise(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, i):
            return torch.rand(3)

    evidence = Evidence(pipeline=input_pipeline(DataLoader(Noise(), 4)))
    suggested = suggest_settings(evidence, defaultdict(float, input=0.9), "input", Applied.from_stored({}), Settings())
    assert "random numbers" in evidence.why_not_cached and not any("cache" in one.changes for one in suggested)


@pytest.mark.parametrize(
    ("settings", "is_random"),
    [
        (FUSED, False),
        pytest.param(FUSED | {"cache": "ram", "devices": 2, "micro_batch_size": 1}, True, marks=pytest.mark.slow),
    ],
)
def test_the_equivalence_check_allows_for_rounded_pixels(settings, is_random, work, tmp_path):
    user_datasets.write_photos(16)
    arguments = {"folder": str(tmp_path / "photos"), "random": is_random}
    result = work(trial(f"{user_datasets.__file__}:project", settings, arguments, task="check", max_epochs=2))
    assert result.status == "ok" and result.applied["transforms"] == "fused", result.traceback
    assert result.equivalence.verdict == "same", result.equivalence
