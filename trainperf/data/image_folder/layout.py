"""Work out which folders of a dataset are splits and which are classes, and which files are in neither."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainperf.data.image_folder.index import is_image, list_folder
from trainperf.errors import ConfigError

# A test folder is used for validation only if there is no validation folder.
SPLIT_NAMES = {
    "train": ("train", "training", "trn"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval", "evaluation", "holdout"),
    "test": ("test", "testing"),
    "unlabelled": ("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled"),
}
_FILLER = re.compile(r"dataset|data|set|split|images?|imgs?|[\W\d_]")
_PREFERRED = ("train", "val", "valid", "validation", "test")
_MAX_NAMES = 6


@dataclass(frozen=True)
class FolderLayout:
    """Each of the two folders holds class folders."""

    train: Path
    val: Path | None = None


class _Folder:
    """Lazy, so that a large tree is listed only as far as necessary."""

    def __init__(self, path: Path, above: frozenset[str] = frozenset()) -> None:
        self.path, self.name = path, unicodedata.normalize("NFC", path.name)
        self._visited = above | {os.path.realpath(path)}

    @functools.cached_property
    def children(self) -> list["_Folder"]:
        """Without links back to a parent."""
        paths = sorted(Path(entry.path) for entry in list_folder(str(self.path)) if entry.is_dir())
        return [_Folder(path, self._visited) for path in paths if os.path.realpath(path) not in self._visited]

    @functools.cached_property
    def has_images(self) -> bool:
        return any(map(is_image, list_folder(str(self.path))))

    @functools.cached_property
    def image_folders(self) -> dict[str, "_Folder"]:
        """The subfolders that have images, at any depth."""
        return {child.name: child for child in self.children if child.has_images or child.image_folders}


def find_layout(root: Path) -> FolderLayout:
    top = _unwrap(_Folder(root))
    roles = _find_splits(top)
    train = _choose(top, [folder for folder in roles["train"] if folder.image_folders], "train")
    if train is None:
        _check_classes(top, roles)
        return FolderLayout(top.path)
    splits = [folder for folders in roles.values() for folder in folders]
    if len(splits) == 1 and len(top.image_folders) > 1:
        raise _ambiguous(top, f"{train.name} may be the training split or a class")
    train = _unwrap(train)
    _check_classes(train, _find_splits(train))
    held_out = [_unwrap(folder, train.image_folders) for folder in roles["val"]]
    # A test folder is often unlabelled: its images lie loose, or in one folder that is no class.
    tests = [_unwrap(folder, train.image_folders) for folder in roles["test"]]
    tests = [
        test for test in tests if len(test.image_folders) > 1 or test.image_folders.keys() & train.image_folders.keys()
    ]
    val = _choose(top, held_out or tests, "validate")
    return FolderLayout(train.path, val.path if val else None)


def unused_files(root: Path, layout: FolderLayout) -> Iterator[tuple[str, str]]:
    """Every file below `root` that is not an image in a class of the layout, and why. Hidden files do not count."""

    def walk(folder: _Folder, in_class: bool) -> Iterator[tuple[str, str]]:
        for entry in list_folder(str(folder.path)):
            if entry.is_dir():
                continue
            if not is_image(entry):
                yield entry.path, f"of type {os.path.splitext(entry.name)[1].lower() or 'unknown'}"
            elif not in_class:
                yield entry.path, "outside the classes in use"
        for child in folder.children:
            if os.access(child.path, os.R_OK | os.X_OK):
                yield from walk(child, in_class or folder.path in (layout.train, layout.val))

    return walk(_Folder(root), False)


def join_names(names: Iterable[str], limit: int = _MAX_NAMES) -> str:
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def _unwrap(folder: _Folder, classes: Iterable[str] = ()) -> _Folder:
    """Descend through folders that hold just one other, as unpacked archives do."""
    while len(folder.image_folders) == 1:
        (only,) = folder.image_folders.values()
        is_class = only.name in classes or len(only.image_folders) < (2 if only.has_images else 1)
        if is_class:
            break
        folder = only
    return folder


def _find_splits(top: _Folder) -> dict[str, list[_Folder]]:
    """The folders that are named like splits. `seg_train` is one beside `seg_test`, and `train_station` is a class."""
    exact: dict[str, list[_Folder]] = {role: [] for role in SPLIT_NAMES}
    loose: dict[str, list[_Folder]] = {role: [] for role in SPLIT_NAMES}
    for name, folder in top.image_folders.items():
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        for role, spellings in SPLIT_NAMES.items():
            if _FILLER.sub("", name.lower()) in spellings:
                exact[role].append(folder)
            if folder in exact[role] or set(words) & set(spellings):
                loose[role].append(folder)
                break
    named = {folder for folders in loose.values() for folder in folders}
    is_paired = loose["train"] and (loose["val"] or loose["test"])
    return loose if is_paired and 2 * len(named) >= len(top.image_folders) else exact


def _choose(top: _Folder, candidates: list[_Folder], verb: str) -> _Folder | None:
    if len(candidates) < 2:
        return next(iter(candidates), None)
    names = [folder.path.relative_to(top.path).parts[0] for folder in candidates]
    for preferred in _PREFERRED:
        matches = [folder for folder, name in zip(candidates, names, strict=True) if name.lower() == preferred]
        if len(matches) == 1:
            return matches[0]
    raise ConfigError(
        f"{top.path} has several folders to {verb} on: {join_names(names)}. Rename the one to use to train or val."
    )


def _check_classes(top: _Folder, roles: dict[str, list[_Folder]]) -> None:
    """Refuse folders that could be read as classes but are probably something else."""
    named_like_splits = sum(map(len, roles.values()))
    if len(top.image_folders) > 1 and (
        named_like_splits == len(top.image_folders) or (roles["train"] and roles["val"])
    ):
        raise _ambiguous(top, "these look like splits, but there is no training folder with class folders in it")
    nested = [folder for folder in top.image_folders.values() if folder.image_folders]
    for folder in nested:
        if len(folder.image_folders.keys() & top.image_folders.keys()) > 1:
            raise _ambiguous(top, f"{folder.name} repeats the folders beside it")
    groups = [set(folder.image_folders) for folder in nested if not folder.has_images]
    if len(groups) > 1 and len(set.intersection(*groups)) > 1:
        raise _ambiguous(top, "the classes may be the outer folders or the inner ones")


def _ambiguous(top: _Folder, why: str) -> ConfigError:
    found = (
        f"{name}/{{{join_names(part.image_folders, 3)}}}" if part.image_folders else f"{name}/"
        for name, part in top.image_folders.items()
    )
    return ConfigError(
        f"{top.path} holds {join_names(found)}: {why}.\nArrange it as train/CLASS and val/CLASS, point data.root at "
        "the folder of the classes, or set data.layout=classes if these folders are the classes."
    )
