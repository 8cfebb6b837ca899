"""Lightning's private names are used in one file, and each of them still exists."""

import ast
import functools
import importlib
import re
from pathlib import Path

import lightning
import pytest
from packaging.version import Version

import trainperf
from trainperf.integrations.lightning import lightning_internals


def private_names(path):
    """Attributes of other objects, and names that are spelled as text."""
    nodes = list(ast.walk(ast.parse(Path(path).read_text())))
    names = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) != "self"}
    names |= {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    return {name for name in names if re.fullmatch(r"_[a-z]\w*", name)}


@functools.cache
def defined_in(package):
    """Every method and attribute that the package defines."""
    folder = Path(importlib.import_module(package).__file__).parent
    parts = ("trainer", "loops", "strategies", "core", "utilities", "loggers", "callbacks", "plugins", "profilers")
    source = "".join(path.read_text() for part in parts for path in (folder / part).rglob("*.py"))
    return {name for pair in re.findall(r"def (_\w+)\(|\.(_\w+)(?::[^=\n]+)? = ", source) for name in pair}


@pytest.mark.parametrize("name", sorted(private_names(lightning_internals.__file__)))
def test_the_name_exists(name):
    if name in ("_resuming_from_checkpoint", "_val_check_time_interval") and Version(lightning.__version__) < Version(
        "2.6"
    ):
        pytest.skip("it came with a later Lightning, and nothing depends on its being there")
    assert all(name in defined_in(package) for package in lightning_internals.PACKAGES)


def test_no_other_file_uses_them():
    paths = [path for path in Path(trainperf.__file__).parent.rglob("*.py") if "_internals" not in str(path)]
    ours = defined_in("lightning.pytorch")

    def reached(path):
        nodes = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute))
        return {node.attr for node in nodes if getattr(node.value, "id", None) != "self"} & ours

    assert {path.name: names for path in paths if (names := {n for n in reached(path) if n[1] != "_"})} == {}
