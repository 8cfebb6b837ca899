"""A lean MLflow server on loopback, and the link that opens on the comparison."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

from trainperf.errors import ConfigError, TrainperfError, did_you_mean
from trainperf.tracking import store
from trainperf.tracking.secrets import hide
from trainperf.tracking.tracker import Tracker
from trainperf.tracking.uploads import deliver_abandoned
from trainperf.tracking.view import VIEW_TAG, link

_HOST, _PORTS = "127.0.0.1", range(5000, 5100)
_START_SECONDS = 120
# The default server starts job runners that take gigabytes, and fetches a model catalogue from the internet.
_LEAN = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}


def serve(uri: str, experiment: str | None, port: int | None) -> None:
    """Print the link. Unless `uri` is a server already, run one until Ctrl-C."""
    with store.mlflow_environment():
        experiment_id = _experiment(uri, experiment)
        if store.is_server(uri):
            parts = urlsplit(uri)
            print("Open", link(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}", experiment_id))
            return
        port = _free_port(port)
        command = [sys.executable, "-P", "-m", "mlflow", "server", f"--host={_HOST}", f"--port={port}", "--workers=1"]
        # In the environment, and not among the arguments, which other users can read.
        environment = os.environ | _LEAN | {"MLFLOW_BACKEND_STORE_URI": uri}
        environment.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        # Kills the server's process group when its stdin closes, which also happens if this process is killed.
        guard = subprocess.Popen(
            ["sh", "-c", 'read _; kill -s TERM -- "-$0"', str(server.pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            if _answers(server, port):
                print("Open", link(f"http://{_HOST}:{port}", experiment_id) + "\nCtrl-C stops the server.", flush=True)
                server.wait()
            log.seek(0)
            last = hide(log.read().decode(errors="replace")).strip().splitlines()[-1:]
            raise TrainperfError(f"The MLflow server stopped: {''.join(last)}")
        finally:
            guard.communicate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _experiment(uri: str, name: str | None) -> str:
    """By default, the one with the latest run."""
    tracker = Tracker(uri, create=False)
    deliver_abandoned(tracker)
    client = tracker.client
    experiments = client.search_experiments()
    if name:
        if experiment := client.get_experiment_by_name(name):
            return experiment.experiment_id
        raise ConfigError(f"There is no experiment {name}.{did_you_mean(name, [e.name for e in experiments])}")
    ours = [experiment.experiment_id for experiment in experiments if VIEW_TAG in experiment.tags]
    latest = client.search_runs(ours, max_results=1, order_by=["attributes.start_time DESC"]) if ours else []
    if not latest:
        raise ConfigError(f"{hide(uri)} holds no runs of trainperf's. Start with `trainperf run`.")
    return latest[0].info.experiment_id


def _free_port(wanted: int | None) -> int:
    for port in _PORTS if wanted is None else [wanted]:
        with contextlib.suppress(OSError, OverflowError), socket.create_server((_HOST, port)) as probe:
            return probe.getsockname()[1]
    raise ConfigError(f"Port {wanted or _PORTS[0]} is not free. Choose another with --port.")


def _answers(server: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), contextlib.closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return True
        time.sleep(0.2)
    return False
