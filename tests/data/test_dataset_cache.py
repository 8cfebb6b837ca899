"""`cache` on users' own datasets: it changes not one bit, or it steps aside."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import photo
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from user_datasets import Looking, Photos, assert_alike, augment, look, photos_with, write_photos

from trainperf import Unsupported
from trainperf._utils.files import cache_dir
from trainperf.cli.main import main
from trainperf.data import ImageFolderDataModule
from trainperf.data.cache.samples import open_sample_cache
from trainperf.data.cache.split import NotCacheable
from trainperf.data.cache.store import open_store
from trainperf.errors import TrainperfError

DISK = {"cache": "disk"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINPERF_CACHE", str(tmp_path / "cache"))


def stored():
    return list(cache_dir("samples").glob("*.disk"))


def opened(data, **options):
    return open_sample_cache(DataLoader(data, **options), "disk", "train", keep_uint8=False)


def same_as_without(make, settings=DISK, hook=None, levels=0, workers=0, **arguments):
    def loader():
        return DataLoader(make(), 4, shuffle=True, num_workers=workers)

    expected = look(loader, None, Looking(hook), **arguments)[0]
    seen, trainer = look(loader, settings, Looking(hook), **arguments)
    assert_alike(expected, seen, levels)
    return trainer


class ByKeyword:
    """As albumentations: it has a generator of its own, and takes and returns named arrays."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, *, image, mask):
        top = self.generator.integers(8)
        image //= 2
        return {"image": image[top : top + 16, :16].copy(), "mask": mask[top : top + 16, :16].copy()}


def segmented(self, i):
    image = np.array(self.load(i))
    changed = self.pipeline(image=image, mask=image[..., 0] > 99)
    return changed["image"], changed["mask"]


def with_mask(self, i):
    image = v2.functional.to_image(self.load(i))
    image, mask = self.pipeline(image, tv_tensors.Mask(image[0] > 99))
    return {"image": image, "mask": mask}


def turned():
    data, exif = Photos(v1.Compose([v1.RandomApply([v1.Lambda(ImageOps.exif_transpose)]), augment()])), Image.Exif()
    exif[0x0112] = 6
    for i, path in enumerate(data.paths):
        photo(i).save(path, exif=exif)
    return data


KINDS = {
    "own class": Photos,
    "fixed whole": lambda: Photos(v1.Compose([v1.Resize((9, 9)), v1.ToTensor()])),
    "a function": lambda: Photos(lambda image: v1.ToTensor()(image.resize((8, 8))).mul_(random.random())),
    "by keyword": lambda: photos_with(segmented, ByKeyword()),
    "with a mask": lambda: photos_with(with_mask, v2.Compose([v2.Resize(20), v2.RandomCrop(16)])),
    "exif": turned,
}


@pytest.mark.parametrize("kind", KINDS)
def test_no_file_is_read_again_and_no_bit_changes(kind):
    def hook(module, data):
        module.counts = [*getattr(module, "counts", []), data.opened]

    trainer = same_as_without(KINDS[kind], hook=hook)
    assert (
        trainer.lightning_module.counts[0] == trainer.train_dataloader.dataset.opened
        and not trainer.trainperf.ledger.notes
    )


def test_with_fused_transforms_and_workers():
    trainer = same_as_without(Photos, {"cache": "ram", "transforms": "fused"}, levels=1, workers=2)
    assert not trainer.trainperf.no_effect and trainer.train_dataloader.dataset.opened == 0


def test_it_keeps_what_follows_the_resize_and_only_the_samples_in_use():
    data = Photos(count=24)
    for i, path in enumerate(data.paths):
        photo(i, 200, 150).save(path)
    opened(Subset(data, [1, 5, 9, 20]))
    assert stored()[0].stat().st_size < 4 * (20 * 26 * 3 + 2000)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_new_tail_uses_the_cache_and_a_new_head_ends_it(workers):
    def hook(module, data):
        if module.current_epoch == 1:
            data.pipeline = v1.Compose([v1.Resize(20), v1.RandomCrop(8), v1.ToTensor()])
        if module.current_epoch == 3:
            assert not hasattr(module.trainer, "trainperf") or not module.trainer.trainperf.ledger.notes
            data.pipeline.transforms[0].size = 12

    trainer = same_as_without(Photos, hook=hook, workers=workers, max_epochs=5)
    assert "dataset.pipeline.0.size has changed" in trainer.trainperf.ledger.notes[0]


