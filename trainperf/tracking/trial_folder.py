"""A trial's folder. Everything is written here first, so that neither an outage nor a kill can lose it.

It holds the project's output, so only its owner can open it.
"""

import contextlib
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
from trainperf.records.serialization import SCHEMA
from trainperf.records.trial import (
    EVENTS_FILE,
    LOG_FILE,
    OUTCOME_FILE,
    RESULT_FILE,
    RESUME_FILE,
    STACKS_FILE,
    Result,
)
from trainperf.tracking.secrets import hidden_digests, hide, hide_config, hide_named, secrets_in

RUNS_FOLDER = "trainperf-runs"
_STATE_FILE = "run.json"
# Held by the trial's supervisor. The kernel drops the lock when its holder dies, so it cannot go stale.
_LOCK_FILE = ".lock"
# Holds an empty marker file for each trial that is not fully uploaded.
_OPEN = ".open"
# The fields of a worker's result that can quote the user's program.
_FREE_TEXT = ("reason", "traceback", "notes", "no_effect", "switched_off", "equivalence")
_WRITE_ADVICE = "Run from a folder that can be written, on a disk with room."
_OUTPUT_FILES = (LOG_FILE, STACKS_FILE)


@dataclass
class TrialFolder:
    """A locked folder, and the state of its upload. The fields after `_lock` are the keys of run.json."""

    path: Path
    _lock: BaseFileLock
    store: str  # the tracking URI, without credentials
    experiment: str
    asked: dict[str, Any]  # the fields of the Result that are known before the trial starts
    tags: dict[str, str]
    started: float = field(default_factory=time.time)
    run_id: str | None = None
    creating: bool = False  # the run may exist already, if MLflow's reply was lost
    sent: int = 0  # bytes of the events file that MLflow has

    @classmethod
    def create(cls, root: Path, **fields: Any) -> "TrialFolder":
        folder = new_folder(root, mode=0o700)
        trial_folder = cls(folder, FileLock(folder / _LOCK_FILE), **fields)
        with writing(root, _WRITE_ADVICE):
            (root / _OPEN).mkdir(exist_ok=True)
            trial_folder._lock.acquire()
            for name in _OUTPUT_FILES:
                (folder / name).touch(0o600)
            (root / _OPEN / folder.name).touch()
        trial_folder.save()
        return trial_folder

    @classmethod
    def adopt(cls, folder: Path) -> "TrialFolder | None":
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
        with contextlib.suppress(PermissionError):  # it is another user's
            folder.chmod(0o700)
        # The release that left it may have hidden less.
        state["asked"] = hide_asked(state["asked"], secrets_in({}))
        return cls(folder, lock, **state)

    def save(self) -> None:
        state = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name not in ("path", "_lock")}
        write_json(self.path / _STATE_FILE, {"schema": SCHEMA, **state})

    def result(self) -> Result | None:
        return stored_result(self.path)

    def outcome_or_failure(self, status: str, reason: str) -> Result:
        """The trial's own outcome if it finished just before its supervisor stopped, and else this failure."""
        content = read_json(self.path / OUTCOME_FILE)
        is_ok = content and content["status"] == "ok"
        return Result.from_json(content) if is_ok else Result(status=status, reason=reason)

    def finish(self, outcome: Result, secrets: list[str]) -> Result:
        """Save the trial's result: what the worker reported, with the config that it was given."""
        known: dict[str, Any] = {"folder": str(self.path), "run_id": self.run_id}
        known |= {"versions": outcome.versions} if outcome.versions else {}  # a command has its own environment
        result = Result.from_json(hide_messages(outcome, secrets).to_json() | self.asked | known)
        save_result(result)
        for name in _OUTPUT_FILES:
            _scrub(self.path / name, secrets)
        for path in (self.path / OUTCOME_FILE, *self.path.glob("failure-*.json")):
            path.unlink(missing_ok=True)
        if result.status == "ok":
            _remove_checkpoint(self.path / RESUME_FILE)
        return result

    def release(self, delivered: bool) -> None:
        if delivered:
            (self.path.parent / _OPEN / self.path.name).unlink(missing_ok=True)
        self._lock.release()


def hide_asked(asked: dict[str, Any], secrets: list[str]) -> dict[str, Any]:
    """The label and the config without credentials, and a digest by which to tell hidden values apart."""
    inputs, config = asked.get("inputs", {}), asked["config"]
    if digests := hidden_digests(config, secrets):
        # A config that was hidden in part before gives another digest than the whole config would.
        prefix = "rest-" if "hidden" in inputs else ""
        inputs = inputs | {"hidden": inputs.get("hidden", {}) | {prefix + key: d for key, d in digests.items()}}
    label = hide(asked["label"], secrets_in(config) if digests else [])
    return asked | {"label": label, "config": hide_config(config, secrets), "inputs": inputs}


def hide_messages(result: Result, secrets: list[str]) -> Result:
    content = result.to_json()
    return Result.from_json(content | {key: hide(content[key], secrets) for key in _FREE_TEXT})


def save_result(result: Result) -> None:
    write_private(Path(result.folder or "", RESULT_FILE), json.dumps(result.to_json(), indent=2, default=str) + "\n")


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read."""
    umask = os.umask(0o077)
    try:
        write_atomically(path, text)
    finally:
        os.umask(umask)


def _scrub(log: Path, secrets: list[str]) -> None:
    text = log.read_text(errors="replace") if log.exists() else ""
    if not text:
        log.unlink(missing_ok=True)
    elif (clean := hide_named(text, secrets)) != text:
        write_private(log, clean)


def new_folder(root: Path, kind: str = "", mode: int = 0o777) -> Path:
    folder = root / f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}{uuid.uuid4().hex[:8]}"
    with writing(root, _WRITE_ADVICE):
        folder.mkdir(mode, parents=True)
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
