"""Folders as people really have them, and the caches over them."""

import os
import shutil
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import projects
import pytest
import torch
import torchvision
from helpers import distance, fit, photo, photo_folder
from PIL import Image

from trainperf import ConfigError, Unsupported
from trainperf.data import ImageFolderDataModule
from trainperf.data.cache.log import open_log
from trainperf.data.image_folder import index
from trainperf.data.image_folder.decode import ImageKind
from trainperf.errors import TrainperfError


def turned(orientation):
    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]

    def save(image, path):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image.transpose(undo).save(path, exif=exif, quality=98, subsampling=0)

    return save


def with_trailer(image, path):
    image.save(path, quality=98, subsampling=0)
    path.write_bytes(path.read_bytes() + b"a camera's own data")


FINE = {"quality": 98, "subsampling": 0}
KINDS = {
    "UPPER.JPG": lambda image, path: image.save(path, **FINE),
    "deep/er/with space 猫 é.jpeg": lambda image, path: image.save(path, **FINE),
    "progressive.jpg": lambda image, path: image.save(path, progressive=True, **FINE),
    "cmyk.jpg": lambda image, path: image.convert("CMYK").save(path, **FINE),
    "grey.jpg": lambda image, path: image.convert("L").save(path, quality=98),
    "grey.png": lambda image, path: image.convert("L").save(path),
    "grey16.png": lambda image, path: Image.fromarray(np.array(image.convert("L"), np.uint16) * 257).save(path),
    "plain.png": lambda image, path: image.save(path),
    "palette.png": lambda image, path: image.quantize().save(path, transparency=0),
    "alpha.png": lambda image, path: Image.merge("RGBA", [*image.split(), Image.new("L", image.size, 99)]).save(path),
    "a.webp": lambda image, path: image.save(path, lossless=True),
    "a.bmp": lambda image, path: image.save(path),
    "a.tiff": lambda image, path: image.save(path),
    "png.jpg": lambda image, path: image.save(path, "PNG"),
    "gif.jpg": lambda image, path: image.quantize().save(path, "GIF"),
    "jpeg.png": lambda image, path: image.save(path, "JPEG", **FINE),
    "trailer.jpg": with_trailer,
    "turned.png": turned(6),
    **{f"turned{orientation}.jpg": turned(orientation) for orientation in range(2, 9)},
}


@pytest.mark.parametrize("cache", ["none", "disk"])
@pytest.mark.parametrize("loader", ["torch", "dali"])
def test_every_kind_of_file_gives_the_same_picture(loader, cache):
    for number, (name, save) in enumerate(KINDS.items()):
        for root in ("odd", "clean"):
            (path := Path(root, "train", f"{number:02}", name)).parent.mkdir(parents=True)
            image = photo(number, 90, 60)
            image = image.quantize().convert("RGB") if name in ("gif.jpg", "palette.png") else image
            save(image, path) if root == "odd" else (image.convert("L") if "grey" in name else image).save(
                f"{path}.bmp"
            )
    for junk in (
        "train/00/.hidden.jpg",
        "train/00/._a.jpg",
        "train/00/Thumbs.db",
        "train/__MACOSX/x.jpg",
        "train/.git/x.png",
    ):
        Path("odd", junk).parent.mkdir(exist_ok=True)
        Path("odd", junk).write_text("not an image")
    Path("odd/train/01/loop").symlink_to("..")
    for root in ("odd", "clean"):
        Path(root, "Validation").symlink_to("train")
    odd, clean = (
        ImageFolderDataModule("odd", 32, 64, loader=loader, cache=cache),
        ImageFolderDataModule("clean", 32, 64),
    )
    for stage in ("val_dataloader", "train_dataloader"):
        ((images, labels),), ((expected, same),) = getattr(odd, stage)(), getattr(clean, stage)()
        assert labels.tolist() == same.tolist() and len(labels) == len(KINDS)
        errors = (images - expected).abs().mean((1, 2, 3)) * 0.225 * 255
        assert [list(KINDS)[label] for label in labels[errors > 5]] == []


def test_labels_come_from_the_training_classes():
    photo_folder("photos", 4, 4)
    shutil.rmtree("photos/val/001")
    assert next(iter(ImageFolderDataModule("photos", 8).val_dataloader()))[1].tolist() == [0, 2, 3]
    shutil.move("photos/val/000", "photos/val/zebra")
    with pytest.raises(ConfigError, match="zebra"):
        ImageFolderDataModule("photos", 8).setup()


def test_plain_class_folders_are_split_by_seed():
    for name in ("car", "train", "test"):  # classes, although two look like splits
        Path("photos", name).mkdir(parents=True)
        for i in range(20):
            photo(i).save(f"photos/{name}/{i}.jpg")

    def paths(seed):
        sources = ImageFolderDataModule("photos", seed=seed).sources()
        return [{source.index.path(i) for i in range(len(source.index))} for source in sources]

    train, val = paths(0)
    assert (len(train), len(val), len(train | val)) == (54, 6, 60)
    assert paths(0)[1] == val != paths(1)[1]


