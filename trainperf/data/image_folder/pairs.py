"""Find the images and masks below a folder, pair them by name, and check that they fit."""

import contextlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from trainperf._utils import machine
from trainperf._utils.files import cache_dir, read_json, write_json
from trainperf._utils.fingerprint import digest, file_stamp
from trainperf._utils.optional import np
from trainperf.data.image_folder.decode import ImageKind
from trainperf.data.image_folder.headers import why_unreadable
from trainperf.data.image_folder.index import EXTENSIONS, ImageIndex, index_files, list_images
from trainperf.data.image_folder.layout import SPLIT_NAMES, join_names
from trainperf.data.image_folder.masks import MaskContent, inspect_mask
from trainperf.data.prefetch import prefetch
from trainperf.data.skipped_files import SkippedFiles
from trainperf.errors import ConfigError, TrainperfError

_VERSION = 1
_MASK_WORD = re.compile(r"(mask|label|annotation|annot|ann|segmentation|seg|trimap|target|gt|truth)s?")
_IMAGE_WORD = re.compile(r"(image|img|photo|input|frame)s?")
_SPLIT_OF = {word: split for split, words in SPLIT_NAMES.items() for word in words}


@dataclass(frozen=True)
class Pair:
    """Paths below the root. An image has no mask only if its whole split has none."""

    image: PurePath
    mask: PurePath | None
    split: str


@dataclass(frozen=True)
class Pairs:
    index: ImageIndex  # an image's label is its position in these lists
    pairs: list[Pair]
    contents: list[MaskContent | None]
    digests: list[str]  # of each image's bytes


def read_pairs(root: Path, images: str | None, masks: str | None, skip: bool, left_out: SkippedFiles) -> Pairs:
    """`images` and `masks` name the folders, if given. With `skip`, a broken pair is left out, and not an error."""
    pairs = _find_pairs(root, images, masks)
    for mask in pairs.spare_masks:
        left_out.add(str(mask), "masks without an image")
    for other in pairs.others:
        left_out.add(str(other), "outside the folders of images and masks")
    faults = [(image, "has no mask") for image in pairs.spare_images]
    index, masks_read, digests = _inspect(root, pairs.found)
    kept = []
    for i, (pair, content) in enumerate(zip(pairs.found, masks_read, strict=True)):
        height, width = index.sizes[i].tolist()
        if index.kinds[i] == ImageKind.UNREADABLE:
            faults.append((pair.image, f"cannot be read ({why_unreadable(os.fsencode(root / pair.image))})"))
        elif isinstance(content, str):
            faults.append((pair.mask or pair.image, f"cannot be read ({content})"))
        elif content and (content.height, content.width) != (height, width):
            rotated = " after its EXIF rotation" if index.kinds[i] == ImageKind.ROTATED_JPEG else ""
            sizes = f"is {content.width} x {content.height}, and its image {pair.image} is {width} x {height}{rotated}"
            faults.append((pair.mask or pair.image, sizes))
        else:
            kept.append(i)
    if faults and not (skip and kept):
        more = f", and {len(faults) - 3:,} more have faults" if len(faults) > 3 else ""
        named = "; ".join(f"{path} {fault}" for path, fault in faults[:3])
        raise ConfigError(f"In {root}, {named}{more}. Repair or remove them, or set data.skip_unreadable=true.")
    for path, _ in faults:
        left_out.add(str(path), "unreadable or without a fitting mask")
    return Pairs(
        index.select(np.array(kept)).numbered(),
        [pairs.found[i] for i in kept],
        [content if isinstance(content := masks_read[i], MaskContent) else None for i in kept],
        [digests[i] for i in kept],
    )


@dataclass
class _Pairing:
    found: list[Pair]
    spare_images: list[PurePath]
    spare_masks: list[PurePath]
    others: list[PurePath]


def _find_pairs(root: Path, images_folder: str | None, masks_folder: str | None) -> _Pairing:
    files = [PurePath(name) for name in list_images(root)] if root.is_dir() else []
    if not files:
        raise ConfigError(f"{root} is no folder with images. Expected files such as images/1.jpg and masks/1.png.")
    # An unpacked archive adds a folder around everything, whose name says nothing.
    top = len(PurePath(os.path.commonpath([file.parent for file in files])).parts)
    folders = {file: [word for part in file.parent.parts[top:] for word in _words(part)] for file in files}

    def with_word(word: re.Pattern[str], words: dict[PurePath, list[str]]) -> list[PurePath]:
        return [file for file in words if any(word.fullmatch(each.lower()) for each in words[file])]

    if masks_folder:
        masks = _inside(root, files, "masks", masks_folder)
    else:
        masks = with_word(_MASK_WORD, folders) or with_word(_MASK_WORD, {file: _words(file.stem) for file in files})
        masks = [] if len(masks) == len(files) else masks
    rest = {file: folders[file] for file in sorted(set(files) - set(masks))}
    if images_folder:
        images = _inside(root, list(rest), "images", images_folder)
    else:
        images = with_word(_IMAGE_WORD, rest)
        named = {_split_of(rest[file]) for file in images}  # a folder of test images may have no such word
        images += [file for file in sorted(rest.keys() - set(images)) if _split_of(rest[file]) not in named]
    pairing = _Pairing([], [], [], sorted(rest.keys() - set(images)))
    by_split: dict[str, tuple[list[PurePath], list[PurePath]]] = defaultdict(lambda: ([], []))
    for side, members in enumerate((images, masks)):
        for file in members:
            by_split[_split_of(folders[file])][side].append(file)
    for split, sides in sorted(by_split.items()):
        _pair(root, split, *sides, pairing)
    if masks and not any(pair.mask for pair in pairing.found):
        raise ConfigError(
            f"In {root}, no mask is named like an image: compare {join_names(map(str, images[:1] + masks[:1]))}. "
            "Give both the same name, and name their folders with data.images and data.masks."
        )
    return pairing


