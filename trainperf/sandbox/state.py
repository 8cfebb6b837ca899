"""The sandbox that a process is in. It travels in the environment, so it reaches every program that a trial starts."""

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass

VARIABLE = "TRAINPERF_SANDBOX"
# Devices, shared memory and the kernel's own files. A trial uses them as they are.
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"
# In a layer's folder. The trial's version of /a/b is LAYER/files/a/b.
FILES = "files"


@dataclass(frozen=True)
class Sandbox:
    mechanism: str  # overlay, landlock, python or off
    folder: str  # the launcher's scratch folder, which holds the layers
    trials: str  # holds the folders of the trials that are kept
    # Folders that are really written: `folder`, the caches, and a trial's own folder.
    writable: list[str]
    # The first takes this process's writes. It reads from all of them in turn, and then from the real files.
    layers: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def current(cls) -> "Sandbox":
        return cls(**json.loads(os.environ[VARIABLE]))

    @property
    def logs(self) -> str:
        """Where the project's loggers seem to write. It is not writable, so each trial has it in its own layer."""
        return f"{self.folder}/logs" if self.mechanism == "off" else f"/{os.path.basename(self.folder)}-logs"

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    def with_layer(self, layer: str) -> "Sandbox":
        return dataclasses.replace(self, layers=[layer, *self.layers])

    def with_writable(self, folder: str) -> "Sandbox":
        return dataclasses.replace(self, writable=[*self.writable, os.path.realpath(folder)])


def is_within(path: str, folders: str | Iterable[str]) -> bool:
    """Whether an absolute path is one of the folders, or lies below one."""
    prefixes = [folder.rstrip("/") + "/" for folder in ([folders] if isinstance(folders, str) else folders)]
    return (path + "/").startswith(tuple(prefixes))
