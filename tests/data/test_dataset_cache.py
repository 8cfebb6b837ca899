"""Where caches are kept, and how they are replaced. What they hold is tested in test_exact_samples.py."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils.data import DataLoader
from user_datasets import Photos, assert_alike, look, photos_with, write_photos

from trainperf import Unsupported
from trainperf._utils.files import cache_dir
from trainperf.cli.main import main
from trainperf.data import ImageFolderDataModule
from trainperf.data.cache import log
from trainperf.data.loader.caching import open_dataset_cache
from trainperf.errors import TrainperfError


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINPERF_CACHE", str(tmp_path / "cache"))


def stored():
    return list(cache_dir("samples").glob("*.disk"))


@pytest.mark.parametrize("mode", ["ram", "disk"])
def test_ranks_share_a_log_whose_records_count_only_in_their_version(mode):
    first, second = (log.open_log(mode, ["name"], "content", 0) for _ in range(2))
    first.put("key", 1, b"abc")
    assert bytes(second.get("key", 1)) == b"abc" and second.get("key", 2) is None
    assert [bytes(first.view("key", 1)) for _ in range(3)] == [b"abc"] * 3 and first.view("key", 2) is None
    second.put("key", 2, b"de", b"f")
    assert [bytes(first.view("key", 2)) for _ in range(3)] == [b"def"] * 3 and first.view("key", 1) is None
    assert bytes(first.get("key", 2)) == b"def"
    assert log.open_log(mode, ["name"], "other content", 0).get("key", 2) is None
    assert bytes(first.get("key", 2)) == b"def"


def test_a_log_survives_a_killed_writer_and_a_lost_page():
    written = log.open_log("disk", ["name"], 0, 0)
    for key in range(3):
        written.put(key, 0, b"%d" % key * 100)
    (file,) = stored()
    file.write_bytes(file.read_bytes()[:-50].replace(b"1" * 64, bytes(64)))
    reopened = log.open_log("disk", ["name"], 0, 0)
    assert [reopened.get(key, 0) is None for key in range(3)] == [False, True, True]
    reopened.put(2, 0, b"again")
    assert bytes(log.open_log("disk", ["name"], 0, 0).get(2, 0)) == b"again"


def test_a_log_of_data_that_keeps_changing_stops_growing_and_is_replaced(monkeypatch):
    monkeypatch.setattr(log, "_MIN_OUTDATED_BYTES", 1000)
    growing = log.open_log("disk", ["name"], 0, 0)
    for version in range(50):
        growing.put("key", version, bytes(500))
    assert growing.is_full and stored()[0].stat().st_size < 3000
    log.open_log("disk", ["name"], 0, 0)
    assert stored()[0].stat().st_size < 100


def test_threads_that_store_the_same_records_store_each_once():
    shared = log.open_log("disk", ["name"], 0, 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: shared.put(i // 4, 0, b"%d" % (i // 4) * 999), range(400)))
    reopened = log.open_log("disk", ["name"], 0, 0)
    assert not reopened.outdated_share and all(bytes(reopened.get(i, 0)) == b"%d" % i * 999 for i in range(100))


def test_our_data_module_keeps_one_cache_under_other_seeds_and_files():
    def images(seed, cache):
        data = ImageFolderDataModule("tree", 8, 8, cache=cache, seed=seed, val_fraction=0.4)
        return [next(iter(loader))[0] for loader in (data.train_dataloader(), data.val_dataloader())]

    Path("tree").mkdir(), write_photos(8, "tree/a"), time.sleep(0.03)
    images(0, "disk")
    before = stored()
    assert_alike(images(1, "none"), images(1, "disk"), levels=9)  # normalised, so 2 in the pixels
    write_photos(9, "tree/a")
    assert_alike(images(1, "none"), images(1, "disk"), levels=9)
    assert set(stored()) == set(before) and len(list(cache_dir("index").iterdir())) == 1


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
    assert log.open_log("ram", ["name"], 1, 10).path.startswith("/proc/")
    with pytest.raises(TrainperfError, match="Set TRAINPERF_CACHE"):
        log.open_log("disk", ["name"], 1, 10)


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
    open_dataset_cache(DataLoader(Photos()), "disk", "train", fuses=False)
    assert not left.exists()
    main(["cache"])
    assert "samples of Photos in" in capsys.readouterr().out
    main(["cache", "clear"])
    main(["cache"])
    assert "Nothing is cached" in capsys.readouterr().out and not stored() and foreign.exists()