def test_labels_and_files_that_change_during_the_training():
    def labelled():
        data = photos_with(lambda self, i: (self.pipeline(self.load(i)), self.labels[i]))
        data.labels = np.arange(8)
        photo(0).save(data.paths[0])
        return data

    def relabel(module, data):
        data.labels += module.current_epoch

    def repaint(module, data):
        if module.current_epoch:
            photo(77).save(data.paths[0])

    assert "labels" in same_as_without(labelled, hook=relabel).trainperf.ledger.notes[0]
    assert "files" in same_as_without(labelled, hook=repaint).trainperf.ledger.notes[0]


def test_an_attribute_that_is_set_within_an_epoch():
    data = photos_with(lambda self, i: self.load(i).size[0] * self.scale)
    data.scale = 1
    kept = opened(data)
    kept.start_watching()
    assert kept.check(thorough=False) is None
    data.scale = 2
    assert "scale" in kept.check(thorough=False) and kept.read([0]) == [80]


def test_it_is_reused_until_a_file_or_the_code_changes_and_is_then_replaced():
    def written(read=Photos.__getitem__):
        opened(photos_with(read, None, 40))
        (file,) = stored()
        return file.stat().st_mtime_ns

    first = written()
    assert written() == first
    photo(99).save(write_photos()[1])  # none of those that are read again
    assert (second := written()) != first
    photo(98).save("photos/new.jpg")
    assert (third := written()) != second
    assert written(lambda self, i: (self.pipeline(self.load(i)), -1 if i == 1 else i)) != third


COINS = {"random": random.random, "numpy": np.random.rand, "fresh": lambda: np.random.default_rng().random()}


@pytest.mark.parametrize("coin", COINS)
def test_a_rare_flip_is_never_frozen(coin):
    def load(path):
        image = Image.open(path)
        return ImageOps.mirror(image) if COINS[coin]() < 0.01 else image

    write_photos(2, "photos"), Path("tree").mkdir(), os.rename("photos", "tree/a")
    with pytest.raises(Unsupported, match="freeze"):
        opened(ImageFolder("tree", augment(), loader=load))
    with pytest.raises(NotCacheable, match="draws random numbers"):
        opened(photos_with(lambda self, i: load(self.paths[i]) if i == 1 else i, None, 40))
    assert not stored()


def test_a_coin_that_cannot_be_watched_shows_in_second_reads():
    with pytest.raises(NotCacheable):
        opened(photos_with(lambda self, i: os.urandom(1)[0] % 2, None, 2))
    assert not stored()


def test_samples_that_follow_a_count_of_reads_are_not_kept():
    with pytest.raises(NotCacheable, match="counts its reads"):
        opened(photos_with(lambda self, i: (self.load(i).size, self.opened > 5000)))


def test_what_a_first_read_sets_up_is_watched_from_then_on():
    def read(self, i):
        self.table = np.load("table.npy") if self.table is None else self.table
        return self.table[i]

    def lazy():
        data = photos_with(read)
        data.table = None
        return data

    np.save("table.npy", np.arange(8))
    kept = opened(data := lazy())
    kept.start_watching()
    data.table = data.table + 1
    assert "table" in kept.check(thorough=False)
    assert b"table.npy" in kept.records[8].tobytes()  # among the files that are watched


def test_a_dataset_that_does_more_after_its_transform_keeps_its_decoded_files(monkeypatch):
    def read(self, i):
        image = self.load(i)
        return self.pipeline(ImageOps.flip(image) if random.random() < 0.5 else image) * 2

    trainer = same_as_without(lambda: photos_with(read))
    assert "Only the decoded files" in trainer.trainperf.ledger.notes[0]
    kept, data = (
        trainer.trainperf.run.loaders.train.interceptor.fetcher.reader.cache,
        trainer.train_dataloader.dataset,
    )
    photo(5).save(data.paths[1])
    monkeypatch.setattr(Image, "open", lambda path: 1 / 0)
    assert kept.read([0])[0].shape == (3, 16, 16)
    with pytest.raises(ZeroDivisionError):
        kept.read([1])


def test_one_that_is_random_throughout_is_refused():
    class Noise(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, i):
            return torch.rand(2)

    with pytest.raises(Unsupported, match="draws random numbers outside its transforms"):
        look(lambda: DataLoader(Noise(), 2), DISK)


