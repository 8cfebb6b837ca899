"""`cache` and `transforms=fused` give every sample as the dataset's own code does, or step aside.

The guard is off, and the odd samples are none of those that the first check reads: this holds by construction.
"""

import contextlib
import functools
import glob
import io
import itertools
import os
import random
import shutil
import sqlite3
import time
import warnings
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import photo
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from trainperf import Settings
from trainperf.data.cache import log
from trainperf.data.cache.images import ImageCache
from trainperf.data.cache.samples import SampleCache
from trainperf.data.compare import difference
from trainperf.data.loader import caching
from trainperf.data.loader.context import LoaderContext
from trainperf.data.loader.prepare import prepare_dataloader
from trainperf.data.probing import probe_indices
from trainperf.data.transforms import fusion
from trainperf.records.applied import Ledger

COUNT, ODD = 40, 14
FUSED, DISK = {"transforms": "fused"}, {"cache": "disk"}
ALL = [pytest.param(FUSED, id="fused"), pytest.param(DISK, id="cache"), pytest.param(FUSED | DISK, id="both")]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINPERF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(caching, "_fills_at_once", False)


def settle():
    time.sleep(1.5e-9 * log._TICK_NS)


def write_pictures(suffix="png", size=(24, 20)):
    paths = [f"{i}.{suffix}" for i in range(COUNT)]
    if not os.path.exists(paths[-1]):
        for i, path in enumerate(paths):
            photo(i, *size).save(path)
        settle()
    return paths


def augment():
    steps = [v1.Resize(18), v1.RandomCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.3, 0.7)]
    return v1.Compose(steps)


