"""The kernel diverts every write: the process gets a root in which each real folder lies under an overlayfs mount.

The real files are mounted read-only, so whatever no overlay covers cannot be written at all.
"""

import contextlib
import errno
import fcntl
import os
import stat
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainperf.sandbox.linux import call, mounts
from trainperf.sandbox.state import FILES, KERNEL_FOLDERS, SHARED_MEMORY, Sandbox, is_within

# Inside the sandbox, the real files are below this folder.
REAL = "/.trainperf-real"
# No training writes here, unless its project is here. An overlay would only slow its imports.
_SYSTEM = ("/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/run", "/sbin", "/snap", "/usr", "/var/lib")

_NAMESPACE = "/proc/thread-self/ns/mnt"
_CLONE_FS, _CLONE_NEWNS, _CLONE_NEWUSER = 0x200, 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_UNBINDABLE, _MS_PRIVATE = 0x1000, 0x4000, 0x20000, 0x40000
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY, _MNT_DETACH = -100, 0x8000, 1, 2
_CAP_DAC_OVERRIDE, _CAP_SYS_CHROOT, _CAP_SYS_ADMIN, _CAPABILITY_VERSION = 1, 18, 21, 0x20080522
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2


def enter(sandbox: Sandbox) -> None:
    """From outside, or from a sandbox with fewer layers. It holds for this thread, and all that it starts."""
    cwd = os.getcwd()
    _unshare()
    call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
    root = _Root(sandbox, cwd, tempfile.mkdtemp(dir=sandbox.layers[0]))
    root.build()
    os.chdir(root.path)
    call("pivot_root", ".", ".")
    unmount(".")
    os.chdir(cwd)


