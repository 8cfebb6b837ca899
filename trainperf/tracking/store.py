"""Open an MLflow store. It is safe alongside other commands, and fails fast when a server is down."""

import contextlib
import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from filelock import FileLock

from trainperf._utils.files import expanded, writing
from trainperf.errors import ConfigError, TrainperfError
from trainperf.tracking.mlflow_internals import create_tables, move_artifacts
from trainperf.tracking.secrets import hide, secrets_in

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SQLITE = "sqlite:///"
_PING_SECONDS = 4
_LOGIN = re.compile(r"(?<=://)[^/]*@")
_ARTIFACTS = "mlartifacts"
_OUR_EXPERIMENT = {"mlflow.experimentKind": "custom_model_development"}
# MLflow's own defaults retry for four minutes, and report usage over the network.
QUIET_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
}


def resolve_uri(given: str | None) -> str:
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db"
    if uri.endswith((".db", ".sqlite")) and "://" not in uri:
        uri = _SQLITE + uri
    path = sqlite_path(uri)
    return _SQLITE + str(path).replace("%", "%25").replace("?", "%3F") if path else uri


def sqlite_path(uri: str) -> Path | None:
    path = expanded(unquote(uri.removeprefix(_SQLITE)))
    return Path(os.path.realpath(path)) if uri.startswith(_SQLITE) else None


def is_same_store(earlier: str, uri: str) -> bool:
    """Ignores logins. A database that is gone from its earlier path is assumed to have moved with the project."""
    before, now = sqlite_path(earlier), sqlite_path(uri)
    if before and now:
        return before == now or (before.name == now.name and not before.exists())
    return _LOGIN.sub("", earlier) == _LOGIN.sub("", uri)


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


@contextlib.contextmanager
def mlflow_environment() -> Iterator[None]:
    """Set QUIET_ENVIRONMENT for one command only, since the calling program may use MLflow too."""
    added = [name for name in QUIET_ENVIRONMENT if name not in os.environ]
    os.environ.update({name: QUIET_ENVIRONMENT[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def describe(error: BaseException, uri: str) -> str:
    text = " ".join(str(getattr(error, "orig", None) or error).split())
    if "Max retries exceeded" in text or "timeout" in text.lower():
        text = "it does not answer"
    elif "disk I/O error" in text or "disk is full" in text:
        text = "it cannot be written, so the disk is probably full or a quota is used up"
    return hide(text, secrets_in({"uri": uri}))[:300]


def connect(uri: str, create: bool = True) -> "MlflowClient":
    path = sqlite_path(uri)
    if path and not create and not path.exists():
        raise ConfigError(
            f"There are no runs yet: {path} does not exist. Run `trainperf run` here, or give tracking_uri."
        )
    if is_server(uri):
        _ping(uri)
    import mlflow

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # It logs a traceback for each database error, such as a full disk, and then raises the error that we report.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    with refusing_on_error(uri):
        if path and not path.exists():
            _create_sqlite(path)
        # The first client of a new store adds MLflow's default experiment.
        with FileLock(f"{path}.lock") if path and create else contextlib.nullcontext():
            client = mlflow.MlflowClient(uri)
            client.search_experiments(max_results=1)
            if path:
                _follow_move(client, path)
    return client


@contextlib.contextmanager
def refusing_on_error(uri: str) -> Iterator[None]:
    """For a command's first requests. A store that fails these is refused before any training."""
    try:
        yield
    except TrainperfError:
        raise
    except Exception as error:
        raise ConfigError(f"Cannot use the tracking store {hide(uri)}: {describe(error, uri)}") from None


def _follow_move(client: "MlflowClient", database: Path) -> None:
    """Update the artifact location, an absolute path, after the project was moved or copied."""
    from mlflow.entities import ViewType

    here = database.parent / _ARTIFACTS
    for experiment in client.search_experiments(ViewType.ALL):
        location = experiment.artifact_location
        is_ours = experiment.tags.items() >= _OUR_EXPERIMENT.items() and location.endswith(f"/{_ARTIFACTS}")
        if not is_ours or not location.startswith("file:///") or location == here.as_uri():
            continue
        # If only the database was moved, the old location is still right.
        if here.exists() or not os.path.exists(unquote(location.removeprefix("file://"))):
            with contextlib.suppress(sqlite3.OperationalError):  # a read-only store can still be compared
                move_artifacts(database, experiment.experiment_id, location, here.as_uri())


def _ping(uri: str) -> None:
    """Fail before MLflow's slow import. Any reply will do: MLflow itself handles certificates and logins."""
    import requests

    try:
        requests.get(f"{uri.rstrip('/')}/health", timeout=(_PING_SECONDS / 2, _PING_SECONDS), allow_redirects=False)
    except requests.exceptions.SSLError:
        pass
    except requests.RequestException:
        raise ConfigError(
            f"The tracking server {hide(uri)} does not answer. Start it, or unset tracking_uri and "
            "MLFLOW_TRACKING_URI to log to ./mlflow.db."
        ) from None


def _create_sqlite(path: Path) -> None:
    """Build it under another name, then rename it: a concurrent or killed migration leaves a file unusable."""
    import sqlalchemy

    with writing(path, "Run from a folder that can be written, or set tracking_uri."):
        path.parent.mkdir(parents=True, exist_ok=True)
        Path(f"{path}.lock").touch()  # filelock would try for ever in a folder that takes no files
        with FileLock(f"{path}.lock"):
            if path.exists():
                return
            partial = path.with_name(f"{path.name}.partial")
            _remove_database(partial)
            engine = sqlalchemy.create_engine(sqlalchemy.URL.create("sqlite", database=str(partial)))
            sqlalchemy.event.listen(
                engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous=OFF")
            )
            try:
                create_tables(engine)
                engine.dispose()
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                _remove_database(partial)


def _remove_database(path: Path) -> None:
    for suffix in ("", "-journal"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def experiment_id(client: "MlflowClient", name: str, uri: str) -> str:
    experiment: Any = client.get_experiment_by_name(name)
    if experiment is None:
        path = sqlite_path(uri)
        # Next to the database. MLflow's default is the first command's working directory.
        location = (path.parent / _ARTIFACTS).as_uri() if path else None
        try:
            return client.create_experiment(name, location, _OUR_EXPERIMENT)
        except Exception:  # another command may have made it meanwhile
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise ConfigError(
            f"The experiment {name} was deleted in MLflow. Restore it, or set experiment to another name."
        )
    return experiment.experiment_id