def huge_png():
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0), b"IDAT", b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-300]), "runcated"),
        (lambda path: path.write_text("<html>404</html>"), "not an image"),
        (lambda path: path.write_bytes(huge_png()), "120,000,000 pixels"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "No such file"),
    ],
)
def test_an_unreadable_file_is_named_or_counted(damage, reason):
    photo_folder("photos", 3, 3)
    photo(0, 200, 200).save(bad := Path("photos/train/001/bad.jpg"))
    ImageFolderDataModule("photos").setup()
    damage(bad)
    with pytest.raises(TrainperfError, match=rf"bad\.jpg \(.*{reason}.*skip_unreadable"):
        ImageFolderDataModule("photos").setup()
    data = ImageFolderDataModule("photos", 8, skip_unreadable=True)
    assert sum(len(labels) for _, labels in data.train_dataloader()) == 3 and data.skipped == 1


def test_the_index_is_reused_for_classes_that_did_not_change(monkeypatch):
    photo_folder("photos", 3, 0)
    first, opened, read_header = index.index_folder(Path("photos/train")), [], index.read_header
    monkeypatch.setattr(index, "read_header", lambda path: opened.append(path) or read_header(path))
    photo(0, 30, 20).save("photos/train/002/b.jpg")
    second = index.index_folder(Path("photos/train"))
    assert second.sizes.tolist() == [[45, 60]] * 3 + [[20, 30]] and second.fingerprint != first.fingerprint
    assert len(opened) == 2 and all(b"/002/" in path for path in opened)


def test_a_large_folder_is_probed_in_parallel_and_in_order():
    for label, width in (("a", 10), ("b", 20)):
        Path("photos", label).mkdir(parents=True)
        photo(0, width, 9).save(f"photos/{label}/first.jpg")
        for i in range(2500):
            os.link(f"photos/{label}/first.jpg", f"photos/{label}/{i}.jpg")
    found = index.index_folder(Path("photos"))
    assert found.sizes[:, 1].tolist() == [10] * 2501 + [20] * 2501 and found.path(5001).endswith("b/first.jpg")


@pytest.mark.parametrize("stage", ["train_dataloader", "val_dataloader"])
def test_the_cache_fills_in_the_first_epoch_and_follows_the_files(stage, monkeypatch):
    def make(cache):
        return getattr(ImageFolderDataModule("photos", 8, cache=cache, min_area=1), stage)()

    def read(loader):
        loader.set_epoch(0)
        return next(iter(loader))[0]

    photo_folder("photos", 3, 3)
    paths = [Path("photos", split, "000/z.bmp") for split in ("train", "val")]
    for path in paths:
        photo(1, 40, 20).save(path)
    time.sleep(0.03)  # a file is not stored in the tick in which it was written
    loader = make("disk")
    loader.prepare()
    file = Path(loader.plan.source.records.path)
    assert file.stat().st_size < 100
    first = read(loader)
    assert all(torch.equal(read(loader), first) for _ in range(3))
    with monkeypatch.context() as patch:
        patch.setattr("trainperf.data.image_folder.sources.decode", None)
        assert torch.equal(read(make("disk")), first)
        make("disk").fill_cache()
    os.truncate(file, 100)
    loader = make("disk")
    assert torch.equal(read(loader), first)
    for size, is_same_run in (((40, 20), True), ((20, 40), False)):
        for path in paths:  # of the same length, and with its time set back
            before = path.stat()
            photo(2, *size).save(path)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        loader = loader if is_same_run else make("disk")
        assert torch.equal(read(loader), read(make("ram"))) and not torch.equal(read(loader), first)
        assert [*size[::-1]] in loader.plan.source.sizes.tolist()


@pytest.mark.parametrize("mode", ["ram", "disk"])
def test_a_cache_that_will_not_fit_is_refused_before_it_is_filled(mode):
    with pytest.raises(Unsupported, match=f"cache={mode} needs"):
        open_log(mode, [os.getcwd()], 1, 10**16)


def test_a_cache_on_the_users_own_folder_changes_not_one_bit():
    photo_folder("photos", 4, 0)
    steps = torchvision.transforms
    augment = steps.Compose([steps.ToTensor(), steps.RandomResizedCrop(12), steps.Normalize(0.5, 0.5, inplace=True)])

    def build():
        folder = torchvision.datasets.ImageFolder("photos/train", augment)
        return projects.cnn()[0], torch.utils.data.DataLoader(torch.utils.data.Subset(folder, [0, 1, 3]), 2, True)

    module, trainer = fit(build, {"cache": "disk"}, max_epochs=9)
    assert trainer.trainperf.applied["cache"] == "disk" and distance(module, fit(build, max_epochs=9)[0]) == 0


def test_a_png_that_is_rotated_after_its_pixels_and_a_jpeg_with_a_trailer():
    Path("photos/a").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(0, 30, 20).save(png := Path("photos/a/1.png"))
    chunk = b"eXIf" + exif.tobytes()[6:]
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    png.write_bytes(png.read_bytes()[:-12] + framed + png.read_bytes()[-12:])
    photo(0, 30, 20).save(jpeg := Path("photos/a/2.jpg"))
    jpeg.write_bytes(jpeg.read_bytes() + b"trailer")
    photo(0, 30, 20).save("photos/a/3.png")
    found = index.index_folder(Path("photos"))
    assert found.sizes.tolist() == [[30, 20], [20, 30], [20, 30]]
    assert found.kinds.tolist() == [ImageKind.OTHER, ImageKind.JPEG, ImageKind.PNG]
