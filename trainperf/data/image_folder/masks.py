"""Read segmentation masks, and work out which of their values are classes.

A pixel's value is its palette index, its grey level or its colour. Colours and transparency are stored as numbers
outside the range of the greys.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trainperf._utils.optional import Image, ImageOps, np
from trainperf.data.image_folder.layout import join_names
from trainperf.errors import ConfigError, TrainperfError

IGNORE_INDEX = -100  # the label of pixels that count neither in the loss nor in a metric
_COLOUR, _TRANSPARENT = 1 << 40, -(1 << 40)
_MAX_COLOURS, _MAX_VALUES = 256, 4096
# Class numbers lie closer together than this. Greys that were chosen to be told apart by eye do not.
_VISIBLE_STEP = 16


class MaskContent(NamedTuple):
    height: int
    width: int
    is_jpeg: bool
    values: list[int]  # greys and colours; for a palette, those that its `indices` show as
    counts: list[int]
    indices: list[int]  # empty unless it has a palette


def inspect_mask(path: str) -> MaskContent:
    with Image.open(path) as image:
        is_jpeg, pixels = image.format == "JPEG", _pixels(image, by_index=True)
        values, counts = np.unique(_values(pixels), return_counts=True)
        indices = values.tolist() if image.mode == "P" else []
        if indices:
            swatches = image.crop((0, 0, len(indices), 1))
            swatches.frombytes(bytes(indices))
            values = _values(np.asarray(swatches.convert("RGBA")))[0]
    if len(values) > _MAX_VALUES:
        raise ValueError(f"it has {len(values):,} different values, too many to be classes")
    return MaskContent(pixels.shape[0], pixels.shape[1], is_jpeg, values.tolist(), counts.tolist(), indices)


@dataclass(frozen=True)
class Masks:
    """The masks of a dataset. `names` gives each value's class, or None if it is ignored."""

    paths: Sequence[str]
    by_index: bool  # whether a palette's indices are the values, and not its colours
    names: dict[int, str | None]
    classes: list[str]

    def labels(self, positions: np.ndarray, boxes: np.ndarray, flips: np.ndarray, size: int) -> torch.Tensor:
        """Each output pixel is the label under its centre, so no label is ever blended with another."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        known = np.array(sorted(self.names))
        table = np.array([numbers.get(self.names[value] or "", IGNORE_INDEX) for value in known.tolist()])
        centres = 2 * np.arange(size) + 1
        batch = np.empty((len(positions), size, size), np.int64)
        for labels, position, (top, left, height, width), flip in zip(batch, positions, boxes, flips, strict=True):
            rows, columns = top + centres * height // (2 * size), left + centres * width // (2 * size)
            try:
                with Image.open(self.paths[position]) as image:
                    values = _values(_pixels(image, self.by_index)[rows][:, columns[::-1] if flip else columns])
                found = np.searchsorted(known, values).clip(max=len(known) - 1)
                if (known[found] != values).any():
                    raise ValueError("it has changed since the training began")
            except (OSError, SyntaxError, ValueError, IndexError) as error:
                raise TrainperfError(f"Cannot read the mask {self.paths[position]}: {error}.") from None
            labels[:] = table[found]
        return torch.from_numpy(batch)


def find_classes(paths: Sequence[str], contents: Sequence[MaskContent], ignore: int | str | None = "auto") -> Masks:
    """`ignore` is a value, a colour such as "#e0e0c0", None, or "auto" for a 255 that stands beside class numbers."""
    by_index = _indices_are_classes(contents)
    in_each = [(content.indices if by_index else None) or content.values for content in contents]
    counts: Counter[int] = Counter()
    for values, content in zip(in_each, contents, strict=True):
        for value, count in zip(values, content.counts, strict=True):
            counts[value] += count
    jpeg = next((path for path, content in zip(paths, contents, strict=True) if content.is_jpeg), None)
    merged = {value: value for value in counts}
    if _TRANSPARENT in counts and counts.keys() != {_TRANSPARENT, 0}:  # unless it was painted with a black brush
        merged[_TRANSPARENT] = 0
    if _is_blurred_binary(counts, jpeg is not None):
        merged = {value: 255 if value > 127 else 0 for value in counts}
    elif jpeg:
        raise ConfigError(f"{jpeg} is a JPEG, which blurs the classes of all but a black and white mask. Use PNG.")
    found = sorted(set(merged.values()))
    if len(found) > (_MAX_COLOURS if found[-1] >= _COLOUR else _MAX_VALUES):
        worst = max(range(len(paths)), key=lambda i: len(in_each[i]))
        raise ConfigError(
            f"The masks have {len(found):,} different values, {len(in_each[worst]):,} of them in {paths[worst]}. "
            "Save one value for each class, and resize masks only with nearest-neighbour sampling."
        )
    if ignore == "auto":
        ignored = _usually_ignored(found, paths, in_each)
    else:
        ignored = {value for value in found if _is_named(value, ignore)}
    classes = [_name(value) for value in found if value not in ignored]
    names = {value: None if same in ignored else _name(same) for value, same in merged.items()}
    return Masks(paths, by_index, names, classes)


def describe_classes(masks: Masks) -> str:
    ignored = [_name(value) for value, name in sorted(masks.names.items()) if name is None]
    text = f"Classes ({len(masks.classes):,}), by their value in the masks: {join_names(masks.classes, 10)}."
    if sum(name is not None for name in masks.names.values()) > len(masks.classes) + 1:
        text += " Greys are rounded to black or white."
    return text + (f" Ignored: {join_names(ignored)} (data.ignore_index)." if ignored else "")


def _pixels(image: Image.Image, by_index: bool) -> np.ndarray:
    """Height x width, or with RGBA after them."""
    if image.format == "JPEG":
        return np.asarray(ImageOps.exif_transpose(image).convert("L"))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("L", "F") or image.mode.startswith("I") or (image.mode == "P" and by_index):
        return np.asarray(image)
    return np.asarray(image.convert("L" if image.mode == "1" else "RGBA"))


def _values(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "f" and not (pixels % 1 == 0).all():
        raise ValueError("its values are not whole numbers")
    if pixels.ndim == 2:
        return pixels.astype(np.int64)
    red, green, blue, alpha = np.moveaxis(pixels, 2, 0).astype(np.int64)
    values = np.where((red == green) & (green == blue), red, _COLOUR | red << 16 | green << 8 | blue)
    return np.where(alpha < 128, _TRANSPARENT, values)


def _indices_are_classes(contents: Sequence[MaskContent]) -> bool:
    """Not if a program that shrinks PNGs chose a palette for each file, or gave only some of the files one."""
    shown = {pair for content in contents for pair in zip(content.indices, content.values, strict=False)}
    if len(dict(shown)) < len(shown):
        return False
    plain = {value for content in contents if not content.indices for value in content.values}
    if any(value >= _COLOUR for value in plain):
        return False
    return not plain or any(value >= _COLOUR for _, value in shown) or plain - {0} <= dict(shown).keys()


def _is_blurred_binary(counts: Counter[int], has_jpeg: bool) -> bool:
    """Black and white, with the greys that JPEG or a soft brush leaves at the edges."""
    if max(counts) != 255:
        return False
    extreme = sum(count for value, count in counts.items() if not _VISIBLE_STEP <= value <= 255 - _VISIBLE_STEP)
    has_greys = has_jpeg or sum(127 < value < 255 for value in counts) >= 8
    return has_greys and extreme >= 0.8 * counts.total()


def _usually_ignored(found: list[int], paths: Sequence[str], in_each: list[list[int]]) -> set[int]:
    negative = {value for value in found if _TRANSPARENT < value < 0}
    if found == [0, 1, 255] and not any(1 in values and 255 in values for values in in_each):
        ones, whites = (next(p for p, values in zip(paths, in_each, strict=True) if v in values) for v in (1, 255))
        raise ConfigError(
            f"{ones} marks its objects with 1, and {whites} with 255. Save all masks in the same way, "
            "or set data.ignore_index=255 if that value is to be ignored."
        )
    has_class_numbers = len(found) > 2 and np.diff(found[:-1]).min() < _VISIBLE_STEP
    return negative | ({found[-1]} if has_class_numbers and found[-1] in (255, 65535) else set())


def _name(value: int) -> str:
    if value == _TRANSPARENT:
        return "transparent"
    return f"#{value - _COLOUR:06x}" if value >= _COLOUR else str(value)


def _is_named(value: int, name: int | str | None) -> bool:
    as_grey = "#" + f"{value:02x}" * 3
    return str(name).lower() in (_name(value), as_grey)
