"""Folders of images and masks, as people save them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from trainperf.errors import ConfigError
from trainperf.recipes.masks import MaskData
from trainperf.settings import Settings

SIDE = 32
COLOURS = np.array([(0, 0, 0), (0, 128, 0), (128, 0, 0)], np.uint8)


def labels_of(number, classes=3):
    """Blocks of 8 x 8. The first image lacks the middle class."""
    blocks = np.random.default_rng(number).integers(0, classes, (4, 4))
    blocks = np.where(blocks == 1, classes - 1, blocks) if number == 0 else blocks
    return np.kron(blocks, np.ones((8, 8))).astype(np.uint8)


def save(picture, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path)


def write(mask=lambda labels: labels, names=("images/{}.png", "masks/{}.png"), classes=3, numbers=range(4)):
    """Each image shows its own labels in its red channel, and its number in the green one."""
    for number in numbers:
        labels = labels_of(number, classes)
        save(np.dstack([labels * 100, np.full_like(labels, 10 * number), labels * 0]), "d/" + names[0].format(number))
        if names[1]:
            save(mask(labels), "d/" + names[1].format(number))


def pixels(images, data):
    mean, std = (torch.tensor(stat).view(3, 1, 1) for stat in (data.transform.mean, data.transform.std))
    return (images * std + mean) * 255


def assert_masks_match_images(data, loader):
    batches = list(loader)
    assert batches
    for images, masks in batches:
        assert torch.equal(masks, (pixels(images, data)[:, 0] / 100).round().long())


def palette(labels, colours=COLOURS):
    image = Image.fromarray(labels)
    image.putpalette(colours.flatten().tolist())
    return image


def own_palette(labels):
    """As a program that shrinks PNGs leaves it."""
    used, indices = np.unique(labels, return_inverse=True)
    return palette(indices.reshape(labels.shape).astype(np.uint8), COLOURS[used])


def on_transparent(colours):
    return lambda labels: np.dstack([colours[labels], (labels > 0) * np.uint8(255)])


@pytest.mark.parametrize(
    ("mask", "suffix", "classes"),
    [
        (lambda labels: labels, "png", "0 1 2"),
        (lambda labels: labels + 1, "bmp", "1 2 3"),
        (lambda labels: np.uint8([0, 128, 255])[labels], "png", "0 128 255"),
        (lambda labels: labels.astype(np.uint16) * 300, "png", "0 300 600"),
        (lambda labels: labels.astype(np.int32), "tif", "0 1 2"),
        (lambda labels: labels.astype(np.float32), "tiff", "0 1 2"),
        (lambda labels: np.dstack([labels] * 3), "png", "0 1 2"),
        (palette, "png", "0 1 2"),
        (lambda labels: palette(labels) if labels[0, 0] else labels, "png", "0 1 2"),
        (own_palette, "png", "0 #008000 #800000"),
        (lambda labels: COLOURS[labels], "PNG", "0 #008000 #800000"),
        (on_transparent(COLOURS), "png", "0 #008000 #800000"),
        (on_transparent(COLOURS * 0), "png", "transparent 0"),
        (lambda labels: labels * 255, "png", "0 255"),
        (lambda labels: labels * 255, "gif", "0 1"),
        (lambda labels: labels * 255, "jpg", "0 255"),
        (lambda labels: labels > 0, "png", "0 255"),
    ],
)
def test_masks_as_people_save_them(mask, suffix, classes):
    write(mask, ("images/{}.png", "masks/{}." + suffix), classes=len(classes.split()))
    data = MaskData("d", SIDE, val_fraction=1)
    assert data.classes == classes.split()
    assert_masks_match_images(data, data.val_dataloader())


def test_the_greys_of_a_soft_edge_are_no_classes():
    def soft(labels):
        mask = labels * 255
        mask[0] = np.where(labels[0], 250 - np.arange(SIDE), np.arange(SIDE))
        return mask

    write(soft, classes=2)
    data = MaskData("d", SIDE, val_fraction=1)
    assert_masks_match_images(data, data.val_dataloader())
    assert data.classes == ["0", "255"] and "Greys are rounded" in data.data_notes[0]


@pytest.mark.parametrize(
    ("mask", "ignore", "classes"),
    [
        (lambda labels: np.uint8([0, 1, 255])[labels], "auto", "0 1"),
        (lambda labels: np.uint16([0, 1, 65535])[labels], "auto", "0 1"),
        (lambda labels: np.int32([0, 1, -1])[labels], "auto", "0 1"),
        (lambda labels: np.uint8([0, 1, 255])[labels], None, "0 1 255"),
        (lambda labels: labels, 2, "0 1"),
        (lambda labels: COLOURS[labels], "#800000", "0 #008000"),
    ],
)
def test_ignored_pixels(mask, ignore, classes):
    write(mask, ("images/{}.png", "masks/{}.tif"))
    data = MaskData("d", SIDE, val_fraction=1, ignore_index=ignore)
    expected = np.array([labels_of(number) for number in range(4)], np.int64)
    assert data.classes == classes.split()
    assert np.array_equal(
        next(iter(data.val_dataloader()))[1], np.where(expected == 2, -100 if ignore else 2, expected)
    )


@pytest.mark.parametrize(
    ("train", "val"),
    [
        (("train/images/{}.png", "train/masks/{}.png"), ("valid/images/{}.png", "valid/masks/{}.png")),
        (("set/images/training/{}.png", "set/annotations/training/{}.png"), ("set/images/validation/{}.png", "set/annotations/validation/{}.png")),
        (("train/{}_sat.png", "train/{}_mask.png"), ("val/{}_sat.png", "val/{}_mask.png")),
        (("train/{}.png", "train_labels/{}_L.png"), ("val/{}.png", "val_labels/{}_L.png")),
        (("TrainImages/img{}.bmp", "TrainGT/gt{}.png"), ("ValImages/img{}.bmp", "ValGT/img{}.bmp.png")),
    ],
)  # fmt: skip
def test_folders_as_people_arrange_them(train, val):
    write(names=train)
    write(names=val, numbers=[4, 5])
    data = MaskData("d", SIDE, 2, min_area=1)
    assert [len(source.labels) for source in data.sources()] == [4, 2]
    assert_masks_match_images(data, [*data.train_dataloader(), *data.val_dataloader()])


def test_folders_with_other_names_can_be_named():
    write(names=("raw/{}.png", "painted/{}.png"))
    with pytest.raises(ConfigError, match=r"no masks.*data\.masks"):
        MaskData("d").setup("fit")
    data = MaskData("d", SIDE, masks="painted")
    assert_masks_match_images(data, data.val_dataloader())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: save(labels_of(2)[:20], "d/masks/2.png"), r"masks/2.png is 32 x 20, and its image images/2.png is 32 x 32"),
        (lambda: Path("d/masks/2.png").unlink(), "images/2.png has no mask"),
        (lambda: Path("d/masks/2.png").write_text("?"), "masks/2.png cannot be read"),
        (lambda: Path("d/images/2.png").write_text(""), r"images/2.png cannot be read \(empty\)"),
    ],
)  # fmt: skip
def test_a_broken_pair_is_named_or_left_out(spoil, message):
    write()
    MaskData("d").setup("fit")  # what this caches must not hide the change
    spoil()
    with pytest.raises(ConfigError, match=message):
        MaskData("d").setup("fit")
    data = MaskData("d", SIDE, val_fraction=1, skip_unreadable=True)
    assert_masks_match_images(data, data.val_dataloader())
    assert data.skipped == 1 and "Validation: 3 " in data.data_notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": ("images/{}.png", "masks/{}.jpg")}, "is a JPEG, which blurs"),
        ({"mask": lambda labels: labels * (255 if labels[0, 0] else 1), "classes": 2}, "with 1, and .* with 255"),
        ({"mask": lambda labels: np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)}, "different values"),
        ({"names": ("images/{}.png", "masks/{}7.png")}, "no mask is named like an image"),
    ],
)
def test_masks_that_have_no_one_reading_are_refused(arguments, message):
    write(**arguments)
    with pytest.raises(ConfigError, match=message):
        MaskData("d").setup("fit")


@pytest.mark.parametrize("settings", [{}, {"loader": "dali"}, {"cache": "ram"}, {"workers": 1}])
def test_a_mask_gets_the_crop_and_flip_of_its_image_and_is_never_blended(settings):
    for number in range(6):  # large enough to be decoded at a reduced size. A blend of 0 and 20 would be neither.
        labels = np.kron(labels_of(number, 2), np.ones((9, 12), np.uint8))
        save(np.dstack([labels * 200] * 3), f"d/images/{number}.jpg")
        save(labels * 20, f"d/masks/{number}.png")
    data, plain = MaskData("d", 48, 5), MaskData("d", 48, 5)
    data.settings = Settings(**settings)
    for loader, reference in ((data.train_dataloader(), plain.train_dataloader()), (data.val_dataloader(), plain.val_dataloader())):  # fmt: skip
        for _ in range(2):
            ((images, masks),), ((_, expected),) = loader, reference
            assert torch.equal(masks, expected) and masks.unique().tolist() == [0, 1]
            assert (pixels(images, data)[:, 0] - 200 * masks).abs().max() < 135  # an edge is off by under a pixel


def test_copies_stay_on_one_side_of_a_split_that_no_seed_changes(monkeypatch):
    write(numbers=range(10))
    for folder in ("images", "masks"):
        for number in range(10):
            shutil.copy(f"d/{folder}/{number}.png", f"d/{folder}/copy of {number}.png")

    def sides(seed):
        monkeypatch.setenv("PL_GLOBAL_SEED", seed)
        sources = MaskData("d", val_fraction=0.3).sources()
        return [sorted(Path(files.index.path(i)).stem[-1] for i in range(len(files.index))) for files in sources]

    train, val = sides("1")
    assert len(val) == 6 and not set(train) & set(val) and sides("2") == [train, val]


def test_images_without_masks_are_for_prediction():
    write()
    write(names=("test/{}.png", None), numbers=[7])
    data = MaskData("d", 16)
    (batch,) = data.predict_dataloader()
    assert [Path(path).name for path in batch["paths"]] == ["7.png"] and batch["sizes"].tolist() == [[SIDE, SIDE]]
    assert torch.equal(next(iter(MaskData("d/test", 16).predict_dataloader()))["images"], batch["images"])
    write(names=("test/{}.png", "test/masks/{}.png"), numbers=[7])
    assert torch.equal(next(iter(MaskData("d", 16).test_dataloader()))[0], batch["images"])