def test_albumentations_and_opencv():
    cv2, albumentations = pytest.importorskip("cv2"), pytest.importorskip("albumentations")

    def pipeline():
        steps = [albumentations.Resize(20, 20), albumentations.RandomCrop(16, 16), albumentations.HorizontalFlip()]
        return albumentations.Compose(steps, seed=3)

    def read(self, i):
        return self.pipeline(image=cv2.cvtColor(cv2.imread(self.paths[i]), cv2.COLOR_BGR2RGB))["image"]

    assert not same_as_without(lambda: photos_with(read, pipeline())).trainperf.ledger.notes
    assert stored()[0].stat().st_size < 8 * (20 * 20 * 3 + 1000)
    trainer = same_as_without(lambda: photos_with(lambda self, i: read(self, i) / 255, pipeline()))
    assert "Only the decoded files" in trainer.trainperf.ledger.notes[0]


def test_our_data_module_reuses_its_cache_under_another_seed():
    Path("tree").mkdir(), write_photos(8, "tree/a")

    def images(seed, cache):
        data = ImageFolderDataModule("tree", 8, 8, cache=cache, seed=seed, val_fraction=0.4)
        return [next(iter(loader))[0] for loader in (data.train_dataloader(), data.val_dataloader())]

    images(0, "disk")
    written = {file: file.stat().st_mtime_ns for file in stored()}
    assert_alike(images(1, "none"), images(1, "disk"), levels=9)  # normalised, so 2 in the pixels
    assert written == {file: file.stat().st_mtime_ns for file in stored()}


def test_our_data_module_replaces_its_cache_and_what_a_killed_fill_left():
    def fill():
        data = ImageFolderDataModule("tree", 8, 8, cache="disk")
        data.train_dataloader().prepare(), data.val_dataloader().prepare()
        return {file: file.stat().st_size for file in stored()}

    Path("tree").mkdir(), write_photos(8, "tree/a")
    before = fill()
    write_photos(9, "tree/a")
    (left := cache_dir("samples") / f".{stored()[0].name}.abcd.partial").touch()
    after = fill()
    assert before.keys() == after.keys() and all(after[file] > before[file] for file in after) and not left.exists()
    assert len(list(cache_dir("index").iterdir())) == 1


@pytest.mark.parametrize("kind", ["ours", "the user's"])
def test_training_with_a_cache_in_memory_and_no_writable_home(kind, monkeypatch):
    def make():
        return ImageFolderDataModule("tree", 8, 4) if kind == "ours" else DataLoader(Photos(), 4)

    Path("tree").mkdir(), write_photos(8, "tree/a"), Path("file").touch()
    monkeypatch.setenv("TRAINPERF_CACHE", "file/cache")
    batches, trainer = look(make, {"cache": "ram"})
    assert trainer.trainperf.applied["cache"] == "ram"
    assert_alike(look(make)[0], batches, levels=9)


def test_without_a_writable_home(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TRAINPERF_CACHE", "file/cache")
    assert open_store("ram", "name", 1, lambda: [np.full(2, 0), np.full(2, 1)], 10)[1].tolist() == [1, 1]
    with pytest.raises(TrainperfError, match="Set TRAINPERF_CACHE"):
        open_store("disk", "name", 1, lambda: [np.full(2, 0), np.full(2, 1)], 10)


def test_a_full_dev_shm_is_explained(monkeypatch):
    def read(*_, **__):
        raise RuntimeError(
            "unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left on device (28)"
        )

    data = photos_with(read)
    with pytest.raises(Unsupported, match="Enlarge /dev/shm"):
        look(lambda: DataLoader(data), {})
    monkeypatch.setattr("trainperf.data.image_folder.backends.run_job", read)
    Path("tree").mkdir(), write_photos(4, "tree/a")
    with pytest.raises(Unsupported, match="Enlarge /dev/shm"):
        look(lambda: ImageFolderDataModule("tree", 8, 2), {"workers": 1})


def test_the_command_lists_and_clears_only_what_is_ours(capsys):
    (left := cache_dir("samples") / ".0123.disk.abcd.partial").touch()
    (foreign := cache_dir() / "notes.txt").touch()
    opened(Photos())
    assert not left.exists()
    main(["cache"])
    assert "samples of Photos in" in capsys.readouterr().out
    main(["cache", "clear"])
    main(["cache"])
    assert "Nothing is cached" in capsys.readouterr().out and not stored() and foreign.exists()
