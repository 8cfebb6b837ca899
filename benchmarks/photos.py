"""500 x 375 JPEG photographs to benchmark on: crops of the MATE desktop's wallpapers (Debian: mate-backgrounds)."""

import multiprocessing
import os
import random
from pathlib import Path

from PIL import Image

from trainperf._utils.files import cache_dir

SOURCE = Path(os.environ.get("TRAINPERF_PHOTOS", "/usr/share/backgrounds/mate/nature"))
COUNTS = {"train": 200, "val": 20}


def photos() -> Path:
    """Each wallpaper is a class."""
    root = cache_dir("benchmarks") / "photos"
    if not (root / ".complete").exists():
        # Freeing large pictures raises malloc's thresholds, and every contender forked from here would gain by that.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(_make, (root, _originals()))
    return root


def _originals() -> list[Path]:
    originals = sorted(SOURCE.glob("*.jpg"))
    if not originals:
        raise SystemExit(f"No photographs in {SOURCE}. Install mate-backgrounds, or set TRAINPERF_PHOTOS to a folder.")
    return originals


def _make(root: Path, originals: list[Path]) -> None:
    rng = random.Random(0)
    for original in originals:
        image = Image.open(original).convert("RGB")
        for split, count in COUNTS.items():
            (folder := root / split / original.stem).mkdir(parents=True, exist_ok=True)
            for i in range(count):
                width = rng.randint(500, min(image.width, image.height * 4 // 3))
                height = width * 3 // 4
                left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
                crop = image.resize((500, 375), box=(left, top, left + width, top + height), reducing_gap=2)
                crop.save(folder / f"{i}.jpg", quality=90)
    (root / ".complete").touch()
