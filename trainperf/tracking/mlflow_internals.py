"""The private names of MLflow that trainperf uses. A test fails when one is gone."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any


def create_tables(engine: Any) -> None:
    """Build a store's schema on an engine of ours. MLflow's public way migrates the final file in place."""
    from mlflow.store.db.utils import _initialize_tables

    _initialize_tables(engine)


def move_artifacts(database: Path, experiment_id: str, old: str, new: str) -> None:
    """Point an experiment and its runs at another artifact location. MLflow's client has no call for that."""
    names = {"id": int(experiment_id), "old": old, "new": new}
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE experiments SET artifact_location = :new WHERE experiment_id = :id", names)
        connection.execute(
            "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1) "
            "WHERE experiment_id = :id AND substr(artifact_uri, 1, length(:old)) = :old",
            names,
        )
