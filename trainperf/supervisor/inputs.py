"""Which code and data a trial uses, found by reading its config and source without running it."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from trainperf.records.trial import Recipe, Trial, program_of
from trainperf.supervisor.fingerprints import python_files, read

_IMPORT = re.compile(r"^\s*(?:from|import) +(\w+)", re.MULTILINE)
_QUOTED = re.compile(r"""["']([^"'\n]{1,200})["']""")
_YAML_VALUE = re.compile(r"(?:: |- |\}/)([\w./~-]+)")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg")
_CONFIG_FOLDERS = ("conf", "config", "configs", "cfg")
_DATA_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".arrow", ".feather", ".npy", ".npz", ".h5", ".hdf5"),
    *(".mat", ".pkl", ".pickle", ".pt", ".pth", ".safetensors", ".bin", ".gz", ".zip", ".tar", ".xlsx"),
)
_INPUT_WORDS = {"data", "dataset", "root", "corpus", "image", "images", "input", "train", "val", "config", "resume"}
# What a run writes changes with every run, and so must not count.
_OUTPUT_WORDS = {
    *("out", "outdir", "output", "outputs", "result", "results", "report", "reports", "metrics", "history", "tuned"),
    *("log", "logs", "logdir", "logger", "ckpt", "ckpts", "checkpoint", "checkpoints", "runs", "multirun", "wandb"),
    *("save", "savez", "savefig", "dump", "write", "writer", "touch", "export", "cache", "tmp", "temp", "marker"),
}
_WRITES = re.compile(r"""\.to_(?:csv|json|parquet|pickle)\(|open\(.*["'][wax]b?\+?["']|default_root|dirpath""")
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/run", "/etc", "/usr/bin", "/usr/lib", "/usr/local")


def entry_of(recipe: Recipe) -> Path | None:
    """The user's script, module or package that the trial starts in."""
    place = program_of(recipe.command) if recipe.command else recipe.target.rpartition(":")[0]
    if place == "__main__":
        place = getattr(sys.modules["__main__"], "__file__", "")
    if place.endswith(".py"):
        return Path(place).resolve() if os.path.isfile(place) else None
    top = os.path.basename(place).partition(".")[0]
    module = _module(top, [os.getcwd()]) if top != "trainperf" else None
    # An installed program takes the user's code from the folder that it is run in.
    return None if module and recipe.command and _is_installed(module) else module


def code_folder(recipe: Recipe) -> Path | None:
    if entry := entry_of(recipe):
        return entry if entry.is_dir() else entry.parent
    return Path.cwd() if recipe.command else None


def find_inputs(trial: Trial) -> tuple[list[Path], list[Path]]:
    """The Python files and packages that the trial reaches, and the data and config files that it or they name."""
    code = _reached_code(trial)
    folders = list(dict.fromkeys([Path.cwd(), code_folder(trial.recipe) or Path.cwd()]))
    data = _named_by_arguments(trial)
    data += _named_in([file for unit in code for file in python_files(unit)], _QUOTED, folders)
    configs = [file for path in data if is_config(path) for file in (path.rglob("*.y*ml") if path.is_dir() else [path])]
    data += _named_in(list(map(str, configs)), _YAML_VALUE, folders)
    return code, [path for path in dict.fromkeys(data) if path not in code]


def is_config(path: Path) -> bool:
    return path.suffix in _CONFIG_SUFFIXES or path.name in _CONFIG_FOLDERS


def _reached_code(trial: Trial) -> list[Path]:
    """Imported modules, and sibling ones that are named anywhere: Hydra and LightningCLI import what configs name."""
    entry, folder = entry_of(trial.recipe), code_folder(trial.recipe)
    if folder is None:
        return []
    neighbours = {path.stem: path for path in sorted(folder.glob("*")) if path.suffix == ".py" or path.is_dir()}
    neighbours = {name: path for name, path in neighbours.items() if path.is_file() or any(path.glob("*.py"))}
    places = [str(place) for place in (folder, Path.cwd(), folder.parent, Path.cwd() / "src", folder.parent / "src")]
    places += os.environ.get("PYTHONPATH", "").split(os.pathsep)
    configs = [file for name in _CONFIG_FOLDERS for file in (folder / name).rglob("*.y*ml")]
    configs += [path for path in _named_by_arguments(trial) if path.is_file() and is_config(path)]
    settings = str([trial.recipe.command, trial.recipe.args, trial.recipe.trainer]) + "".join(
        _text(str(path)) for path in configs
    )
    waiting = [entry] if entry else list(neighbours.values())
    waiting += [neighbours[word] for word in re.findall(r"\w+", settings) if word in neighbours]
    reached: dict[Path, None] = {}
    looked_up: set[str] = set()
    while waiting:
        if (unit := waiting.pop(0)) in reached or (entry and entry != unit and unit.is_relative_to(entry)):
            continue
        reached[unit] = None
        text = "\n".join(map(_text, python_files(unit)))
        lines = [line for line in text.splitlines() if "import" in line]
        words = re.findall(r"\w+", " ".join(lines)) + [quoted.partition(".")[0] for quoted in _QUOTED.findall(text)]
        waiting += [neighbours[word] for word in words if word in neighbours]
        imported = sorted(set(_IMPORT.findall(text)) - looked_up - {"trainperf"})
        looked_up.update(imported)
        waiting += [path for name in imported if (path := _module(name, places)) and not _is_installed(path)]
    return list(reached)


def _module(name: str, places: list[str]) -> Path | None:
    """The file or the package's folder. Nothing is imported."""
    if not name.isidentifier() or name in sys.stdlib_module_names:
        return None
    with contextlib.suppress(ImportError, ValueError):
        specs = [spec for spec in (PathFinder.find_spec(name, places), find_spec(name)) if spec]
        # As in an import, a package wins over a plain folder of the same name, such as W&B's `wandb/`.
        for spec in sorted(specs, key=lambda spec: spec.origin is None):
            location = next(iter(spec.submodule_search_locations or ()), spec.origin)
            return Path(location).resolve() if location and os.path.exists(location) else None
    return None


def _is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts


def _named_by_arguments(trial: Trial) -> list[Path]:
    config, command = trial.config(), trial.recipe.command or []
    paths = [Path(config[key]).resolve() for key in ("data.root", "checkpoint") if config.get(key)]
    pairs = [(key.removeprefix("recipe."), value) for key, value in config.items() if key.startswith("recipe.args.")]
    pairs = [(key, item) for key, value in pairs for item in (value if isinstance(value, list) else [value])]
    pairs += [
        (key if key.startswith("-") and "=" not in key else "", word) for key, word in itertools.pairwise(command)
    ]
    pairs += [word.partition("=")[::2] for word in command]
    for key, value in pairs:
        if isinstance(value, str) and not _is_output(key):
            is_input = bool(_words(key) & _INPUT_WORDS)
            paths += _existing(value, [Path.cwd()], is_input) if is_input or not _is_output(Path(value).name) else []
    return paths


def _named_in(files: list[str], pattern: re.Pattern[str], folders: list[Path]) -> list[Path]:
    """The existing paths that are spelled out in these files, less those that any line seems to write to."""
    names: set[str] = set()
    outputs: set[str] = set()
    for line in (line for file in files for line in _text(file).splitlines()):
        if spelled := pattern.findall(line):
            (outputs if _is_output(line) else names).update(spelled)
    return [path for name in sorted(names - outputs) for path in _existing(name, folders, False)]


def _existing(name: str, folders: list[Path], is_input: bool) -> Iterator[Path]:
    """The paths of that name. Any string may be a path by chance, so unless `is_input` it must look like data."""
    for folder in folders if name.strip() and "\0" not in name else ():
        path = Path(os.path.realpath(folder / os.path.expanduser(name)))
        if not os.path.exists(path) or any(map(path.is_relative_to, _SYSTEM_FOLDERS)):
            continue
        if Path.cwd().is_relative_to(path):
            is_data = is_input and path == Path.cwd()
        elif os.path.isdir(path):
            is_wide = len(path.parts) < 3 or path == Path.home() or path.name.startswith(".")
            is_data = is_input or (not is_wide and os.access(path, os.R_OK) and any(path.iterdir()))
        else:
            is_data = is_input or path.suffix in _DATA_SUFFIXES + _CONFIG_SUFFIXES
        if is_data:
            yield path


def _is_output(text: str) -> bool:
    return bool(_words(text) & _OUTPUT_WORDS or _WRITES.search(text))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()))


def _text(path: str) -> str:
    """Only names are looked for in it, so a byte that is not UTF-8 does no harm."""
    return os.fsdecode(read(path))
