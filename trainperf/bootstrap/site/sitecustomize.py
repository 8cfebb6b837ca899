"""Python imports this file as it starts, because trainperf has put its folder on PYTHONPATH.

Every Python that a command starts reads it, also a tool's old one, so it uses no recent syntax.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _RefuseLightning:
    """Training without the hook would ignore the settings, or run a trial to its end."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def find_spec(self, name: str, *_: object) -> None:
        if name in ("lightning", "pytorch_lightning"):
            sys.exit(f"trainperf cannot be imported by {sys.executable}: {self.error}. Install it there.")


def _install_hook() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        raise ImportError("it needs Python 3.11 or later")
    # By its location, so that both ends of a trial are the same version.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("trainperf", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["trainperf"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["trainperf"])
    if "TRAINPERF_SANDBOX" in os.environ:
        importlib.import_module("trainperf.sandbox.process").install()
    importlib.import_module("trainperf.bootstrap.plan").follow_plan()


def _run_hidden_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    try:
        _install_hook()
    except Exception as error:
        sys.meta_path.insert(0, _RefuseLightning(error))
    _run_hidden_sitecustomize()
