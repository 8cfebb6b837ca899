"""A view of the file system in which changes to checkpoints go to a folder of the trial's, and read back from there."""

import functools
import os
import re
import shutil
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

_CHECKPOINT_FILE = re.compile(r".*\.(ckpt|pt|pth|safetensors|onnx)([.~_-].*)?|pytorch_model.*\.bin")
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt)s?([_-]\d+)?")
# What these functions save is data, which later trials and the real run should find.
_DATA_FUNCTIONS = {"prepare_data", "setup", "train_dataloader", "val_dataloader", "__getitem__", "__getitems__"}
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "TRAINPERF_CACHE")


@dataclass
class Overlay:
    """Its methods take full paths, and use the file system as it really is."""

    # The changed form of /a/b, called its shadow, is ROOT/a/b.
    root: str
    # Folders that a trial may write as it likes.
    free: list[str] = field(default_factory=list)
    # The folders of the project's checkpoint callbacks.
    guarded: Callable[[], list[str]] = list
    # Whether a file also counts as a checkpoint for its name, or for the function that saves it.
    strict: bool = False
    removed: set[str] = field(default_factory=set)

    def shadow(self, path: str) -> str:
        return self.root + path

    def is_untouched(self) -> bool:
        return not self.removed and not os.access(self.root, os.F_OK)

    def is_free(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.free)

    def is_removed(self, path: str) -> bool:
        return any(is_within(path, removed) for removed in self.removed)

    def guards(self, path: str) -> bool:
        """Whether a change to this path must go to its shadow."""
        if self.is_free(path):
            return False
        parent = os.path.dirname(path)
        if self.to_read(path) != path or self.to_read(parent) != parent:
            return True
        here, name = os.getcwd(), os.path.basename(path)
        for folder in (folder for folder in self.guarded() if is_within(path, folder)):
            # A folder that holds the whole project, or the temporary files, holds much else than checkpoints.
            holds_more = is_within(here, folder) or is_within(os.environ.get("TMPDIR") or "/tmp", folder)
            if ".ckpt" in name or not (holds_more or _is_saving_data()):
                return True
        below = os.path.relpath(path, os.path.commonpath([path, here])).split(os.sep)
        named_so = _CHECKPOINT_FILE.fullmatch(name) or any(map(_CHECKPOINT_FOLDER.fullmatch, below))
        return bool(named_so) and self.is_strict_about(path)

    def is_strict_about(self, path: str) -> bool:
        """Not about data, nor about downloads, which are often `.pt` files too."""
        if not self.strict or self.is_free(path):
            return False
        caches = [os.path.realpath(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
        for cache in (*caches, os.path.realpath(os.path.expanduser("~/.cache"))):
            if is_within(path, cache) and not is_within(os.getcwd(), cache):
                return False
        return not _is_saving_data()

    def guards_any_in(self, path: str) -> bool:
        files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        return self.guards(path) or any(map(self.guards, files))

    def to_read(self, path: str) -> str:
        shadow = self.shadow(path)
        if self.is_removed(path):
            return shadow
        if not os.path.lexists(shadow) or (os.path.isdir(shadow) and os.path.isdir(path)):
            return path
        return shadow

    def to_write(self, path: str, keep_content: bool = False) -> str:
        shadow = self.shadow(path)
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
        current = os.path.realpath(self.to_read(path))
        if os.path.islink(shadow):  # it may lead to one of the project's files
            os.unlink(shadow)
        if keep_content and os.path.isfile(current) and not os.path.exists(shadow):
            shutil.copyfile(current, shadow)
        return shadow

    def remove(self, path: str) -> None:
        shadow = self.shadow(path)
        if os.path.isdir(shadow) and not os.path.islink(shadow):
            shutil.rmtree(shadow)
        elif os.path.lexists(shadow):
            os.unlink(shadow)
        if os.path.lexists(path):
            self.removed.add(path)

    def copy(self, source: str, target: str) -> None:
        if os.path.isdir(self.to_read(source)):
            os.makedirs(self.to_write(target), exist_ok=True)
            for entry in self.entries(source):
                self.copy(os.path.join(source, entry.name), os.path.join(target, entry.name))
        else:
            shutil.copyfile(self.to_read(source), self.to_write(target))

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        """What is in a folder, shadows included."""
        by_name: dict[str, os.DirEntry[str]] = {}
        for place in (folder, self.shadow(folder)):
            if os.path.isdir(place):
                with os.scandir(place) as entries:
                    by_name |= {
                        entry.name: entry
                        for entry in entries
                        if self.to_read(os.path.join(folder, entry.name)) == entry.path
                    }
        return list(by_name.values())


def _is_saving_data() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name in _DATA_FUNCTIONS)
    # A callback has a `setup` too, and a `state_key`.
    return any(not hasattr(type(frame.f_locals.get("self")), "state_key") for frame in frames)


def full_path(path: str | os.PathLike[str]) -> str:
    """Without links among the folders, so that a file has one name."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(real_folder(folder), name)


real_folder = functools.lru_cache(maxsize=4096)(os.path.realpath)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)
