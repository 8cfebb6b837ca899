"""Find all that the read of a sample depends on besides the dataset's state, or the reason why that cannot be known.

Every function that the read calls is seen, through Python's profiling hook. It must be the user's own, or belong to a
library that is known only to compute. Anything else, such as a database, a clock or a generator, rules the cache out.
"""

import contextlib
import dis
import functools
import gc
import itertools
import mmap
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from trainperf._utils.crawl import Reference, crawl, item_count, references
from trainperf._utils.optional import np
from trainperf._utils.rng import GENERATORS
from trainperf._utils.source import is_library, names_used
from trainperf._utils.torch_internals import hide_from_compiler
from trainperf.data.cache.log import FileVersion, current_version, is_settled
from trainperf.data.transforms.intercept import LONG_COLLECTION

LIBRARIES: tuple[str, ...] = ("numpy", "torch", "torchvision", "torchaudio", "PIL", "cv2", "scipy", "pandas", "einops")
LIBRARIES += ("transformers", "tokenizers")
_STANDARD = """abc argparse array ast base64 binascii bisect builtins bz2 cmath codecs collections collections_abc
compression contextlib contextvars copy copyreg csv dataclasses decimal encodings enum fnmatch fractions functools
genericpath glob gzip hashlib heapq io itertools json locale logging lzma math numbers operator pathlib pickle posixpath
pyexpat re sre stat string struct thread threading token tokenize types typing unicodedata warnings weakref weakrefset
wave xml elementtree zipfile zlib"""
_COMPUTING = {*LIBRARIES, *_STANDARD.split(), "trainperf"}
_DALI_HOOK = "nvidia.dali._utils.hacks"  # once DALI is imported, `isinstance(x, Iterable)` calls it
_COMPUTING_PARTS = ("urllib.parse", "pyarrow.types", "pyarrow.compute", "pyarrow.util", _DALI_HOOK)
# Within those: generators, workers, devices, and readers of files that no audit event announces.
_OTHER_MODULES = re.compile(
    r"(numpy|torch)\.random|torch\.(cuda|distributed|multiprocessing|_ops|utils\.data\._utils)|torch(vision|audio)\.io"
    r"|torchaudio\._|torch\.jit\._serialization|scipy\.(stats|io(?!\.wavfile))|pandas\.io"
)
_OTHER_FUNCTIONS = re.compile(r"(?i)rand|seed|rng|kmeans|from_file$|^getfont$|^input$|^start_.*thread")
_READERS = re.compile(r"(?i)read|load|file|^imcount|^have")
_SYSTEM_FUNCTIONS = {
    *("fspath", "getcwd", "fstat", "listdir", "scandir", "is_dir", "is_file", "is_symlink", "__enter__", "__exit__"),
    *("close", "sleep", "exc_info", "_getframe", "intern", "audit", "getrefcount", "getrecursionlimit", "getsizeof"),
}
# Python does not announce calls of compiled functions such as NumPy's generators, nor reads of a variable.
_UNSEEN_NAMES = {"random", "default_rng"}
_UNSEEN_IN_USER_CODE = {
    *("environ", "getenv", "argv", "stdin", "modules", "globals", "eval", "exec", "id", "hash", "now", "today"),
}
_MODULES_WITH_SEEN_CALLS = {"os", "time", "sys"}
_HIDING = ("io", "thread", "weakref", "contextvars")  # a pickle of their objects does not show what they hold
# An import, and the look that a trial's sandbox now and then takes at a file's folder.
_NO_PART_OF_A_READ = ("_find_and_load", "DirectReads.notice")
_SYSTEM_PATHS = ("/proc/", "/sys/", "/dev/")


