"""Python imports this file as it starts, because trainperf has put its folder on PYTHONPATH.

Every Python that a command starts reads it, also a tool's old one, so it uses no recent syntax.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PLAN = "TRAINPERF_HOOK"


class _WithoutHook:
    """Says why there is no hook, once it is clear that this Python trains: a command may start others too."""

    def __init__(self, reason: str, is_fatal: bool) -> None:
        self.reason, self.is_fatal = reason, is_fatal

    def find_spec(self, name: str, *_: object) -> None:
        if name != "torch":
            return
        if '"folder"' in os.environ.get(_PLAN, ""):  # a trial, which would train to its end
            folder = importlib.import_module("json").loads(os.environ[_PLAN])["folder"]
            open(os.path.join(folder, "hooked"), "a").close()
            sys.exit(self.reason + ".")
        if self.is_fatal or "TRAINPERF_SANDBOX" in os.environ:
            sys.exit(self.reason + ".")
        if os.environ.pop(_PLAN, None):  # so that ranks and workers do not say it again
            sys.stderr.write(self.reason + ". The command runs as it is written, without the settings.\n")


def _install_hook() -> str:
    """Returns the reason if the Python or the torch is too old for that."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return "trainperf needs Python 3.11 or later, and " + sys.executable + " is " + sys.version.split()[0]
    # By its location, so that both ends of a trial are the same version.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("trainperf", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["trainperf"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["trainperf"])
    if "TRAINPERF_SANDBOX" in os.environ:
        importlib.import_module("trainperf.sandbox.process").install()
    obstacle = importlib.import_module("trainperf._utils.versions").why_torch_is_too_old()
    if not obstacle:
        importlib.import_module("trainperf.bootstrap.plan").follow_plan()
    return obstacle or ""


def _run_hidden_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    try:
        _reason, _is_fatal = _install_hook(), False
    except Exception as error:
        _reason, _is_fatal = "trainperf cannot be imported by " + sys.executable + ": " + str(error), True
    if _reason:
        sys.meta_path.insert(0, _WithoutHook(_reason, _is_fatal))
    _run_hidden_sitecustomize()
