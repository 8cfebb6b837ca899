"""What pyproject.toml promises, and the private names of Hydra and MLflow."""

import ast
import inspect
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import trainperf

ROOT = Path(__file__).parents[1]
CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
SETUP = runpy.run_path(str(ROOT / "setup.py"))
SHIPPED = [*ROOT.glob("trainperf/**/*.py"), *ROOT.glob("recipes/**/*.py")]


def imported(file):
    """Dotted names, also of imports inside functions."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def canonical(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_every_imported_package_is_declared():
    extras = CONFIG["project"]["optional-dependencies"]
    for_users = [requirement for name, listed in extras.items() if name != "dev" for requirement in listed]
    declared = set(map(canonical, SETUP["REQUIREMENTS"] + for_users))
    providers = metadata.packages_distributions()
    missing = {}
    for file in SHIPPED:
        for package in {name.partition(".")[0] for name in imported(file)} - {*sys.stdlib_module_names, "trainperf"}:
            if not declared.intersection(map(canonical, providers.get(package, [package]))):
                missing[package] = str(file.relative_to(ROOT))
    assert missing == {}


@pytest.mark.parametrize(
    ("present", "changed"),
    [
        ({}, set()),
        ({"torch": "2.6.0", "torchvision": "0.21.0", "numpy": "2.0.1"}, set()),
        ({"torch": "2.6.0", "numpy": "1.26.4"}, {"torchvision", "numpy<2"}),
    ],
)
def test_installing_replaces_no_torch_lightning_or_numpy_1(monkeypatch, present, changed):
    assert SETUP["installed"]("torch") == metadata.version("torch") and not SETUP["installed"]("no-such-package")
    monkeypatch.setitem(SETUP["fitted_requirements"].__globals__, "installed", lambda name: present.get(name, ""))
    requirements = set(SETUP["fitted_requirements"]())
    assert requirements ^ set(SETUP["REQUIREMENTS"]) == changed
    assert {"torch", "lightning", "pytorch-lightning", "torchmetrics"} <= requirements  # without bounds


def test_the_wheel_holds_every_file_and_has_the_packages_version(tmp_path):
    source = tmp_path / "source"
    for folder in ("trainperf", "conf", "recipes"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    ours = {str(file.relative_to(source)).removeprefix("trainperf/") for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(source / f"dist/trainperf-{trainperf.__version__}-py3-none-any.whl") as wheel:
        assert {name.removeprefix("trainperf/") for name in wheel.namelist() if ".dist-info/" not in name} == ours


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("hydra._internal.utils:create_config_search_path", ["search_path_dir"]),
        ("hydra._internal.hydra:Hydra.create_main_hydra2", ["task_name", "config_search_path"]),
        ("hydra._internal.hydra:Hydra.__init__", ["config_loader"]),
        ("hydra._internal.hydra:Hydra.compose_config", ["overrides", "run_mode", "validate_sweep_overrides"]),
        ("hydra._internal.hydra:Hydra.multirun", ["task_function", "overrides", "with_log_configuration"]),
        ("hydra._internal.defaults_list:_create_defaults_tree_impl", ["root"]),
        (
            "hydra._internal.config_loader_impl:ConfigLoaderImpl._compose_config_from_defaults_list",
            ["defaults", "repo"],
        ),
        ("omegaconf.grammar_visitor:GrammarVisitor.visitInterpolation", ["ctx"]),
        ("mlflow.store.db.utils:_initialize_tables", ["engine"]),
    ],
)
def test_a_private_name_is_still_there(name, parameters):
    assert set(parameters) <= set(inspect.signature(pkgutil.resolve_name(name)).parameters)


@pytest.mark.parametrize(
    ("libraries", "home"), [(("hydra", "omegaconf"), "hydra_internals.py"), (("mlflow",), "mlflow_internals.py")]
)
def test_private_names_are_imported_in_one_file(libraries, home):
    users = {
        file.name for file in SHIPPED for name in imported(file) if name.partition(".")[0] in libraries and "._" in name
    }
    assert users == {home}
