"""What makes two trials the same: their config, code, data and machine."""

import hashlib
import itertools
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from trainperf import machine
from trainperf.files import digest
from trainperf.trial import Recipe, Trial, program_of

_MAX_CODE_FILES = 5000
# Other arguments that are paths may be outputs, which change with every run.
_DATA_KEY = re.compile(r"^data\.root$|^checkpoint$|^recipe\.args\..*(data|root|corpus|image|input|train|val)", re.I)
_DATA_ARGUMENT = re.compile(r"^-c$|^(?!.*(out|log|save|cache|default_root)).*(data|corpus|image|input|config)", re.I)
_NOT_CODE = ("node_modules", "site-packages", "trainperf-runs", "mlartifacts", "__pycache__")


def trial_key(trial: Trial, store: str, fingerprint: Callable[[Path, bool], str]) -> str:
    """`fingerprint` is `folder_digest`, cached for as long as a command runs."""
    config = trial.config()
    code = [fingerprint(folder, True) for folder in (*_own_folders(), *_code_folders(trial.recipe))]
    named = [value for key, value in config.items() if _DATA_KEY.search(key)]
    named += _data_arguments(trial.recipe.command or [])
    paths = [Path(value) for value in named if isinstance(value, str) and value and os.path.exists(value)]
    # A folder that the run writes to, or that holds the results, is not its data.
    data = [fingerprint(path.resolve(), False) for path in paths if not Path.cwd().is_relative_to(path.resolve())]
    where = [store, trial.options.experiment, machine.hardware(), machine.versions()]
    given = sorted(trial.settings.given())
    pickled = (trial.recipe.pickled or "") + (trial.recipe.pickled_trainer or "")
    return digest([config, given, trial.task, pickled, trial.recipe.goal, trial.options.save, code, data, where])


def _data_arguments(command: list[str]) -> list[str]:
    """The values of a command's arguments that may name its data or its config."""
    pairs = [*itertools.pairwise(command), *(word.partition("=")[::2] for word in command)]
    return [value for key, value in pairs if not key.endswith(".py") and _DATA_ARGUMENT.search(key)]


def folder_digest(root: Path, code: bool) -> str:
    """Python files by their content, which a fresh clone keeps; data by names, sizes and times."""
    total = hashlib.sha256()
    for count, path in enumerate(_files(root, code)):
        if code and count > _MAX_CODE_FILES:
            break
        try:
            stat = os.stat(path)
            content = Path(path).read_bytes() if code else f"{stat.st_size} {stat.st_mtime_ns}".encode()
        except OSError:
            continue
        total.update(os.fsencode(path.removeprefix(str(root))) + content)
    return total.hexdigest()


def _files(root: Path, code: bool) -> Iterator[str]:
    if root.is_file():
        yield str(root)
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=not code):
        # Below the top, a folder with files but no Python in it is data, and may be huge.
        barren = code and folder != str(root) and names and not any(name.endswith(".py") for name in names)
        if os.path.realpath(folder) in seen or "pyvenv.cfg" in names or (barren and len(names) > 100):
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in _NOT_CODE)
        yield from (os.path.join(folder, name) for name in sorted(names) if not code or name.endswith(".py"))


def _own_folders() -> list[Path]:
    specs = (find_spec(name) for name in ("trainperf", "trainperf.recipes"))
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def _code_folders(recipe: Recipe) -> list[Path]:
    if recipe.command:
        script = Path(program_of(recipe.command))
        return [script.resolve().parent if script.suffix == ".py" and script.is_file() else Path.cwd()]
    place = recipe.target.rpartition(":")[0]
    if place.endswith(".py"):
        return [Path(place).parent]
    top = place.partition(".")[0]
    if top in ("trainperf", "__main__"):
        return []
    spec = PathFinder.find_spec(top, [os.getcwd()]) or (find_spec(top) if not recipe.pickled else None)
    if spec is None:
        return []
    return [Path(spec.origin).parent] if spec.origin else [Path(p) for p in spec.submodule_search_locations or ()]


def git_tags(recipe: Recipe) -> dict[str, str]:
    """The commit of the user's code, under the tag that MLflow shows."""
    folder = next(iter(_code_folders(recipe)), Path.cwd())

    def git(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.strip()

    try:
        dirty = bool(git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))
        return {"mlflow.source.git.commit": git("rev-parse", "HEAD"), "git.dirty": str(dirty).lower()}
    except (OSError, subprocess.SubprocessError):
        return {}