def _pair(root: Path, split: str, images: list[PurePath], masks: list[PurePath], pairing: _Pairing) -> None:
    if not images or not masks:
        pairing.found += [Pair(image, None, split) for image in images]
        pairing.spare_masks += masks
        return
    for image_keys, mask_keys in _keys(images, masks):
        if set(image_keys) <= set(mask_keys) and len(set(image_keys)) == len(images):
            break
    by_key: dict[tuple[str, ...], tuple[list[PurePath], list[PurePath]]] = defaultdict(lambda: ([], []))
    for side, (files, keys) in enumerate(((images, image_keys), (masks, mask_keys))):
        for file, key in zip(files, keys, strict=True):
            by_key[key][side].append(file)
    for same_images, same_masks in by_key.values():
        if not same_images or not same_masks:
            pairing.spare_images += same_images
            pairing.spare_masks += same_masks
        elif len(same_images) + len(same_masks) > 2:
            raise ConfigError(
                f"In {root}, {join_names(map(str, same_images + same_masks))} have the same name, and cannot be "
                "paired. Keep one image and one mask, or name their folders with data.images and data.masks."
            )
        else:
            pairing.found.append(Pair(same_images[0], same_masks[0], split))


def _keys(images: list[PurePath], masks: list[PurePath]) -> Iterator[list[list[tuple[str, ...]]]]:
    """What to pair files by, strictest first: their name, and then their path without what tells the sides apart."""
    yield [[(_stem(file),) for file in side] for side in (images, masks)]
    words = [[[*_words(str(file.parent)), *_words(_stem(file))] for file in side] for side in (images, masks)]
    in_all = [{word for word in set(side[0]).intersection(*side) if not word.isdigit()} for side in words]
    dropped = in_all[0] ^ in_all[1]  # such as `images` and `masks`, or `_sat` and `_mask`
    yield [[tuple(word for word in each if word not in dropped) for each in side] for side in words]


def _stem(file: PurePath) -> str:
    """Some tools save the mask of 1.jpg as 1.jpg.png."""
    stem = PurePath(file.stem).stem if os.fsencode(file.stem).lower().endswith(EXTENSIONS) else file.stem
    return unicodedata.normalize("NFC", stem)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFC", name))
    return re.findall(r"\d+|[^\W\d_]+", spaced)


def _split_of(words: list[str]) -> str:
    return next((_SPLIT_OF[word.lower()] for word in words if word.lower() in _SPLIT_OF), "train")


def _inside(root: Path, files: list[PurePath], key: str, folder: str) -> list[PurePath]:
    inside = [file for file in files if f"/{PurePath(folder)}/" in f"/{file.parent}/"]
    if not inside:
        known = join_names(sorted({str(file.parent) for file in files}))
        raise ConfigError(f"data.{key}={folder} is not a folder of images below {root}, which has {known}.")
    return inside


def _inspect(root: Path, pairs: list[Pair]) -> tuple[ImageIndex, list[MaskContent | str | None], list[str]]:
    """The images' index, what each mask holds or why it cannot be read, and the images' digests. All are cached."""

    def inspect(pair: Pair) -> tuple[MaskContent | str | None, str]:
        try:
            content = inspect_mask(str(root / pair.mask)) if pair.mask else None
            return content, digest((root / pair.image).read_bytes())
        except Exception as error:  # image plugins raise all sorts
            return str(error).replace(f"{root}/", ""), ""

    index = index_files(root, [str(pair.image) for pair in pairs])
    stamp = digest([index.fingerprint, [(pair.mask, file_stamp(root / pair.mask)) for pair in pairs if pair.mask]])
    name, stored = f"masks-v{_VERSION}-{digest(root.resolve())}.json", None
    with contextlib.suppress(TrainperfError):  # without a cache, the masks are only read again next time
        stored = read_json(cache_dir("index") / name)
    if not stored or stored["stamp"] != stamp:
        stored = {"stamp": stamp, "rows": list(prefetch(inspect, pairs, 4 * machine.cores(), machine.cores()))}
        if not any(isinstance(content, str) for content, _ in stored["rows"]):  # the fault may pass
            with contextlib.suppress(TrainperfError):
                write_json(cache_dir("index") / name, stored)
    contents = [MaskContent(*content) if isinstance(content, list) else content for content, _ in stored["rows"]]
    return index, contents, [image_digest for _, image_digest in stored["rows"]]
