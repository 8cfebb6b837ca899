"""The private names of MLflow that trainperf uses. They have no other home, and a test fails when one is gone."""

from typing import Any


def create_tables(engine: Any) -> None:
    """Build a store's schema on an engine of ours. MLflow's public way migrates the final file in place."""
    from mlflow.store.db.utils import _initialize_tables

    _initialize_tables(engine)