class Custom(Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return COUNT


def dataset(read, **attributes):
    return type("Mine", (Custom,), {"__getitem__": read})(**attributes)


def pictures(read, suffix="png", **attributes):
    return dataset(read, **{"paths": write_pictures(suffix), "transform": augment()} | attributes)


class Epochs:
    """The batches of some epochs. `between(dataset, number)` runs before each batch."""

    def __init__(self, make, given=None, count=3, between=None, **options):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        self.data, self.batches, self.misses = make(), [], []
        loader = DataLoader(self.data, 8, **{"shuffle": True} | options)
        assert len(self.data) != COUNT or not any(ODD in probe_indices(loader, n) for n in (8, 16))
        with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore"):
            self.cache = None
            if given:
                chosen = Settings(**given, guard="none")
                self.ledger = Ledger(chosen)
                prepared = prepare_dataloader(loader, chosen, LoaderContext(), undo, ledger=self.ledger)
                loader, fetcher = prepared.loader, prepared.interceptor.fetcher
                self.cache = fetcher and fetcher.reader.cache
            for _ in range(count):
                before, batches = getattr(self.cache, "misses", 0), iter(loader)
                for _ in range(len(loader)):
                    if between:
                        between(self.data, len(self.batches))
                    self.batches.append(next(batches))
                self.misses.append(getattr(self.cache, "misses", 0) - before)
        self.batches.append([torch.rand(1), random.random(), np.random.rand()])


def same(make, given, tolerance=0, **options):
    expected, found = Epochs(make, None, **options), Epochs(make, given, **options)
    assert difference(expected.batches, found.batches, tolerance) is None
    return found


@pytest.fixture
def postponed(monkeypatch):
    """The jobs that fused transforms ran."""
    jobs, make = [], fusion.FusedBatch._job
    monkeypatch.setattr(fusion.FusedBatch, "_job", lambda *args: jobs.append(make(*args)) or jobs[-1])
    return jobs


def plain(self, i):
    return self.transform(Image.open(self.paths[i]).convert("RGB")), i


def paired_by_state(self, i):
    state = torch.get_rng_state()
    image = self.transform(Image.open(self.paths[i]))
    if i != ODD:
        return image, torch.zeros(3, 16, 16)
    torch.default_generator.set_state(state)
    return image, self.transform(Image.open(self.paths[0]))


def paired_by_seed(self, i):
    seed = random.getrandbits(32)
    torch.manual_seed(seed)
    image = self.transform(Image.open(self.paths[i]))
    torch.manual_seed(seed + (i != ODD))
    return image, self.transform(Image.open(self.paths[0]))


def peeks_at_the_generator(self, i):
    noise = torch.zeros(1)
    if i == ODD:
        with torch.random.fork_rng():
            noise = torch.rand(1)
    return self.transform(Image.open(self.paths[i])), noise


def counts(self, i):
    self.reads = getattr(self, "reads", 0) + (i == ODD)
    return self.transform(Image.open(self.paths[i])), self.reads


def fills_a_dict(self, i):
    sample = {"image": Image.open(self.paths[i]).convert("RGB")}
    sample["image"] = self.transform(sample["image"])
    sample["label"] = i
    sample.update(name=str(i))
    return sample


def appends_views(self, i):
    image = Image.open(self.paths[i]).convert("RGB")
    views = []
    for _ in range(2):
        views.append(self.transform(image))
    return dict(views=views, label=i)  # noqa: C408


def adds_to_a_sample(self, i):
    return (*plain(self, i), 1) + (2,), {**fills_a_dict(self, i), "more": 3}  # noqa: RUF005


def retries(self, i):
    while True:
        try:
            image = Image.open(self.paths[i] if i != ODD else "absent").convert("RGB")
            break
        except OSError:
            i = random.randrange(COUNT)
    return self.transform(image)


ORDINARY = [plain, paired_by_state, paired_by_seed, peeks_at_the_generator, counts, fills_a_dict, appends_views]


@pytest.mark.parametrize("given", ALL)
@pytest.mark.parametrize("read", [*ORDINARY, adds_to_a_sample, retries])
def test_generators_and_state_keep_the_fast_paths_and_every_bit(read, given, postponed):
    found = same(lambda: pictures(read), given)
    assert not found.ledger.no_effect
    assert len(postponed) >= 15 * ("transforms" in given)
    assert found.misses[1:] == [0, 0] and (found.misses[0] > 0) == ("cache" in given)


def resizes_by_sample(self, i):
    self.transform.transforms[0].size = 30 if i == ODD else 18
    return plain(self, i)


def reorders_its_steps(self, i):
    if i == ODD:
        self.transform.transforms[1:3] = self.transform.transforms[2:0:-1]
    return plain(self, i)


def writes_under_the_image(self, i):
    pixels = np.full((20, 24), i, np.uint8)
    shared, copied = Image.fromarray(pixels), Image.fromarray(pixels).convert("L")
    pixels += i == ODD
    views = self.transform(shared), self.transform(copied)
    pixels += 1
    return views


def reuses_a_temporary_file(self, i):
    shutil.copy(self.paths[i], "temporary.png")
    image = Image.open("temporary.png").convert("RGB")
    if i == ODD:
        os.remove("temporary.png"), shutil.copy(self.paths[0], "temporary.png")
    return self.transform(image)


@pytest.mark.parametrize(
    "read", [resizes_by_sample, reorders_its_steps, writes_under_the_image, reuses_a_temporary_file]
)
def test_what_a_read_changes_counts_at_once(read):
    assert "transforms" not in same(lambda: pictures(read), FUSED | DISK, count=2).ledger.no_effect


def asks_for_types(self, i):
    opened = Image.open(self.paths[i])
    image = opened.convert("RGB")
    result = self.transform(image)
    kinds = (type(opened), type(image), type(result), result is None) if i == ODD else ()
    return result, str(kinds)


def through_a_helper(self, i):
    return self.transform(describe(Image.open(self.paths[i]).convert("RGB"), i))


def describe(image, i):
    return ImageOps.flip(image) if i == ODD and type(image) is Image.Image else image


def keeps_the_result(self, i):
    result = self.transform(Image.fromarray(np.asarray(Image.open(self.paths[i]))))
    if i == ODD:
        self.kept = result
    return result, float(getattr(self, "kept", torch.zeros(1)).sum())


def in_a_loop(self, i):
    views = None
    for _ in range(2):
        kind = type(views).__name__
        views = self.transform(Image.open(self.paths[i]))
    return views, kind


@functools.cache
def remembered(self, i):
    return self.transform(Image.open(self.paths[i]))


def drafted(self, i):
    image = Image.open(self.paths[i])
    if i == ODD:
        image.draft("L", (6, 5))
    return self.transform(image.convert("RGB")), torch.zeros(2, 2), image.format, image.width


def under_another_name(self, i):
    sample = {}
    alias = sample
    sample["image"] = self.transform(Image.open(self.paths[i]))
    return sample, alias["image"].sum() if i == ODD else torch.zeros(())


def into_a_kept_list(self, i):
    views = vars(self).setdefault("views", [])
    views.append(self.transform(Image.open(self.paths[i])))
    return self.views[0] * 2


def test_a_memo_gets_no_stand_in():
    def load(path):
        return Image.open(path).convert("RGB")

    def read(self, i):
        return self.transform(remembered(self.paths[i]))

    remembered = functools.cache(load)
    found = Epochs(lambda: pictures(read), FUSED | DISK, count=1)
    assert all(type(remembered(path)) is Image.Image for path in found.data.paths) and not found.ledger.no_effect


TELLING = [asks_for_types, through_a_helper, keeps_the_result, in_a_loop, remembered, drafted]


@pytest.mark.parametrize("given", ALL)
@pytest.mark.parametrize("read", [*TELLING, under_another_name, into_a_kept_list])
def test_code_that_could_tell_gets_no_stand_in(read, given, monkeypatch):
    monkeypatch.setattr("trainperf.data.fallback.read_original", lambda: pytest.fail("a stand-in was used"))
    same(lambda: pictures(read, "jpg"), given)


def skips_in_the_transform(self, i):
    try:
        return self.transform(Image.open(self.paths[i])), i
    except OSError:
        return self[i + 1]


def skips_in_a_caller(self, i):
    with contextlib.suppress(OSError):
        return plain(self, i)
    return plain(self, 0)


def skips_in_the_conversion(self, i):
    try:
        image = Image.open(self.paths[i]).convert("RGB")
    except OSError:
        image = Image.new("RGB", (20, 20))
    return self.transform(image), i


@pytest.mark.parametrize("given", ALL)
@pytest.mark.parametrize("read", [skips_in_the_transform, skips_in_a_caller, skips_in_the_conversion])
def test_a_damaged_file_raises_where_the_dataset_expects_it(read, given):
    damaged = write_pictures("jpg")[ODD]
    os.truncate(damaged, os.path.getsize(damaged) - 30)
    same(lambda: pictures(read, "jpg"), given)
    with pytest.raises(OSError, match="truncated"):
        Epochs(lambda: pictures(plain, "jpg"), given)


def with_rare_mask(self, i):
    image = self.transform(Image.open(self.paths[i]).convert("RGB"))
    if i != ODD:
        return image, 0
    return image, self.transform(Image.open("mask.jpg").convert("RGB"))


@pytest.mark.parametrize("given", [FUSED, FUSED | DISK], ids=["fused", "both"])
def test_only_a_lone_photograph_is_approximated(given, postponed):
    write_pictures("jpg", (160, 130))
    Image.fromarray(np.uint8(255) * (np.random.default_rng(0).random((130, 160, 3)) > 0.99)).save("mask.jpg")
    make = functools.partial(pictures, with_rare_mask, "jpg")
    expected, found = (Epochs(make, chosen, collate_fn=list).batches[:-1] for chosen in (None, given))
    for pair in zip(expected, found, strict=True):
        has_mask = any(torch.is_tensor(mask) for _, mask in pair[0])
        assert difference(*pair, 0 if has_mask else 2) is None
    assert given != FUSED or {job.pipeline.operations[0].with_pillow for job in postponed} == {False, True}


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("order", [1, -1])
def test_masks_keep_their_last_bit(mode, order):
    def read(self, i):
        return self.transform(Image.fromarray(self.masks[i]))

    masks = np.random.default_rng(0).integers(256, size=(COUNT, 24, 24, 3), dtype=np.uint8)
    masks = (masks * (masks % 7 == 0))[..., 0 if mode == "L" else slice(None)]
    transform = v1.Compose([*[v1.ToTensor(), v1.Resize(11)][::order], v1.RandomVerticalFlip()])
    assert not same(lambda: dataset(read, masks=masks, transform=transform), FUSED, count=1).ledger.no_effect


def as_array(self, i):
    with Image.open(self.paths[i]) as image:
        pixels = np.array(image)
        return pixels[random.randrange(4) :][:8].astype(np.float32), str(image.info), str(image.getpalette())


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1", "I;16"])
def test_any_use_of_a_png_gets_its_cached_pixels(mode):
    for i, path in enumerate(write_pictures()):
        image = photo(i, 12, 12)
        (image.convert("L") if mode == "I;16" else image).convert(mode).save(path)
    settle()
    found = same(lambda: dataset(as_array, paths=write_pictures()), DISK)
    assert found.misses == [COUNT, 0, 0] and "Only the decoded files" in found.ledger.notes[0]


@pytest.mark.parametrize("source", ["bytes", "archive", "opencv"])
def test_images_in_memory_are_known_by_their_bytes_unless_they_were_just_encoded(source):
    cv2 = pytest.importorskip("cv2")

    def read(self, i):
        data = self.files[i]
        if self.compresses:
            Image.open(self.paths[i]).save(buffer := io.BytesIO(), "jpeg", quality=random.randrange(20, 90))
            data = buffer.getvalue()
        if source == "opencv":
            return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) * random.random()
        with zipfile.ZipFile(io.BytesIO(), "w") as archive:
            archive.writestr("image", data)
            return self.transform(Image.open(io.BytesIO(data) if source == "bytes" else archive.open("image")))

    def make(compresses=False):
        return pictures(read, "jpg", files=[Path(p).read_bytes() for p in write_pictures("jpg")], compresses=compresses)

    def change(data, batch):
        if batch == 5:
            data.files[ODD] += b"another file"

    assert same(make, DISK, between=change).misses == [COUNT, 1, 0]
    assert same(functools.partial(make, True), DISK, count=2).misses[1] == 0


