"""Each recipe, cut down so that it trains in a moment and downloads nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from helpers import photo

from trainperf.config import schema

RECIPES = [name for name in schema.built_in("recipe") if name != "custom"]
IMAGES_ONLY = ("channels_last", "dali")


@dataclass
class Small:
    overrides: Callable[[Path], list[str]]  # it may write files into the folder that it is given
    meaningless: tuple[str, ...] = ()  # toggles of test_every_recipe.py
    batch_norm: bool = False  # so a split batch trains differently, and the check must say why


def photos(folder):
    for number in range(40):
        (kind := folder / "photos" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        photo(number).save(kind / f"{number}.jpg", quality=95)
    return ["data=image_folder", f"data.root={folder / 'photos'}", "data.size=32", "data.batch_size=8"]


def published(folder, name="test_resnet", **config):
    """A timm model in the layout of the Hugging Face hub."""
    import timm
    from timm.models._hub import save_for_hf

    model = timm.create_model(name, num_classes=7)
    model.pretrained_cfg |= config
    save_for_hf(model, folder / name, safe_serialization=True)
    return f"recipe.model='local-dir:{folder / name}'"


SMALL = {
    "convnet": Small(lambda _: ["recipe.width=4", "data.size=8", "data.batch_size=8"], batch_norm=True),
    "resnet": Small(lambda folder: ["recipe.model=test_resnet", *photos(folder)], batch_norm=True),
    "image_classifier": Small(
        lambda folder: [published(folder), *photos(folder), "recipe.freeze_backbone=true"], ("checkpointing",)
    ),
    "vit": Small(
        lambda _: [
            "recipe.width=12",
            "recipe.depth=2",
            "recipe.ema=0.9",
            "recipe.label_smoothing=0.1",
            "data.size=8",
            "data.batch_size=8",
        ]
    ),
    "segmentation": Small(
        lambda _: ["recipe.model=test_resnet", "recipe.architecture=linknet", "data.size=32"], batch_norm=True
    ),
    "text_classifier": Small(lambda _: ["data.batch_size=8"], IMAGES_ONLY),
    "causal_lm": Small(lambda _: ["recipe.max_new_tokens=2"], IMAGES_ONLY),
    "gpt": Small(lambda _: ["data.size=8", "data.batch_size=8", "data.val_bytes=128"], IMAGES_ONLY),
}
