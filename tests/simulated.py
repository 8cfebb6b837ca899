"""Stand-ins for hardware that is not here. Nothing that runs on them has run on a GPU."""

import contextlib
import mmap
import os
import struct
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import projects
import pynvml
import torch
import torch.distributed as dist

from trainperf._utils import machine, nvml
from trainperf.measure import clock

_TIME = struct.Struct("d")


class Device:
    """Does queued work in order, for all processes that name the same file, and goes on while they are frozen.

    `launch` returns once at most `depth` launches wait behind the running one. An `ideal` host is never late, so that
    the device idles only after a synchronisation, however busy this machine is.
    """

    def __init__(self, file, depth, ideal):
        Path(file).touch()
        os.truncate(file, _TIME.size)
        self._busy_until = mmap.mmap(os.open(file, os.O_RDWR), _TIME.size)
        self._log = os.open(f"{file}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.depth, self.ideal, self.ends, self.idle = depth, ideal, deque(), True

    def launch(self, seconds):
        (free,) = _TIME.unpack(self._busy_until)
        now = time.monotonic()
        start = max(free, now) if self.idle or not self.ideal else free
        self._busy_until[:] = _TIME.pack(start + seconds)
        os.write(self._log, f"{os.getpid()} {now} {start + seconds}\n".encode())
        self.ends.append(start + seconds)
        self.idle = False
        if len(self.ends) > self.depth + 1:
            self.ends.popleft()
            _sleep_until(self.ends[0])

    def synchronize(self, device=None):
        _sleep_until(self.ends[-1] if self.ends else 0)
        self.idle = True

    def event(self, enable_timing=False):
        event = SimpleNamespace()

        def record(stream=None):
            event.time = self.ends[-1] if self.ends else 0
            if self.idle or not self.ideal:
                event.time = max(event.time, time.monotonic())

        event.record = record
        event.query = lambda: time.monotonic() >= event.time
        event.synchronize = lambda: _sleep_until(event.time)
        event.elapsed_time = lambda later: 1000 * (later.time - event.time)
        return event

    def install(self):
        """For the rest of this process's life, which is one trial."""
        clock.has_queue = lambda device: True
        torch.cuda.Event, torch.cuda.synchronize = self.event, self.synchronize
        torch.cuda.current_stream = lambda device=None: None


def _sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


def queued(file, depth, seconds=0.02, ideal=True):
    """A project whose steps take `seconds` on a simulated device, in batches of 8."""
    device = Device(file, depth, ideal)
    device.install()

    class Queued(projects.Supervised):
        def training_step(self, batch, batch_idx):
            device.launch(seconds)
            return super().training_step(batch, batch_idx)

    return Queued(projects.mlp()[0].model), projects.loaders(6, count=8000)[0]


def launches(file):
    """The process, the time of the launch and the time at which the device had done it."""
    rows = (line.split() for line in Path(f"{file}.log").read_text().splitlines())
    return [(int(pid), float(launched), float(done)) for pid, launched, done in rows]


def board(uuid, name="A100", memory=80, exclusive=False, instances=None):
    """`instances` are boards too, and None among them is an empty MIG slot."""
    return SimpleNamespace(uuid=uuid, name=name, memory=memory, exclusive=exclusive, instances=instances)


@contextlib.contextmanager
def nvml_with(*boards, visible=None):
    def refuse(code):
        raise pynvml.NVMLError(code)

    def memory(handle):
        if handle.instances:
            refuse(pynvml.NVML_ERROR_NO_PERMISSION)
        return SimpleNamespace(total=handle.memory << 30) if handle.memory else refuse(pynvml.NVML_ERROR_NOT_SUPPORTED)

    calls = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetCount": lambda: len(boards),
        "nvmlDeviceGetHandleByIndex": boards.__getitem__,
        "nvmlDeviceGetName": lambda handle: handle.name,
        "nvmlDeviceGetUUID": lambda handle: handle.uuid,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetComputeMode": lambda handle: pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if handle.exclusive else 0,
        "nvmlDeviceGetMigMode": lambda handle: [1, 1] if handle.instances else refuse(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: len(handle.instances),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda handle, i: (
            handle.instances[i] or refuse(pynvml.NVML_ERROR_NOT_FOUND)
        ),
    }
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.multiple(pynvml, **calls))
        undo.enter_context(mock.patch.dict(os.environ))
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        for cached in (nvml.gpus, machine.versions):
            cached.cache_clear()
            undo.callback(cached.cache_clear)
        yield


@contextlib.contextmanager
def gpus_that_must_not_start(count):
    """torch sees `count` GPUs, and whatever would initialise CUDA fails."""

    def started(*_):
        raise AssertionError("CUDA was initialised")

    with mock.patch.multiple(torch.cuda, _lazy_init=started, device_count=lambda: count, is_available=lambda: True):
        yield


@contextlib.contextmanager
def fake_process_group(ranks):
    """This process is the first of `ranks`. Collectives return at once, and their backend is not gloo."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def under_sbatch(function, **args):
    """One of the projects, inside `sbatch --ntasks=4` and without `srun`."""
    job = {"NTASKS": "4", "JOB_NAME": "train", "JOB_ID": "77", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    os.environ.update({f"SLURM_{name}": value for name, value in job.items()})
    return getattr(projects, function)(**args)