def test_fixed_samples_are_kept_under_tensor_keys_and_where_nothing_can_be_fused():
    def read(self, i):
        return self.transform(torch.ones(1, 4, 4) * i).sum(), i

    make = functools.partial(dataset, read, transform=v1.CenterCrop(2))
    found = same(make, FUSED | DISK, shuffle=False, sampler=torch.arange(COUNT))
    assert type(found.cache) is SampleCache and found.misses == [COUNT, 0, 0]


def test_a_step_of_the_users_gets_the_exif_data():
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(0, 24, 20).save(write_pictures("jpg")[ODD], exif=exif)
    settle()
    transform = v1.Compose([v1.Resize(18), v1.RandomApply([v1.Lambda(ImageOps.exif_transpose)]), augment()])
    assert same(lambda: pictures(plain, "jpg", transform=transform), DISK).misses == [COUNT, 0, 0]


def test_albumentations_with_opencv_and_with_tiffs():
    cv2, albumentations = pytest.importorskip("cv2"), pytest.importorskip("albumentations")

    def pipeline():
        return albumentations.Compose([albumentations.RandomCrop(16, 16), albumentations.HorizontalFlip()], seed=3)

    def with_opencv(self, i):
        return self.transform(image=cv2.cvtColor(cv2.imread(self.paths[i]), cv2.COLOR_BGR2RGB))["image"]

    def with_tiffs(self, i):
        image = Image.open(self.paths[i]).convert("RGB")
        changed = self.transform(image=np.array(image), mask=np.array(image.convert("L")))
        return torch.from_numpy(changed["image"].copy()), torch.from_numpy(changed["mask"].copy())

    assert same(lambda: pictures(with_opencv, transform=pipeline()), DISK).misses == [COUNT, 0, 0]
    assert "cache" in same(lambda: pictures(with_tiffs, "tif", transform=pipeline()), DISK).ledger.no_effect


