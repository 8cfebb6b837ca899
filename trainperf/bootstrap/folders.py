"""Where a trial keeps what the project's code would have written elsewhere."""

import os
import shutil
from pathlib import Path

# In a trial's folder, and in the private folder of a command that is on its way to `fit`.
LOGS, DIVERTED = "logs", "diverted"
_LOGS_AT_FIT = "logs-at-fit"


def hand_over(private: Path, trial: Path) -> None:
    """Give a trial a copy of what the script wrote before `fit`. The loggers' paths then lead to that copy."""
    if not (private / LOGS).is_symlink():
        (private / LOGS).mkdir(exist_ok=True)
        (private / LOGS).rename(private / _LOGS_AT_FIT)
    shutil.copytree(private / _LOGS_AT_FIT, trial / LOGS, dirs_exist_ok=True, ignore_dangling_symlinks=True)
    if (private / DIVERTED).exists():
        shutil.copytree(private / DIVERTED, trial / DIVERTED, dirs_exist_ok=True, ignore_dangling_symlinks=True)
    point_logs_at(private, trial)


def point_logs_at(private: Path, trial: Path) -> None:
    link = private / f"{LOGS}.new"
    link.symlink_to((trial / LOGS).absolute())
    os.replace(link, private / LOGS)  # in one step, since another trial may be writing there


def discard_checkpoints(trial: Path, logged_too: bool) -> None:
    """Nothing reads the project's checkpoints once a trial has ended, and a sweep's would fill the disk."""
    shutil.rmtree(trial / DIVERTED, ignore_errors=True)
    for path in (trial / LOGS).rglob("*.ckpt") if logged_too else ():
        if not path.is_dir():
            path.unlink()
