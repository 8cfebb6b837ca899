"""What makes two trials the same: their config, code, data and machine."""

import functools
import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from trainperf._utils import machine
from trainperf._utils.fingerprint import digest
from trainperf.records.trial import Recipe, Trial
from trainperf.supervisor.environment import expected_versions
from trainperf.supervisor.fingerprints import folder_digest
from trainperf.supervisor.inputs import code_folder, find_inputs, is_config
from trainperf.tracking.secrets import hidden_digests, hide_config

Digests = dict[str, dict[str, str]]
# Limits for code and for data, under which all the digests fit in one MLflow tag.
_MAX_NAMES, _NAME_LENGTH, _DIGEST_LENGTH = 30, 80, 12


class Identities:
    """Digests of trials' code and data. Each file is read once per command."""

    def __init__(self) -> None:
        self._fingerprint = functools.cache(folder_digest)
        self._paths: dict[str, tuple[list[Path], list[Path]]] = {}

    def inputs(self, trial: Trial, reread_code: bool = False) -> Digests:
        """For `code` and for `data`, a digest of each file or folder by its name. Config files count as code."""
        workload = digest([trial.recipe, trial.options.checkpoint])
        if workload not in self._paths:
            self._paths[workload] = find_inputs(trial)
        code, data = self._paths[workload]
        digests: Digests = {"code": {}, "data": {}}
        for path in (*code, *data):
            fingerprint = folder_digest if reread_code and path in code else self._fingerprint
            named = digests["code" if path in code or is_config(path) else "data"]
            name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)[-_NAME_LENGTH:]
            name = name if len(named) < _MAX_NAMES else "further files"
            named[name] = digest([named.get(name), fingerprint(path, path in code)])[:_DIGEST_LENGTH]
        return digests

    def key(self, trial: Trial, store: str) -> str:
        # Every file in the code's folder counts: a needless rerun costs less than a stale result.
        folders = filter(None, (*_own_folders(), code_folder(trial.recipe)))
        inputs = [self.inputs(trial), [self._fingerprint(folder, True) for folder in folders]]
        where = [
            store,
            trial.options.experiment,
            machine.hardware(),
            expected_versions(trial.recipe) or machine.versions(),
        ]
        given = sorted(trial.settings.given())
        pickled = (trial.recipe.pickled or "") + (trial.recipe.pickled_trainer or "")
        # The key becomes a file's name, which must not let anyone test a guess at a password.
        config = [hide_config(trial.config()), hidden_digests(trial.config())]
        parts = [config, given, trial.task, pickled, trial.recipe.goal, trial.options.save, inputs, where]
        # Without the project's absolute path, so that the project can be moved.
        here = json.dumps(os.getcwd())[1:-1]
        return digest(json.dumps(parts, sort_keys=True, default=str).replace(here, "."))


def _own_folders() -> list[Path]:
    specs = (find_spec(name) for name in ("trainperf", "trainperf.recipes"))
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def git_tags(recipe: Recipe) -> dict[str, str]:
    """The commit of the user's code, under the tag that MLflow shows."""
    folder = code_folder(recipe) or Path.cwd()

    def git(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.strip()

    try:
        dirty = bool(git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))
        return {"mlflow.source.git.commit": git("rev-parse", "HEAD"), "git.dirty": str(dirty).lower()}
    except (OSError, subprocess.SubprocessError):
        return {}