def test_albumentations_with_boxes_keeps_its_workers():
    albumentations = pytest.importorskip("albumentations")

    def read(self, i):
        changed = self.transform(image=np.zeros((9, 9, 3), np.uint8), bboxes=[[1, 1, 3, 2 + i % 5]], names=[str(i)])
        return torch.tensor(changed["bboxes"]), changed["names"][0]

    def make():
        boxes = albumentations.BboxParams("pascal_voc", ["names"])
        return dataset(read, transform=albumentations.Compose([albumentations.HorizontalFlip(1)], boxes))

    assert not same(make, {"workers": 1}, count=1).ledger.switched_off


@pytest.mark.parametrize("workers", [0, 2])
def test_an_image_folder_fills_its_cache_in_the_first_epoch_and_a_later_run_uses_it(workers):
    Path("tree/a").mkdir(parents=True)
    for path in write_pictures("jpg", (160, 130)):
        os.rename(path, f"tree/a/{path}")
    settle()

    def make():
        return Subset(ImageFolder("tree", augment()), range(1, COUNT))

    assert type(Epochs(make, DISK, count=0).cache) is ImageCache
    (file,) = Path(os.environ["TRAINPERF_CACHE"]).rglob("*.disk")
    assert file.stat().st_size < 100
    same(make, DISK, count=1, num_workers=workers)
    assert file.stat().st_size < COUNT * (18 * 22 * 3 + 400)  # after the resize
    assert same(make, FUSED | DISK, count=1).misses == [0]


