"""Layers in Python, for where the kernel cannot mount them. `redirect` puts Python's file functions on top of this.

A *path* is a name that the script uses, and a *place* is where its content really is. All state is on disk, so ranks
and loader workers see each other's writes. As in AUFS, a file `.wh.NAME` hides NAME in the layers below it.
"""

import contextlib
import errno
import mmap
import os
import posix  # `os` is redirected through this module, and `posix` has its originals
import stat
import time
from collections.abc import Callable
from io import FileIO

from trainperf.sandbox.state import FILES, KERNEL_FOLDERS, SHARED_MEMORY, Sandbox, is_within

WHITEOUT = ".wh."
_MAX_LINKS = 40
_MAX_CACHED_FOLDERS = 200_000


class CopyOnWrite:
    def __init__(self, sandbox: Sandbox) -> None:
        # Changes whenever any process changes the folders of a layer, which outdates what all have cached.
        with FileIO(os.path.join(sandbox.folder, "generation"), "a+") as file:
            file.truncate(8)
            self.generation = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        # By a folder's name as the script spells it: its path without links, and its places from the top layer down.
        self._folders: dict[str, tuple[str, list[str]]] = {}
        # The folders among those that no layer has. Reading from them must cost next to nothing.
        self.untouched: set[str] = set()
        self.use(sandbox)

    def use(self, sandbox: Sandbox) -> None:
        self._roots = [f"{layer}/{FILES}" for layer in sandbox.layers]
        self._writable = sandbox.writable
        self.forget()

    def forget(self) -> None:
        self.seen = self.generation[0]
        self._folders.clear()
        self.untouched.clear()

    def path_of(self, place: str) -> str:
        for root in self._roots:
            if is_within(place, root):
                return place.removeprefix(root) or "/"
        return place

    def to_read(self, path: str, follow_link: bool = True, real_folder: bool = True) -> str:
        """The real file where the sandbox has not changed it, and a place that does not exist for a removed one.

        Of a folder that has several places, it is the real one, or without `real_folder` the one that changed last.
        """
        if self.seen == self.generation[0] and _folder_of(path) in self.untouched:
            return path
        resolved, places = self.find(path, follow_link)
        if (real_folder and resolved in places) or self.is_writable(resolved) or not path:
            return resolved
        if places:
            return places[0]
        return self._roots[0] + resolved if _mode(path) else path  # which may be the name of a file on a server

    def to_write(self, path: str, keep_content: bool = True, follow_link: bool = True) -> str:
        """Its place in the top layer. What the path holds is copied there first, unless it is about to be replaced."""
        resolved, places = self.find(path, follow_link)
        mode = _mode(places[0]) if places else 0
        if self.is_writable(resolved) or (
            mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode))
        ):
            return resolved
        top = self._roots[0] + resolved
        if (link := self.find(path, follow_link=False)[0]) != resolved:  # `to_read` must now look where it leads
            self._make_folders(self._roots[0] + os.path.dirname(link))
        if places[:1] == [top]:
            return top
        parent = self.find(os.path.dirname(resolved))[1]
        if not parent or not stat.S_ISDIR(_mode(parent[0])):
            raise _error(errno.ENOTDIR if parent else errno.ENOENT, path)
        self._make_folders(top if stat.S_ISDIR(mode) else os.path.dirname(top))
        if mode and not stat.S_ISDIR(mode):
            copy = _copy_beside(places[0], top, keep_content)
            with contextlib.suppress(FileExistsError):  # another rank was faster
                posix.link(copy, top, follow_symlinks=False)
            posix.unlink(copy)
        return top

    def to_create(self, path: str) -> str:
        """The place for a file, folder or link that must not exist yet."""
        if self.find(path, follow_link=False)[1]:
            raise _error(errno.EEXIST, path)
        return self.to_write(path, follow_link=False)

    def remove(self, path: str, is_folder: bool) -> None:
        resolved, places = self.find(path, follow_link=False)
        if self.is_writable(resolved):
            (posix.rmdir if is_folder else posix.unlink)(resolved)
            return self.changed() if is_folder else None
        if not places:
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(_mode(places[0])) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.entries(resolved):
            raise _error(errno.ENOTEMPTY, path)
        top = self._roots[0] + resolved
        if places[0] == top:
            for whiteout in posix.listdir(top) if is_folder else ():
                posix.unlink(f"{top}/{whiteout}")
            (posix.rmdir if is_folder else posix.unlink)(top)
        self._hide(resolved)

    def rename(self, source: str, target: str) -> None:
        (old, places), (new, replaced) = self.find(source, follow_link=False), self.find(target, follow_link=False)
        if not places:
            raise _error(errno.ENOENT, source)
        if old == new:
            return
        if is_within(new, old):
            raise _error(errno.EINVAL, source)
        is_folder = stat.S_ISDIR(_mode(places[0]))
        if replaced and (is_folder or stat.S_ISDIR(_mode(replaced[0]))):
            self.remove(new, is_folder)
        if is_folder and not (self.is_writable(old) and self.is_writable(new)):
            posix.mkdir(self.to_create(new))
            self.changed()
            for name in self.entries(old):
                self.rename(f"{old}/{name}", f"{new}/{name}")
            return self.remove(old, is_folder)
        place = self.to_write(old, follow_link=False)
        if _link_or_copy(posix.rename, place, self.to_write(new, keep_content=False, follow_link=False)):
            posix.unlink(place)
        self._hide(old)

    def link(self, source: str, target: str) -> None:
        """To a copy: a second name for a real file would let the trial change it."""
        _link_or_copy(posix.link, self.to_write(source), self.to_create(target))

    def entries(self, path: str) -> list[str]:
        """The names in a folder. The real ones come first and in their own order, as a dataset may depend on that."""
        found: list[str] = []
        hidden: set[str] = set()
        for place in self.find(path)[1] or [self.to_read(path)]:  # the latter raises
            listed = posix.listdir(place)
            whiteouts = {name for name in listed if name.startswith(WHITEOUT) and place != self.path_of(place)}
            hidden |= whiteouts
            found[:0] = [name for name in listed if name not in hidden]
            hidden |= {name.removeprefix(WHITEOUT) for name in whiteouts}
        return list(dict.fromkeys(found))

    def find(self, path: str, follow_link: bool = True, links: int = 0) -> tuple[str, list[str]]:
        """The absolute path without links, and its places: none, one for a file, and one or more for a folder."""
        if self.seen != self.generation[0] or len(self._folders) > _MAX_CACHED_FOLDERS:
            self.forget()
        if links > _MAX_LINKS:
            raise _error(errno.ELOOP, path)
        path = self.path_of(path).rstrip("/") or path
        if path in ("/", ""):
            return path, [*self._roots, "/"] if path else []
        cut = path.rfind("/") + 1
        (folder, folder_places), name = self._folder(path[:cut], links), path[cut:]
        if name in (".", ".."):
            return self.find(folder if name == "." else os.path.dirname(folder))
        resolved, places = os.path.join(folder, name), _look_up(folder_places, name)
        # The links in /proc and /dev lead to open files, whatever has become of their names.
        if follow_link and places and stat.S_ISLNK(_mode(places[0])) and not _is_kernels(resolved):
            return self.find(os.path.join(folder, posix.readlink(places[0])), links=links + 1)
        return resolved, places

    def is_untouched(self, folder: str) -> bool:
        """Whether the real file system, under this very name, shows all that the folder holds."""
        self.find(inside := os.path.join(folder, "."))
        return bool(folder) and _folder_of(inside) in self.untouched

    def is_writable(self, resolved: str) -> bool:
        return is_within(resolved, self._writable) or _is_kernels(resolved)

    def changed(self) -> None:
        self.generation[0] = time.monotonic_ns()

    def _folder(self, spelled: str, links: int) -> tuple[str, list[str]]:
        if found := self._folders.get(spelled):
            return found
        found = resolved, places = self.find(spelled or posix.getcwd(), links=links)
        if places:  # one that is missing may yet be made by a native library
            self._folders[spelled] = found
        # Through a link that only a layer has, the real file system would lead elsewhere.
        if places == [resolved] and _is_same(spelled or ".", resolved):
            self.untouched.add(_folder_of(spelled))
        return found

    def _hide(self, resolved: str) -> None:
        """In the layers below the top one, and among the real files."""
        self.changed()
        if not self.is_writable(resolved) and self.find(resolved, follow_link=False)[1]:
            folder, name = os.path.split(self._roots[0] + resolved)
            self._make_folders(folder)
            FileIO(f"{folder}/{WHITEOUT}{name}", "w").close()
            self.changed()

    def _make_folders(self, place: str) -> None:
        if not _mode(place):
            self._make_folders(os.path.dirname(place))
            with contextlib.suppress(FileExistsError):  # another rank was faster
                posix.mkdir(place)
            self.changed()