@dataclass(eq=False)
class Dependencies:
    """`files` has each file or folder that was read or looked for, with its version then. None is for an absent one."""

    files: dict[str, FileVersion | None] = field(default_factory=dict)
    code_files: set[str] = field(default_factory=set)
    unknown: str | None = None  # a clause whose subject is the dataset
    is_settled: bool = True
    _aside: int = 0  # the calls under way that are no part of the read

    def add_file(self, file: Any) -> None:
        if self._aside or not isinstance(file, str | bytes | os.PathLike):
            return
        path = os.fsdecode(file)
        if path.startswith(_SYSTEM_PATHS) and not path.startswith("/dev/shm/"):
            self.unknown = self.unknown or f"reads {path}"
        elif path not in self.files:
            version = self.files[path] = current_version(path)
            self.is_settled &= version is None or is_settled(version)

    def see(self, frame: types.FrameType, event: str, function: Any) -> None:
        code = frame.f_code
        if code.co_qualname in _NO_PART_OF_A_READ and event in ("call", "return"):
            self._aside += 1 if event == "call" else -1
        elif self._aside or self.unknown:
            return
        elif event == "call":
            self._see_code(frame)
        elif event == "c_call" and not str(frame.f_globals.get("__name__")).startswith("trainperf."):
            self._see_builtin(frame, function)

    def _see_code(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        self.unknown, is_own = _judge_code(code, code.co_filename, module)
        if is_own and not self.unknown:
            self.unknown = _judge_modules(code, frame.f_globals)
            self.code_files.add(code.co_filename)

    def _see_builtin(self, frame: types.FrameType, function: Any) -> None:
        name, owner = function.__name__, function.__self__
        kind = owner if issubclass(type(owner), type) else type(owner)
        module = function.__module__ or (owner.__name__ if kind is types.ModuleType else kind.__module__)
        caller = frame.f_globals.get("__name__", "")
        if module == "posix" and name in ("stat", "lstat") and _asks_about_a_path(caller, frame.f_code.co_name):
            self.add_file(frame.f_locals[frame.f_code.co_varnames[0]])
        elif function.__module__ is None and owner is None and _READERS.search(name):  # OpenCV's name no module
            self.unknown = f"calls {name}"
        # One of OpenCV's objects, such as a VideoCapture, may have opened a file when it was made, which is not seen.
        elif issubclass(kind, GENERATORS) or _is_opencv(kind.__module__) or not _is_computing_builtin(module, name):
            self.unknown = f"calls {kind.__name__ if function.__module__ is None and owner else module}.{name}"


_active: list[Dependencies] = []


def _audit(event: str, args: tuple[Any, ...], active: list[Dependencies] = _active) -> None:
    """`active` is bound here, since Python still calls this at its exit, when the module's names are gone."""
    for dependencies in active:
        if event == "open" and not args[2] & os.O_WRONLY:
            dependencies.add_file(args[0])
        elif event in ("os.listdir", "os.scandir"):
            dependencies.add_file(args[0] or ".")
        elif event.startswith(("socket.", "subprocess.", "sqlite3.", "ctypes.dl")) and not dependencies._aside:
            dependencies.unknown = dependencies.unknown or f"calls {event}"


@functools.cache
def _install_audit_hook() -> None:
    hide_from_compiler(_audit)  # type: ignore[arg-type]
    sys.addaudithook(_audit)  # Python cannot remove one, so it stays, idle


@contextlib.contextmanager
def track_dependencies() -> Iterator[Dependencies]:
    dependencies, collects = Dependencies(), gc.isenabled()
    if sys.getprofile() is not None:
        dependencies.is_settled = False  # a profiler has the hook, so nothing is known and nothing is stored
        yield dependencies
        return
    _install_audit_hook()
    gc.disable()  # or the finalizers of other objects would run as part of the read
    _active.append(dependencies)
    sys.setprofile(dependencies.see)
    try:
        yield dependencies
    finally:
        was_watching = sys.getprofile() is not None  # Python removes a hook that raises
        sys.setprofile(None)
        _active.remove(dependencies)
        if collects:
            gc.enable()
        if not was_watching:
            dependencies.unknown = "could not be watched"


def hidden_state(dataset: Any) -> str | None:
    """What the dataset holds that may change while its fingerprint does not, such as a connection or a generator."""
    found: list[str] = []

    def follow(value: Any) -> Iterable[Reference]:
        kind = type(value)
        if found or kind in (str, int, float, bool, bytes, type(None)):
            return ()
        if what := _why_hidden(value):
            found.append(f"holds {what}")
            return ()
        if issubclass(kind, np.ndarray) and kind.__module__ == "numpy" and value.dtype.hasobject:
            return [Reference(i, item) for i, item in enumerate(value.flat[:LONG_COLLECTION])]
        if kind.__module__.partition(".")[0] in ("pandas", "tokenizers", "logging"):  # the first two pickle in full
            return ()
        if item_count(value) > LONG_COLLECTION:
            parts = references(value, hidden=False)
            first = list(itertools.islice(parts, LONG_COLLECTION))
            return [*first, *parts] if hasattr(type(first[0].value), "__getitem__") and _is_large(first[0]) else first
        return references(value, hidden=False)

    for _ in crawl([dataset], follow):
        pass
    return found[0] if found else None


def _is_large(item: Reference) -> bool:
    """A long collection of these, such as datasets or arrays, is searched to its end."""
    return not issubclass(type(item.value), str | bytes | tuple | list | dict)


def _why_hidden(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, (*GENERATORS, types.GeneratorType, types.ModuleType)) or hasattr(kind, "cache_info"):
        return f"a {kind.__name__}"
    if issubclass(kind, np.ndarray):
        while isinstance(value, np.ndarray | memoryview):
            value = value.obj if isinstance(value, memoryview) else value.base
        return "an array in a file or in shared memory" if isinstance(value, mmap.mmap) else _why_shared(value)
    if issubclass(kind, torch.Tensor):
        return _why_shared(value)
    if issubclass(kind, types.BuiltinFunctionType):
        return _why_hidden(value.__self__) if issubclass(type(value.__self__), GENERATORS) else None
    is_code = issubclass(kind, type | types.FunctionType)
    for base in (value,) if kind is types.FunctionType else value.__mro__ if is_code else kind.__mro__:
        module = str(base.__module__)
        if _is_own_module(module):
            if "__getitems__" in vars(base):
                return "a dataset that reads whole batches"
        elif not _is_computing(module) or module.lstrip("_") in _HIDING or _is_opencv(module):
            return f"{module}.{base.__name__}" if is_code else f"a {kind.__name__}"
    return None


def _why_shared(value: Any) -> str | None:
    is_shared = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.is_shared()
    return "a tensor in shared memory or on a device" if is_shared else None


@functools.cache
def _is_computing(module: str) -> bool:
    is_listed = module.partition(".")[0].lstrip("_") in _COMPUTING or module in _COMPUTING_PARTS
    return is_listed and not _OTHER_MODULES.match(module)


@functools.cache
def _is_own_module(module: str) -> bool:
    """Whether it is Python source of the user's, and not installed."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return not is_library(module) and module not in sys.builtin_module_names and not module.startswith("_cython")
    return not is_library(module) and file.endswith(".py") and "-packages" not in file


@functools.lru_cache(4096)
def _is_computing_builtin(module: str, name: str) -> bool:
    if module in ("posix", "time", "sys"):
        return name in _SYSTEM_FUNCTIONS or name.startswith("_path_")
    return _is_computing(module) and not _OTHER_FUNCTIONS.search(name)


def _is_opencv(module: str) -> bool:
    return module.partition(".")[0] == "cv2"


def _asks_about_a_path(module: str, function: str) -> bool:
    """Whether it is one of Python's own functions whose first argument is the path."""
    return module == "genericpath" or (module.startswith("pathlib") and function == "stat") or function == "lexists"


@functools.lru_cache(4096)
def _judge_code(code: types.CodeType, filename: str, module: str) -> tuple[str | None, bool]:
    """Why a call of this code rules the cache out, if it does, and whether it is the user's."""
    is_own = _is_own_module(module) and "-packages" not in filename
    if module.startswith("trainperf."):
        return None, False
    if not is_own and not _is_computing(module) and module != "os" and not filename.startswith("<frozen importlib"):
        return f"calls {module}.{code.co_name}", False
    names = set(names_used(code)) & (_UNSEEN_NAMES | _UNSEEN_IN_USER_CODE if is_own else _UNSEEN_NAMES)
    return (f"uses `{min(names)}` in {code.co_name}" if names else None), is_own


def _judge_modules(code: types.CodeType, namespace: dict[str, Any]) -> str | None:
    """A module that the code names may be compiled with Cython, whose calls are not announced."""
    for name in code.co_names:
        value = namespace.get(name, sys.modules.get(name) if _imports(code) else None)
        if not issubclass(type(value), types.ModuleType) or value is None or value.__name__ in _MODULES_WITH_SEEN_CALLS:
            continue
        is_followed = _is_own_module(value.__name__) and not {"getattr", "vars", "__dict__"} & set(code.co_names)
        if not is_followed and not _is_computing(value.__name__):
            return f"uses {value.__name__}"
    return None


@functools.lru_cache(4096)
def _imports(code: types.CodeType) -> bool:
    return any(instruction.opname == "IMPORT_NAME" for instruction in dis.get_instructions(code))