def test_a_trial_fills_its_cache_beforehand():
    caching.fill_caches_before_training()
    assert same(lambda: pictures(plain), DISK, count=1).misses == [0]


@pytest.mark.parametrize("transform", [augment(), v1.Compose([v1.Resize(9), v1.ToTensor()])], ids=["images", "samples"])
def test_a_file_or_a_step_that_changes_counts_from_the_next_batch(transform):
    def make():
        photo(ODD, 24, 20).save(write_pictures()[ODD], compress_level=0)
        transform.transforms[0].size = 18
        settle()
        return pictures(plain, transform=transform)

    def change(data, batch):
        if batch == 6:  # of the same size, and with its time set back
            before = os.stat(data.paths[ODD])
            photo(99, 24, 20).save(data.paths[ODD], compress_level=0)
            os.utime(data.paths[ODD], ns=(before.st_atime_ns, before.st_mtime_ns))
        if batch == 17:
            data.transform.transforms[0].size = 20

    assert same(make, DISK, count=4, between=change).cache


def from_arrays(self, i):
    label = int(Path(f"labels/{i}.txt").read_text()) if os.path.exists(f"labels/{i}.txt") else 0
    return torch.from_numpy(np.load(f"{i}.npy")).T * SCALE[0], label + self.labels[i], len(glob.glob("extra/*"))


SCALE = [1]


def arrays():
    SCALE[0] = 1
    if not os.path.exists("labels"):
        os.mkdir("labels"), os.mkdir("extra")
        for i in range(COUNT):
            np.save(f"{i}.npy", np.full((2, 3), i))
    for path in glob.glob("labels/*") + glob.glob("extra/*"):
        os.remove(path)
    np.save(f"{ODD}.npy", np.zeros((2, 3), int))
    settle()
    return dataset(from_arrays, labels=np.arange(COUNT))