@contextlib.contextmanager
def visiting(sandbox: Sandbox) -> Iterator[None]:
    """As `enter`, for a while. Processes that visit the same top layer join the mounts that the first one made."""
    cwd, outer, address = os.getcwd(), os.open(_NAMESPACE, os.O_RDONLY), f"{sandbox.layers[0]}/namespace"
    with open(f"{sandbox.layers[0]}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.exists(address):
            _join(os.open(address, os.O_RDONLY), cwd)
        else:
            enter(sandbox)
            os.symlink(f"/proc/{os.getpid()}/fd/{os.open(_NAMESPACE, os.O_RDONLY)}", address)
    try:
        yield
    finally:
        _join(outer, cwd)


def check_usable(sandbox: Sandbox) -> None:
    """Raises OSError where an overlay can be mounted, but would break a training. Call it before `enter`."""
    for point, kind in mounts():
        if kind == "autofs" and not is_within(point, (*KERNEL_FOLDERS, "/boot", "/efi")):
            raise OSError(f"{point} is mounted on demand")
    os.setxattr(sandbox.folder, "user.trainperf", b"")  # overlayfs records deleted folders that way
    _unshare()
    cwd = os.getcwd()
    if _is_unprivileged() and (os.stat(cwd).st_uid, os.stat(cwd).st_gid) != (os.geteuid(), os.getegid()):
        raise OSError("the current folder belongs to another user or group")
    if _is_unprivileged() and any(is_within(point, cwd) for point, _ in mounts() if point != cwd):
        raise OSError("another file system is mounted below the current folder")


def open_the_way_to(path: str, sandbox: Sandbox) -> None:
    """Give the folder of a path that is to be written an overlay of its own, if it needs one.

    Before an overlay writes a file, it copies up the folders on the way. In a user namespace it cannot copy those of
    another user or group, such as `users` in /scratch/users/me.
    """
    if not _is_unprivileged():
        return
    way = {str(folder): folder.stat() for folder in Path(os.path.realpath(path)).parents if folder.is_dir()}
    folder = next(iter(way), "/")
    owners = {(status.st_uid, status.st_gid) for status in way.values() if status.st_dev == way[folder].st_dev}
    is_real = any(is_within(kept, folder) or is_within(folder, kept) for kept in (*sandbox.writable, *KERNEL_FOLDERS))
    if owners != {(os.geteuid(), os.getegid())} and not is_real and _may_write(folder):
        _Root(sandbox, os.getcwd(), path="").cover(folder)


def expose(path: str, writable: bool, root: str = "") -> None:
    """Mount the real file or folder over whatever the sandbox has in its place."""
    call("mount", root + REAL + path, root + path, None, _MS_BIND | _MS_REC, None)
    if writable:
        call("mount_setattr", _AT_FDCWD, root + path, 0, struct.pack("4Q", 0, _MOUNT_ATTR_RDONLY, 0, 0), 32)


def unmount(path: str) -> None:
    call("umount2", path, _MNT_DETACH)


class _Root:
    """The sandbox's root, at `path`. That is in the top layer's folder while it is being put together, then empty."""

    def __init__(self, sandbox: Sandbox, cwd: str, path: str) -> None:
        self.sandbox, self.cwd, self.path, self.layer = sandbox, cwd, path, sandbox.layers[0]
        self.outer = REAL if os.path.isdir(REAL) else ""
        self.points = {point.removeprefix(self.outer) or "/" for point, _ in mounts() if is_within(point, self.outer)}
        self.is_unprivileged = _is_unprivileged()

    def build(self) -> None:
        if self.is_unprivileged:
            # overlayfs could not copy up the folders on the way there, which may belong to root.
            links = [entry for entry in os.scandir(self.cwd) if entry.is_symlink() and os.path.isdir(entry)]
            linked = [os.path.dirname(os.path.realpath(link)) for link in links]
            for folder in (self.cwd, os.path.expanduser("~"), tempfile.gettempdir(), *linked):
                self._upper(os.path.realpath(folder))
        children = self._overlay_outline("/")
        call("mount", None, self.path, None, _MS_UNBINDABLE, None)  # or it would turn up inside itself
        os.makedirs(self.path + REAL, exist_ok=True)
        call("mount", self.outer or "/", self.path + REAL, None, _MS_BIND | _MS_REC, None)
        read_only = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
        call("mount_setattr", _AT_FDCWD, self.path + REAL, _AT_RECURSIVE, read_only, 32)
        for folder in KERNEL_FOLDERS:
            call("mount", folder, self.path + folder, None, _MS_BIND | _MS_REC, None)
        # People keep datasets in /dev/shm. Shared memory itself makes no folders there.
        children += [entry.path for entry in os.scandir(SHARED_MEMORY) if entry.is_dir(follow_symlinks=False)]
        for child in children:
            self.cover(child)
        for socket in _sockets():  # through an overlay, nobody could connect to a local database
            with contextlib.suppress(OSError):
                expose(socket, writable=False, root=self.path)
        for folder in sorted(self.sandbox.writable):
            os.makedirs(self.path + folder, exist_ok=True)
            expose(folder, writable=True, root=self.path)
        call("mount", None, self.path, None, _MS_PRIVATE, None)

    def cover(self, path: str) -> None:
        """Put a real file or folder in its place: under an overlay where that works, and else read-only."""
        real, inner = self.path + REAL + path, {point for point in self.points - {path} if is_within(point, path)}
        has_project = is_within(self.cwd, path)
        try:
            if not os.path.isdir(real) or (is_within(path, _SYSTEM) and not has_project):
                expose(path, writable=False, root=self.path)
                return
            if inner and self.is_unprivileged:  # the kernel then refuses to show what those mounts hide
                children = self._overlay_outline(path)
            else:
                with self._apart_from_layers(path, real) as lower:
                    self._overlay(path, lower)
                children = [point for point in inner if not is_within(point, inner - {point})]
        except OSError:
            if has_project:
                raise
            with contextlib.suppress(OSError):  # it is gone, or not ours to read
                expose(path, writable=False, root=self.path)
            return
        for child in children:
            self.cover(child)

    def _overlay_outline(self, path: str) -> list[str]:
        """Overlay an empty imitation of a folder. Returns its entries, which are yet to be covered."""
        outline, children = self._new_folder(), []
        for entry in os.scandir(self.outer + path):
            if entry.is_symlink():
                os.symlink(os.readlink(entry.path), os.path.join(outline, entry.name))
                continue
            (os.mkdir if entry.is_dir() else os.mknod)(os.path.join(outline, entry.name))
            children.append(os.path.join(path, entry.name))
        self._overlay(path, outline)
        return [child for child in children if child not in (*KERNEL_FOLDERS, REAL)]

    def _overlay(self, path: str, real: str) -> None:
        earlier = [folder for layer in self.sandbox.layers[1:] if os.path.isdir(folder := f"{layer}/{FILES}{path}")]
        self._mount(
            self.path + path, lowerdir=[*earlier, real], upperdir=[self._upper(path)], workdir=[self._new_folder()]
        )

    @contextlib.contextmanager
    def _apart_from_layers(self, path: str, real: str) -> Iterator[str]:
        """overlayfs refuses a lower folder that holds another, as /tmp holds the layers. A view of it will do."""
        if not is_within(self.layer, path):
            yield real
            return
        view, empty = self._new_folder(), self._new_folder()
        call("mount", "tmpfs", empty, "tmpfs", 0, None)  # without an upper folder it takes two lower ones
        self._mount(view, lowerdir=[real, empty])
        yield view
        unmount(view)
        unmount(empty)

    def _mount(self, target: str, **folders: list[str]) -> None:
        # With `index` or `redirect_dir`, a new folder would hide the files that the shared layer gains there later.
        # `volatile` skips syncing what will be thrown away.
        options = ["userxattr", "index=off", *(["volatile"] if "upperdir" in folders else [])]
        with contextlib.ExitStack() as opened:

            def name(folder: str) -> str:  # a path may hold the separators of mount options
                opened.callback(os.close, descriptor := os.open(folder, os.O_PATH))
                return f"/proc/self/fd/{descriptor}"

            options += [f"{option}={':'.join(map(name, paths))}" for option, paths in folders.items()]
            call("mount", "overlay", target, "overlay", 0, ",".join(options))

    def _upper(self, path: str) -> str:
        os.makedirs(upper := f"{self.layer}/{FILES}{path}", exist_ok=True)
        with contextlib.suppress(OSError):  # the overlay shows this folder's mode in place of the real one's
            os.chmod(upper, stat.S_IMODE(os.stat(self.outer + path).st_mode) | stat.S_IRWXU)
        return upper

    def _new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self.layer)


