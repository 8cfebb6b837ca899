"""Run a function in ranks 1 and up, each a copy of this process: forked where that is safe, and otherwise pickled."""

import contextlib
import math
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from trainperf._utils.forking import flush_output, reopen_files, why_not_forkable
from trainperf._utils.optional import borrowed, psutil
from trainperf._utils.rng import RNGState
from trainperf._utils.source import is_library
from trainperf.errors import TrainperfError, Unsupported, describe_error

# gloo tells rank 0 at once that a peer has died. NCCL may wait for half an hour, and this long is enough.
_GRACE_SECONDS = 60
_MAIN = f"import sys; from {__name__} import run_pickled; run_pickled(*sys.argv[1:])"
_HOOK = "trainperf/bootstrap/site"
_FLAGS = (
    *((torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *((torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction") for name in ("fp16", "bf16")),
    (torch.backends.mkldnn, "enabled"),
)
_ATTENTION_KERNELS = "flash", "mem_efficient", "math", "cudnn"


class RankProcesses:
    """Entering starts `function(rank)` in each other rank. Leaving waits for them, or after an error ends them.

    `gpus` has each rank's CUDA device, to which the CUDA tensors of a pickled copy go.
    """

    def __init__(
        self, function: Callable[[int], object], ranks: int, module: torch.nn.Module, gpus: Sequence[int] | None
    ) -> None:
        self.function, self.ranks, self.module, self.gpus = function, ranks, module, gpus
        self.processes: list[psutil.Process] = []
        self._statuses: dict[int, int] = {}
        self._watchers: list[threading.Thread] = []
        self._is_over = threading.Event()

    def __enter__(self) -> "RankProcesses":
        self._temporary = tempfile.TemporaryDirectory(prefix="trainperf-ranks-")
        self._folder = Path(self._temporary.name)
        try:
            obstacle = why_not_forkable(self.module) if sys.platform == "linux" else "it does not run on Linux"
            try:
                self._spawn() if obstacle else self._fork()
                self._wait_until_ready()
            except Exception as error:
                raise Unsupported(
                    f"The script cannot be forked for more devices, since {obstacle or 'the system refuses'}, nor "
                    f"copied. Start it with torchrun, or use one device. {describe_error(error)}"
                ) from None
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        lost_peer = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
        try:
            deadline = math.inf if error is None else time.monotonic() + 5 * lost_peer
            while time.monotonic() < deadline and len(self._statuses) < len(self.processes):
                time.sleep(0.01)
            if (error is None or lost_peer) and (failure := self._first_failure()):
                raise TrainperfError(failure) from None
        finally:
            self._close()

    def _fork(self) -> None:
        generators, parent = RNGState(torch.device("cpu")), os.getpid()
        flush_output()
        for rank in range(1, self.ranks):
            if pid := os.fork():
                self.processes.append(psutil.Process(pid))
                continue

            def load() -> Callable[[int], object]:
                reopen_files()
                generators.restore()  # Python seeds its own anew in a forked process
                return self.function

            _live(load, rank, self._folder, parent)

    def _spawn(self) -> None:
        with borrowed("cloudpickle") as cloudpickle:
            _dump(cloudpickle, self.function, self._folder / "function")
        # Without the hook of `trainperf exec`, which has done its work.
        environment = {name: value for name, value in os.environ.items() if name != "TRAINPERF_HOOK"}
        # Its folder stays, because that is how a separate install is found.
        hook = [folder for folder in environment.get("PYTHONPATH", "").split(os.pathsep) if folder.endswith(_HOOK)]
        environment["PYTHONPATH"] = os.pathsep.join([*hook, *map(os.path.abspath, sys.path)])
        for rank in range(1, self.ranks):
            gpu = self.gpus[rank] if self.gpus else ""
            words = [sys.executable, "-c", _MAIN, *map(str, (self._folder, rank, gpu, os.getpid()))]
            pid = os.posix_spawn(sys.executable, words, environment | {"LOCAL_RANK": str(rank)})
            self.processes.append(psutil.Process(pid))

    def _wait_until_ready(self) -> None:
        for rank, process in enumerate(self.processes, 1):
            self._watchers.append(threading.Thread(target=self._watch, args=(rank, process.pid), daemon=True))
            self._watchers[-1].start()
        for rank in range(1, self.ranks):
            while not (self._folder / f"{rank}.ready").exists():
                if failure := self._first_failure():
                    raise RuntimeError(failure.partition("\n")[0])
                time.sleep(0.01)
        (self._folder / "function").unlink(missing_ok=True)

    def _watch(self, rank: int, pid: int) -> None:
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except ChildProcessError:  # the script ignores SIGCHLD
            status = int((self._folder / f"{rank}.error").exists())
        self._statuses[rank] = status
        if status and not self._is_over.wait(_GRACE_SECONDS):
            print(f"trainperf: {self._first_failure()}", file=sys.stderr, flush=True)
            os._exit(1)

    def _first_failure(self) -> str | None:
        """The first rank to fail is the cause, and the others then miss it."""
        errors = sorted(self._folder.glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
        for rank, status in list(self._statuses.items()):
            if status < 0 or (status and not errors):
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
                return f"Rank {rank} {how}."
        return f"Rank {errors[0].stem} failed: {errors[0].read_text(errors='replace')}" if errors else None

    def _close(self) -> None:
        self._is_over.set()
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for watcher in self._watchers:
            watcher.join()
        self._temporary.cleanup()


def _live(load: Callable[[], Callable[[int], object]], rank: int, folder: Path, parent: int) -> NoReturn:
    """A rank's whole life. None of the script's later lines, `finally` blocks or exit handlers may run in it."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    status = 1
    try:
        threading.Thread(target=end_with_parent, daemon=True).start()
        function = load()
        (folder / f"{rank}.ready").touch()
        function(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        status = 0
    except BaseException as error:
        # The cause comes first: rank 0 may lose its peer before it raises the same, and then quotes only this line.
        text = f"{describe_error(error)}.\n{traceback.format_exc()}"
        (partial := folder / f"{rank}.partial").write_text(text, errors="replace")
        partial.rename(folder / f"{rank}.error")
    finally:
        flush_output()
        os._exit(status)


def _dump(cloudpickle: Any, function: Callable[[int], object], file: Path) -> None:
    # By value, since the script may have set their globals, which a fresh import would not have.
    project = [module for name, module in list(sys.modules.items()) if _is_the_projects(name, module)]
    project = [module for module in project if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    try:
        for module in project:
            cloudpickle.register_pickle_by_value(module)
        torch.save((function, _read_flags(), RNGState(torch.device("cpu")).state_dict()), file, cloudpickle)
    finally:
        for module in project:
            with contextlib.suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)


def _is_the_projects(name: str, module: Any) -> bool:
    attributes = getattr(module, "__dict__", {})
    file = str(attributes.get("__file__"))
    is_source = file.endswith(".py") and "-packages" not in file and attributes.get("__name__") == name
    return is_source and name != "__main__" and not is_library(name)


def run_pickled(folder: str, rank: str, gpu: str, parent: str) -> NoReturn:
    def to_own_device(storage: Any, location: str) -> Any:
        return storage.cuda(int(gpu)) if gpu and location.startswith("cuda") else None

    def load() -> Callable[[int], object]:
        with borrowed("cloudpickle"):
            function, flags, generators = torch.load(Path(folder, "function"), to_own_device, weights_only=False)
        _set_flags(*flags)
        RNGState(torch.device("cpu")).load_state_dict(generators)
        return function

    _live(load, int(rank), Path(folder), int(parent))


def _read_flags() -> tuple[Any, ...]:
    """torch's global switches, which a script may have set."""
    try:
        matmul = torch.get_float32_matmul_precision()
    except RuntimeError:  # the script has used the newer switch
        matmul = "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
    determinism = torch.get_deterministic_debug_mode()
    kernels = [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS]
    return torch.get_default_dtype(), matmul, determinism, [_read_flag(*flag) for flag in _FLAGS], kernels


def _read_flag(backend: Any, name: str) -> bool:
    try:
        return getattr(backend, name)
    except RuntimeError:  # cuDNN's `allow_tf32`, if the script has used the newer switch
        return backend.conv.fp32_precision == "tf32"


def _set_flags(dtype: torch.dtype, matmul: str, determinism: int, backends: list[bool], kernels: list[bool]) -> None:
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(matmul)
    torch.set_deterministic_debug_mode(determinism)
    for (backend, name), value in zip(_FLAGS, backends, strict=True):
        setattr(backend, name, value)
    for name, value in zip(_ATTENTION_KERNELS, kernels, strict=True):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(value)
