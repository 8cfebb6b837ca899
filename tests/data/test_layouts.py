"""A folder is taken for the task that it holds, or refused; and what was found is said."""

from pathlib import Path

import numpy as np
import pytest
from helpers import photo, trial
from PIL import Image

from trainperf import ConfigError
from trainperf.data import ImageFolderDataModule
from trainperf.data.image_folder.decode import decode
from trainperf.errors import TrainperfError
from trainperf.recipes import convnet


def tree(folders):
    """Two images in each folder. A name that ends in * stands for its subfolders cat and dog."""
    for name in folders.split():
        for folder in {name.replace("*", "cat"), name.replace("*", "dog")}:
            Path("root", folder).mkdir(parents=True, exist_ok=True)
            for i in range(2):
                photo(i, 12, 9).save(Path("root", folder, f"{i}.jpg"))
    return "root"


@pytest.mark.parametrize(
    ("folders", "train", "val", "left_out"),
    [
        ("Training/* Testing/*", "Training", "Testing", 0),
        ("PetImages/*", "PetImages", "PetImages", 0),
        ("archive/data/TRAIN/* archive/data/dev/*", "archive/data/TRAIN", "archive/data/dev", 0),
        ("training_set/training_set/* test_set/test_set/*", "training_set/training_set", "test_set/test_set", 0),
        ("seg_train/seg_train/* seg_test/* seg_pred/seg_pred", "seg_train/seg_train", "seg_test", 2),
        ("train2017/* val2017/* test2017", "train2017", "val2017", 2),
        ("trainset/* TestImages/*", "trainset", "TestImages", 0),
        ("train/* valid/* test/* samples", "train", "valid", 6),
        ("train/* train_aug/* val/*", "train", "val", 4),
        ("train/* test", "train", "train", 2),
        ("train/* test/unknown", "train", "train", 2),
        ("train/*/images val/cat/a val/cat/b", "train", "val", 0),
        ("train/*", "train", "train", 0),
        ("* .", "", "", 2),
    ],
)
def test_the_usual_layouts(folders, train, val, left_out):
    data = ImageFolderDataModule(tree(folders))
    roots = [Path(source.index.root.decode()) for source in data.sources()]
    assert roots == [Path("root", train).resolve(), Path("root", val).resolve()]
    assert (data.classes, data.left_out) == (["cat", "dog"], left_out)


@pytest.mark.parametrize(
    "folders",
    [
        "2019/* 2020/*",
        "*/train */test",
        "train test",
        "Training Validation extra",
        "val/* test/*",
        "train/steam train/diesel car/sedan car/van",
        "* copy/*",
        "train/a/* train/b/* val/*",
    ],
)
def test_an_ambiguous_layout_is_refused_with_what_was_found(folders):
    with pytest.raises(ConfigError, match=r"data\.layout=classes") as refusal:
        ImageFolderDataModule(tree(folders)).setup()
    outer = sorted(path.name for path in Path("root").iterdir())
    assert "train/a" in folders or all(f"{name}/" in str(refusal.value) for name in outer)
    assert ImageFolderDataModule("root", layout="classes").classes == outer


def test_two_candidates_for_a_split_are_refused():
    with pytest.raises(ConfigError, match="several folders to train on: train1, train2"):
        ImageFolderDataModule(tree("train1/* train2/* val/*")).setup()


@pytest.mark.parametrize(
    "folders", ["valid invalid", "train_station/in train_station/out test_tube beach city forest", "cat/a dog/b"]
)
def test_classes_that_only_resemble_splits(folders):
    assert ImageFolderDataModule(tree(folders)).classes == sorted({name.split("/")[0] for name in folders.split()})


def test_a_classifier_of_one_class_is_refused():
    with pytest.raises(ConfigError, match="only the class images"):
        convnet.build({"name": "image_folder", "root": tree("images")})


def test_a_run_shows_the_classes_the_splits_and_what_was_left_out(work):
    tree("Training/* Testing/*")
    for name in ("a.HEIC", "b.heic", "c.jp2", "bad.jpg", ".DS_Store", "Thumbs.db"):
        Path("root/Training/cat", name).write_bytes(b"x")
    data = {"name": "image_folder", "root": str(Path("root").resolve()), "size": 8, "skip_unreadable": True}
    result = work(trial("trainperf.recipes.convnet:build", {"batch_size": 2}, {"data": data}, max_steps=1))
    assert result.metrics["data/skipped_files"] == 1
    assert (
        "Classes (2): cat, dog. Training: 4 images in Training/. Validation: 4 in Testing/. Files left out: 4, of which "
        "2 of type .heic (Training/cat/a.HEIC, Training/cat/b.heic); 1 of type .jp2 (Training/cat/c.jp2); "
        "1 unreadable (Training/cat/bad.jpg)."
    ) in result.notes


RAMP = np.arange(256).reshape(16, 16)


def decoded(**arrays):
    for name, values in arrays.items():
        Path("root", name).mkdir(parents=True)
        Image.fromarray(values).save(f"root/{name}/a.tiff")
    index = ImageFolderDataModule("root", val_fraction=0).sources()[0].index
    return {name: decode(index.path(i), index.kinds[i])[..., 0] for i, name in enumerate(index.classes)}


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f4", 1 / 255), ("f4", 1), ("i4", 1), ("i4", 257), ("u2", 1), ("u2", 16), ("u2", 257), (">u2", 257)],
)
def test_deep_and_float_images_keep_their_pixels(dtype, scale):
    assert decoded(a=(RAMP * scale).astype(dtype))["a"].tolist() == RAMP.tolist()


def test_a_dark_16_bit_image_stays_dark_among_bright_ones():
    images = decoded(bright=(RAMP * 257).astype("u2"), dark=(RAMP * 4).astype("u2"))
    assert (images["bright"].max(), images["dark"].max()) == (255, 3)


@pytest.mark.parametrize(
    "values",
    [(RAMP / 128 - 1).astype("f4"), (RAMP / 50).astype("f4"), (RAMP * np.nan).astype("f4"), (RAMP << 20).astype("i4")],
)
def test_values_of_an_unknown_range_are_refused_by_name(values):
    with pytest.raises(TrainperfError, match=r"a\.tiff \(its values run from"):
        decoded(a=values)
