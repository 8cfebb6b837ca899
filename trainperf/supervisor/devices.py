"""Which devices trials use, and the locks that keep two commands from timing on the same one."""

import os
import tempfile
from pathlib import Path

from filelock import FileLock

from trainperf._utils import nvml
from trainperf._utils.fingerprint import digest
from trainperf.records.trial import Trial


def gpus_of(trial: Trial) -> list[nvml.Gpu]:
    """A command chooses its own devices unless the settings do, so it may use any."""
    arguments = trial.recipe.trainer
    present, given = nvml.gpus(), trial.settings.given()
    if given.get("accelerator", arguments.get("accelerator")) in ("cpu", "mps"):
        return []
    devices = given.get("devices", "auto" if trial.recipe.command else arguments.get("devices", 1))
    if isinstance(devices, list | tuple):
        return [gpu for index, gpu in enumerate(present) if index in devices]
    return present[:devices] if isinstance(devices, int) and devices > 0 else present


def locks_for(trials: list[Trial]) -> list[FileLock]:
    """Sorted, so that two commands that need the same devices cannot deadlock."""
    names = {name for trial in trials for name in [gpu.uuid for gpu in gpus_of(trial)] or ["cpu"]}
    folder = Path(tempfile.gettempdir())
    return [
        FileLock(folder / f"trainperf-{os.getuid()}-{digest(name)}.lock", is_singleton=True) for name in sorted(names)
    ]