CHANGES = {
    "a file": lambda data: np.save(f"{ODD}.npy", np.ones((2, 3), int)),
    "a file that was absent": lambda data: Path(f"labels/{ODD}.txt").write_text("5"),
    "a listing": lambda data: Path("extra/new").touch(),
    "an array": lambda data: data.labels.__setitem__(ODD, -1),
    "a global": lambda data: SCALE.__setitem__(0, 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_fixed_samples_are_kept_until_something_that_they_depend_on_changes(change):
    found = same(arrays, DISK, count=4, between=lambda data, batch: batch == 11 and CHANGES[change](data))
    assert type(found.cache) is SampleCache and found.misses[:2] == [COUNT, 0]


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_run_keeps_only_the_samples_that_are_current(change):
    data = arrays()
    assert [Epochs(lambda: data, DISK, count=1).misses for _ in range(2)] == [[COUNT], [0]]
    CHANGES[change](data)
    assert same(lambda: data, DISK, count=1).misses[0] in (1, COUNT)


def restores_numpy(self):
    state = np.random.get_state()
    value = np.random.rand()
    np.random.set_state(state)
    return value


def restores_torch(self):
    with torch.random.fork_rng():
        return torch.rand(()).item()


def bumps(self):
    self.reads[0] += 1
    return self.reads[0]


def asks_a_database(self):
    with contextlib.closing(sqlite3.connect("labels.db")) as database:
        return database.execute("select label from labels").fetchone()[0]


IMPURE = {
    "random": lambda self: random.random(),
    "numpy, restored": restores_numpy,
    "torch": lambda self: torch.empty(()).normal_().item(),
    "torch, restored": restores_torch,
    "a transform": lambda self: v1.RandomErasing(1)(torch.ones(1, 9, 9)).sum().item(),
    "the seed": lambda self: torch.initial_seed() % 1000,
    "the worker": lambda self: torch.utils.data.get_worker_info() is None,
    "the time": lambda self: time.time() > 0,
    "the environment": lambda self: int(os.environ["LABEL"]),
    "a counter": bumps,
    "a database": asks_a_database,
}


def label_everywhere(data, batch):
    os.environ["LABEL"] = str(batch)
    np.random.rand(), torch.rand(1)
    if batch % 5 == 0:
        with contextlib.closing(sqlite3.connect("labels.db")) as database, database:
            database.executescript("pragma synchronous = off; create table if not exists labels (label)")
            database.execute("replace into labels (rowid, label) values (1, ?)", (batch,))


def rarely(self, i):
    return float(self.rare(self)) if i == ODD else float(self.reads[0])


@pytest.mark.parametrize("kind", IMPURE)
def test_one_sample_that_is_not_fixed_ends_the_cache(kind, monkeypatch):
    monkeypatch.setenv("LABEL", "0")
    found = same(lambda: dataset(rarely, rare=IMPURE[kind], reads=[0]), DISK, between=label_everywhere)
    assert found.cache.refusal


def read_frame(path):
    import cv2

    return cv2.VideoCapture(path).read()[1]


@pytest.mark.parametrize("kind", ["video", "flow", "sound"])
def test_other_kinds_of_file_are_never_stale(kind):
    cv2 = pytest.importorskip("cv2")
    read_flow = cv2.readOpticalFlow

    def write(value):
        video = cv2.VideoWriter("a.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (16, 16))
        video.write(np.full((16, 16, 3), value, np.uint8)), video.release()
        cv2.writeOpticalFlow("a.flo", np.full((2, 2, 2), value, np.float32))
        with wave.open("a.wav", "w") as sound:
            sound.setparams((1, 1, 8000, 0, "NONE", "")), sound.writeframes(bytes([value]))
        settle()

    def read_sound(self, i):
        with wave.open("a.wav") as sound:
            return sound.readframes(1)[0]

    read = {
        "video": lambda self, i: read_frame("a.avi"),
        "flow": lambda self, i: read_flow("a.flo"),
        "sound": read_sound,
    }[kind]
    found = same(lambda: write(9) or dataset(read), DISK, count=2, between=lambda _, batch: batch == 7 and write(200))
    refusal = {"video": "calls VideoCapture.read", "flow": "calls readOpticalFlow"}.get(kind)
    assert refusal in found.ledger.no_effect["cache"] if refusal else type(found.cache) is SampleCache


def test_a_cached_property_is_no_handle():
    class Lazy(Custom):
        @functools.cached_property
        def labels(self):
            return np.arange(COUNT)

        def __init__(self):
            self.classes = len(self.labels)

        def __getitem__(self, i):
            return int(self.labels[i])

    ledger = same(Lazy, DISK | {"workers": 1}, count=1).ledger
    assert not ledger.no_effect and not ledger.switched_off


def alternates(self, i):
    self.is_odd = not self.is_odd
    return self.is_odd


def loads_at_first(self, i):
    self.table = np.arange(COUNT) if self.table is None else self.table
    return self.table[i]


def test_state_may_be_set_up_by_a_read_but_not_go_round():
    assert same(lambda: dataset(loads_at_first, table=None), DISK).misses[-1] == 0
    found = Epochs(lambda: dataset(alternates, is_odd=False), DISK, count=0)
    assert "changes dataset.is_odd" in found.ledger.no_effect["cache"]


HIDDEN = {
    "generator": lambda: np.random.default_rng(0),
    "Connection": lambda: sqlite3.connect(":memory:"),
    "in a file": lambda: np.memmap("labels", np.uint8, "w+", shape=4)[1:],
    "shared memory": lambda: [torch.zeros(1).share_memory_()],
    "BufferedReader": lambda: open(__file__, "rb"),
    "lru_cache": lambda: functools.lru_cache(len),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_state_that_cannot_be_watched_rules_the_cache_out(kind):
    held = HIDDEN[kind]()
    found = Epochs(lambda: dataset(lambda self, i: i, held=held), DISK, count=0)
    assert kind.lower() in found.ledger.no_effect["cache"].lower()
    getattr(held, "close", int)()


def seeded_by_the_worker(self, i):
    return torch.initial_seed() % 1000 if i == ODD else i


def test_a_workers_seed_is_new_in_each_epoch():
    same(lambda: dataset(seeded_by_the_worker), DISK, num_workers=1)


BRANCHES = [plain, paired_by_state, paired_by_seed, peeks_at_the_generator, counts, asks_for_types, keeps_the_result]


def by_table(self, i):
    return self.table[i](self, ODD if i in self.odd else i)


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from([FUSED, DISK, FUSED | DISK]),
    st.sampled_from(BRANCHES),
    st.dictionaries(st.integers(0, COUNT - 1), st.sampled_from(BRANCHES), max_size=4),
)
def test_whole_epochs_of_datasets_with_rare_branches(given, usual, rare):
    table = [rare.get(i, read) for i, read in zip(range(COUNT), itertools.repeat(usual))]
    same(lambda: pictures(by_table, table=table, odd=set(rare)), given, count=2, collate_fn=list)