def _folder_of(path: str) -> str:
    folder, slash, _ = path.rpartition("/")
    return folder or slash


def _is_kernels(resolved: str) -> bool:
    # People keep datasets in /dev/shm. Shared memory itself is opened in native code.
    return is_within(resolved, KERNEL_FOLDERS) and not is_within(resolved, SHARED_MEMORY)


def _look_up(folders: list[str], name: str) -> list[str]:
    places: list[str] = []
    for folder in folders:
        mode = _mode(place := os.path.join(folder, name))
        if mode and not stat.S_ISDIR(mode):
            return places or [place]
        if mode:
            places.append(place)
        if _mode(f"{folder}/{WHITEOUT}{name}"):
            break
    return places


def _mode(place: str) -> int:
    """0 if there is nothing."""
    try:
        return posix.lstat(place).st_mode
    except OSError:
        return 0


def _is_same(first: str, second: str) -> bool:
    try:
        return os.path.samestat(posix.stat(first), posix.stat(second))
    except OSError:
        return False


def _link_or_copy(link: Callable[[str, str], None], source: str, target: str) -> bool:
    """Whether it had to copy. A cache may be on another disk, and before Linux 5.19 Landlock keeps folders apart."""
    try:
        link(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV or stat.S_ISDIR(_mode(source)):
            raise
        posix.rename(_copy_beside(source, target), target)
        return True
    return False


def _copy_beside(source: str, target: str, keep_content: bool = True) -> str:
    """Under a hidden name, so that no other process sees half a copy."""
    hidden = f"{os.path.dirname(target)}/{WHITEOUT}{os.getpid()}-{time.monotonic_ns()}"
    original = posix.lstat(source)
    if stat.S_ISLNK(original.st_mode):
        posix.symlink(posix.readlink(source), hidden)
        return hidden
    with FileIO(hidden, "w") as copy:
        if keep_content:
            with FileIO(source) as content:
                while os.sendfile(copy.fileno(), content.fileno(), None, 1 << 30):
                    pass
    posix.chmod(hidden, stat.S_IMODE(original.st_mode))
    posix.utime(hidden, ns=(original.st_atime_ns, original.st_mtime_ns))
    return hidden


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
