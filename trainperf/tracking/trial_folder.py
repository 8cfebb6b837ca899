"""A trial's folder. Everything is written here first, so that neither an outage nor a kill can lose it."""

import dataclasses
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from trainperf._utils.files import read_json, write_atomically, write_json, writing
from trainperf.records.trial import (
    EVENTS_FILE,
    LOG_FILE,
    OUTCOME_FILE,
    RESULT_FILE,
    RESUME_FILE,
    SCHEMA,
    STACKS_FILE,
    Result,
)
from trainperf.tracking.secrets import hide

RUNS_FOLDER = "trainperf-runs"
_STATE_FILE = "run.json"
# Held by the trial's supervisor. The kernel drops the lock when its holder dies, so it cannot go stale.
_LOCK_FILE = ".lock"
# A folder with an empty file for each trial that MLflow does not have in full.
_OPEN = ".open"
# The fields of a worker's result that can quote the user's program.
_FREE_TEXT = ("reason", "traceback", "notes", "no_effect", "equivalence")


@dataclass
class Spool:
    folder: Path
    _lock: BaseFileLock
    store: str  # the tracking URI, without credentials
    experiment: str
    asked: dict[str, Any]  # the fields of the Result that are known before the trial starts
    tags: dict[str, str]
    started: float = field(default_factory=time.time)
    run_id: str | None = None
    creating: bool = False  # MLflow may have made the run although its answer never came
    sent: int = 0  # bytes of the events file that MLflow has

    @classmethod
    def create(cls, root: Path, **fields: Any) -> "Spool":
        folder = new_folder(root)
        spool = cls(folder, FileLock(folder / _LOCK_FILE), **fields)
        with writing(root, "Run from a folder that can be written, on a disk with room."):
            (root / _OPEN).mkdir(exist_ok=True)
            spool._lock.acquire()
            (root / _OPEN / folder.name).touch()
        spool.save()
        return spool

    @classmethod
    def adopt(cls, folder: Path) -> "Spool | None":
        """Take over a trial that is not fully delivered, unless its supervisor is alive."""
        marker = folder.parent / _OPEN / folder.name
        if not marker.exists() or not os.access(folder, os.W_OK):
            return None
        lock = FileLock(folder / _LOCK_FILE)
        try:
            lock.acquire(timeout=0)
        except (Timeout, PermissionError):
            return None
        state = read_json(folder / _STATE_FILE)
        # Its supervisor may have delivered it just before the lock was free.
        if not marker.exists() or not state or state.pop("schema") > SCHEMA:
            lock.release()
            return None
        return cls(folder, lock, **state)

    def save(self) -> None:
        state = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name not in ("folder", "_lock")}
        write_json(self.folder / _STATE_FILE, {"schema": SCHEMA, **state})

    def result(self) -> Result | None:
        return stored_result(self.folder)

    def finish(self, outcome: Result, secrets: list[str]) -> Result:
        """Join what the worker reported to what was asked of it, and keep that as the trial's result."""
        known = {"folder": str(self.folder), "run_id": self.run_id}
        reported = outcome.to_json()
        reported |= {key: hide(reported[key], secrets) for key in _FREE_TEXT}
        result = Result.from_json(reported | self.asked | known)
        write_json(self.folder / RESULT_FILE, result.to_json())
        for path in (self.folder / LOG_FILE, self.folder / STACKS_FILE):
            text = path.read_text(errors="replace") if path.exists() else ""
            if not text:
                path.unlink(missing_ok=True)
            elif (clean := hide(text, secrets)) != text:
                write_atomically(path, clean)
        for path in (self.folder / OUTCOME_FILE, *self.folder.glob("failure-*.json")):
            path.unlink(missing_ok=True)
        if result.status == "ok":
            _remove_checkpoint(self.folder / RESUME_FILE)
        return result

    def release(self, delivered: bool) -> None:
        if delivered:
            (self.folder.parent / _OPEN / self.folder.name).unlink(missing_ok=True)
        self._lock.release()


def new_folder(root: Path, kind: str = "") -> Path:
    folder = root / f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}{uuid.uuid4().hex[:8]}"
    with writing(root, "Run from a folder that can be written, on a disk with room."):
        folder.mkdir(parents=True)
    return folder


def _remove_checkpoint(path: Path) -> None:
    if path.is_dir():  # of shards
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def open_folders(root: Path) -> list[Path]:
    return [root / marker.name for marker in sorted((root / _OPEN).glob("*"))]


def stored_result(folder: Path) -> Result | None:
    content = read_json(folder / RESULT_FILE)
    if not content:
        return None
    result = Result.from_json(content)
    if result.folder and result.checkpoint and Path(result.checkpoint).is_relative_to(result.folder):
        result.checkpoint = str(folder / Path(result.checkpoint).relative_to(result.folder))
    result.folder = str(folder)  # the project may have been moved
    return result


def read_events(folder: Path, offset: int, name: str = EVENTS_FILE) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole event after `offset`, with the offset that follows it."""
    try:
        file = (folder / name).open("rb")
    except FileNotFoundError:
        return
    with file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                yield json.loads(line), offset
            except ValueError:  # cut short by a full disk
                continue
