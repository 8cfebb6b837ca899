"""The default data for segmentation: drawings of shapes, saved as a user's images and masks would be."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from trainperf._utils.files import cache_dir, writing

SIZE = 64
_COUNT = 400
_CORNERS = {1: 32, 2: 3, 3: 4}  # the classes: discs, triangles and squares


def shapes_folder() -> Path:
    """A shape's colour says nothing about its class. The files are written to the cache once."""
    root = cache_dir("shapes-v1")
    with writing(root), FileLock(root / ".lock"):
        if not (root / ".complete").exists():
            rng = np.random.default_rng(0)
            for number in range(_COUNT):
                for name, picture in zip(("images/{:03}.jpg", "masks/{:03}.png"), _draw(rng), strict=True):
                    path = root / name.format(number)
                    path.parent.mkdir(exist_ok=True)
                    picture.save(path, quality=95)
            (root / ".complete").touch()
    return root


def _draw(rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    image = Image.fromarray(rng.integers(0, 130, (4, 4, 3), np.uint8)).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    mask = Image.new("L", image.size)
    for label in rng.integers(1, 4, 2).tolist():
        circle = (*rng.integers(12, SIZE - 12, 2).tolist(), int(rng.integers(11, 19)))
        rotation, colour = float(rng.uniform(-15, 15)), tuple(rng.integers(110, 256, 3).tolist())
        ImageDraw.Draw(image).regular_polygon(circle, _CORNERS[label], rotation, colour)
        ImageDraw.Draw(mask).regular_polygon(circle, _CORNERS[label], rotation, label)
    return image, mask
