"""Opens the tracking URI, database file or mlruns folder that the user named, without changing it."""

import dataclasses
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from tracker.errors import UsageError
from tracker.plugin import warn
from tracker_plugins.mlflow._address import Address
from tracker_plugins.mlflow._store import Store, sqlite_uri

_RUN_FOLDERS = ("metrics", "params", "tags", "artifacts")


@contextmanager
def opened(source: str) -> Iterator[Store]:
    path = Path(url2pathname(urlsplit(source).path) if source.startswith("file:") else source)
    if os.path.isdir(path) and any(path.glob("*/meta.yaml")):
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
            _link_file_store(path.absolute(), Path(scratch))
            yield Store(Address(Path(scratch).as_uri(), path.absolute().as_uri()))
        return
    if os.path.isdir(path):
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
        yield Store(address, may_create=False)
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


def _link_file_store(source: Path, view: Path) -> None:
    """Lays out links to an mlruns folder, or to one experiment's, in the form that MLflow insists on.

    MLflow writes into a store that it opens, and skips a run that lacks an empty folder. Git and
    object stores drop those.
    """
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    own = source / "meta.yaml"
    for meta in [own] if own.is_file() else source.glob("*/meta.yaml"):
        try:
            name = str(YAML(typ="safe").load(meta.read_bytes())["experiment_id"])
        except (YAMLError, LookupError, TypeError):
            name = ""
        if not name.isalnum() or (view / name).exists():
            warn(f"left out {meta.parent}, whose meta.yaml has no experiment_id of its own")
            continue
        (view / name).mkdir()
        (view / name / meta.name).symlink_to(meta)
        for run in (each.parent for each in meta.parent.glob("*/meta.yaml")):
            (linked := view / name / run.name).mkdir()
            (linked / meta.name).symlink_to(run / meta.name)
            for folder in _RUN_FOLDERS:
                if (run / folder).is_dir():
                    (linked / folder).symlink_to(run / folder)
                else:
                    (linked / folder).mkdir()
