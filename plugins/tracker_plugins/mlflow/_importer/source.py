"""Opens the tracking URI, database file or mlruns folder that the user named, without changing it."""

import dataclasses
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tracker.errors import UsageError
from tracker_plugins.mlflow._address import Address
from tracker_plugins.mlflow._store import Store, sqlite_uri


@contextmanager
def opened(source: str) -> Iterator[Store]:
    path = Path(source)
    if os.path.isdir(path) and any(path.glob("*/meta.yaml")):
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        source = path.absolute().as_uri()
    elif os.path.isdir(path):
        if not os.path.exists(path / "mlflow.db"):
            beside = path.absolute().parent / "mlflow.db"
            known = beside if os.path.isfile(beside) else "its tracking URI or mlflow.db file"
            raise UsageError(
                f"{source} holds no MLflow runs. A store with a database keeps only artifacts in "
                f"its mlruns folder; give {known}"
            )
        path /= "mlflow.db"
    local = "://" not in source and (os.path.exists(source) or path.suffix == ".db")
    address = Address.of_database(path) if local else Address.parse(source)
    if address.database is None:
        yield Store(address)
        return
    # MLflow reads a database only after migrating it to its own version: give it a copy.
    with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
        copy = Path(scratch) / "mlflow.db"
        try:
            with (
                closing(sqlite3.connect(f"{address.database.as_uri()}?mode=ro", uri=True)) as old,
                closing(sqlite3.connect(copy)) as new,
            ):
                old.execute("SELECT run_uuid FROM runs LIMIT 1").fetchall()
                old.backup(new)
        except sqlite3.Error as error:
            raise UsageError(
                f"{address.database} is not an MLflow store ({error}); give a tracking URI, an "
                "mlflow.db file or an mlruns folder"
            ) from None
        from mlflow.db import commands

        commands.main(["upgrade", sqlite_uri(copy)], standalone_mode=False)
        yield Store(dataclasses.replace(address, database=copy))
