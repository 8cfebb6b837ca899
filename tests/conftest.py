import os
import signal
import tempfile
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Two test processes share two cores, and threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import helpers
import pytest
import torch

from trainperf.records.trial import Options
from trainperf.supervisor.session import Session


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the commands that the tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def own_folders():
    """A cache of the tests' own, and a temporary folder too, since that holds the lock on the device."""
    with tempfile.TemporaryDirectory(prefix="tp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"trainperf-tests-{os.getuid()}"))
        patch.setenv("TRAINPERF_CACHE", os.path.join(folder, "cache"))
        os.mkdir(os.environ["TRAINPERF_CACHE"])
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def no_waiting_for_other_tests(monkeypatch):
    """`tune` and `diagnose` would wait for them to let go of the cores."""
    monkeypatch.setattr("trainperf.supervisor.load.LoadWatch._others_seconds", lambda _: 0.0)


@pytest.fixture(autouse=True)
def no_command_outlives_its_test():
    """One that a failed test left behind would hold the device, and every later test would wait for it."""
    yield
    while helpers.STARTED:
        helpers.STARTED.pop().kill()


@pytest.fixture(scope="session")
def untracked(own_folders, tmp_path_factory):
    """A Session without MLflow. Its fork server starts once for all tests."""
    with Session(Options(), scratch=tmp_path_factory.mktemp("trials")) as session:
        yield session


@pytest.fixture(scope="session")
def launcher(untracked):
    return untracked.launcher


@pytest.fixture
def work(launcher):
    """Run a trial in real processes, without MLflow, and return its Result."""

    def run(trial):
        job = launcher.start(trial, Path(tempfile.mkdtemp(dir=launcher.scratch)))
        while not job.ended:
            launcher.wait(1)
        result = job.outcome()
        result.folder = str(job.folder)
        return result

    return run