def _join(namespace: int, cwd: str) -> None:
    call("unshare", _CLONE_FS)  # the other threads stay where they are
    call("setns", namespace, _CLONE_NEWNS)
    os.close(namespace)
    os.chdir(cwd)


def _may_write(folder: str) -> bool:
    """Outside the sandbox. The kernel looks at the permissions first, and then at the mount."""
    try:
        call("access", REAL + folder, os.W_OK)
    except OSError as error:
        return error.errno == errno.EROFS
    return True


def _sockets() -> Iterator[str]:
    with open("/proc/net/unix", "rb") as table:
        paths = {os.fsdecode(line.rstrip(b"\n").split(None, 7)[-1]) for line in table}
    return (os.path.realpath(path) for path in paths if path.startswith("/"))


def _unshare() -> None:
    try:
        call("unshare", _CLONE_NEWNS)
    except PermissionError:
        _become_administrator()


def _become_administrator() -> None:
    """Of a new user namespace, in which the user keeps their own id."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    # The command must keep these through `exec`, since each trial that is forked from it mounts a layer of its own.
    capabilities = (_CAP_SYS_ADMIN, _CAP_SYS_CHROOT, _CAP_DAC_OVERRIDE)
    kept = sum(1 << capability for capability in capabilities)
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("6I", kept, kept, kept, 0, 0, 0))
    for capability in capabilities:
        call("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability, 0, 0)


def _is_unprivileged() -> bool:
    """Whether this is a user namespace, and not the machine's own."""
    with open("/proc/self/uid_map") as file:
        return file.read().split() != ["0", "0", str(2**32 - 1)]
