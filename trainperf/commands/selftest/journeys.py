"""Take a user's script through the commands, each time in a folder of its own."""

import contextlib
import functools
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from trainperf._utils.files import read_json
from trainperf.commands.selftest.checks import FAILED, PASSED, SKIPPED, CommandFailed, Devices, run_or_raise
from trainperf.records.equivalence import SAME
from trainperf.records.trial import Options, Recipe, Trial
from trainperf.settings import Settings
from trainperf.supervisor.session import Session

_PACKAGE = Path(__file__).parents[2]
_TRAINPERF = sys.executable, "-m", "trainperf"
_TRAINED = "trained.json"  # see worker/selftest/script.py
_TIMEOUT_SECONDS, _TUNE_SECONDS = 400, 60
_TOLERANCE = {"cpu": 1e-5, "cuda": 1e-4}


@dataclass
class JourneyChecks:
    """Each check returns a status and a detail."""

    session: Session
    devices: Devices

    def exec_trains_the_same(self, ddp: bool = False) -> tuple[str, str]:
        script = self._script(ddp)
        with self._project():
            plain = self._train(*script)
            ours = self._train(*_TRAINPERF, "exec", "fused_optimizer=true", "checkpointing=full", "--", *script)
        if plain["fused"] or not ours["fused"]:
            return FAILED, "The settings did not take effect."
        error = max(abs(a - b) for a, b in zip(plain["weights"], ours["weights"], strict=True))
        detail = f"On {ours['ranks']} x {ours['device']}, the weights are within {error:.1g} of the plain script's."
        return PASSED if error <= _TOLERANCE[self.devices.accelerator] else FAILED, detail

    def trial_is_sandboxed(self, ddp: bool = False) -> tuple[str, str]:
        """With the equivalence check, which must take attention's dropout out of both passes."""
        options = Options(timeout=_TIMEOUT_SECONDS, save="none")
        trial = Trial(
            recipe=Recipe.for_command(self._script(ddp)), settings=Settings(attention="math"), options=options
        )
        with self._project(), Session(options, self.session.watcher, preload=False, scratch=self.session.root) as own:
            before = _files()
            result = run_or_raise(own, trial, "a script")
            if _files() != before:
                return FAILED, "The trial changed the project's files."
        if not result.equivalence or result.equivalence.verdict != SAME:
            return FAILED, f"The equivalence check did not find the same training: {result.equivalence}"
        return PASSED, "The project's files are unchanged, and the equivalence check found the same training."

    def tune_then_exec(self) -> tuple[str, str]:
        if missing := [name for name in ("hydra", "mlflow") if not importlib.util.find_spec(name)]:
            return SKIPPED, f"tune needs {' and '.join(missing)}."
        script = self._script(ddp=False)
        with self._project():
            _run(*_TRAINPERF, "tune", f"budget={_TUNE_SECONDS}", "compile=none", "--json", "tune.json", "--", *script)
            if read_json(Path(_TRAINED)):
                return FAILED, "A trial changed the project's files."
            tuning = read_json(Path("tune.json"))
            if failed := [trial for trial in tuning["trials"] if trial["status"] == "failed"]:
                return FAILED, f"The trial of {failed[0]['label']} failed: {failed[0]['outcome']}"
            self._train(*_TRAINPERF, "exec", "tuned.yaml", "--", *script)
        chosen = " ".join(tuning["overrides"]) or "the baseline"
        return PASSED, f"After {len(tuning['trials'])} trials it chose {chosen}, and exec trained with that."

    def _script(self, ddp: bool) -> list[str]:
        """On a single GPU, DDP still goes through NCCL."""
        ranks = min(2, self.devices.gpus if self.devices.accelerator == "cuda" else 2) if ddp else 1
        return [sys.executable, "train.py", self.devices.accelerator, str(ranks), "ddp" if ddp else "auto"]

    def _train(self, *command: str) -> dict[str, Any]:
        with self.session.device(Trial(recipe=Recipe.for_command(list(command)))):
            _run(*command)
        return read_json(Path(_TRAINED))

    @contextlib.contextmanager
    def _project(self) -> Iterator[None]:
        paths = os.pathsep.join(filter(None, [str(_PACKAGE.parent), os.environ.get("PYTHONPATH")]))  # for a clone
        with (
            tempfile.TemporaryDirectory(prefix="trainperf-selftest-") as folder,
            contextlib.chdir(folder),
            mock.patch.dict("os.environ", PYTHONPATH=paths, MLFLOW_TRACKING_URI=""),
        ):
            shutil.copyfile(_PACKAGE / "worker/selftest/script.py", "train.py")
            Path(_TRAINED).write_text("null")
            yield


def _files() -> dict[Path, bytes | None]:
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


def _run(*command: str) -> None:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TIMEOUT_SECONDS)
        finally:
            status = process.returncode
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its ranks
            process.wait()
        if status != 0:
            log.seek(0)
            how = "did not end in time" if status is None else f"exited with status {status}"
            raise CommandFailed(f"`python {' '.join(command[1:])}` {how}.", log.read()[-4000:])


JOURNEYS = {
    "exec trains a script the same": JourneyChecks.exec_trains_the_same,
    "exec trains a script with its own DDP the same": functools.partial(JourneyChecks.exec_trains_the_same, ddp=True),
    "sandbox and equivalence check on a script": JourneyChecks.trial_is_sandboxed,
    "sandbox and equivalence check with its own DDP": functools.partial(JourneyChecks.trial_is_sandboxed, ddp=True),
    "tune a script, and exec the result": JourneyChecks.tune_then_exec,
}
