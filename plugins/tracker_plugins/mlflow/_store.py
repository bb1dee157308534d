"""Wraps MLflow's client, turning off its retries and sorting its errors by what to do next."""

from __future__ import annotations

import fcntl
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tracker.errors import TrackerError
from tracker.plugin import Retry, mask_text, write_atomically
from tracker_plugins.mlflow._address import Address

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ARTIFACTS = "mlflow-artifacts"
_SIGN_IN = "set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"


class StoreError(TrackerError):
    """Nothing more can be delivered until a person acts."""


class Refused(StoreError):
    """MLflow will never take this request, though it may take others."""


class Failed(Retry):
    """MLflow answered with a server error, which may pass or may be caused by this request."""


def configure(retries: int = 0) -> None:
    """Must be called before MLflow is imported, since it reads these from the environment."""
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",
        MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
        MLFLOW_DISABLE_AGENT_HINT="true",
        # Its default blocks for four minutes on a closed port.
        MLFLOW_HTTP_REQUEST_MAX_RETRIES=str(retries),
        MLFLOW_HTTP_REQUEST_TIMEOUT=os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT") or "60",
    )
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")


class Store:
    """Owns the client of one tracking store, and lends it out through ``request``."""

    def __init__(self, address: Address, *, may_create: bool = True) -> None:
        self.address = address
        self._may_create = may_create
        self._reached = False

    @property
    def artifact_root(self) -> Path | None:
        """The folder beside an SQLite file. MLflow itself would choose the working directory."""
        database = self.address.database
        return database.parent / _ARTIFACTS if database else None

    @cached_property
    def _client(self) -> MlflowClient:
        from mlflow import MlflowClient

        database = self.address.database
        if database and not database.exists():
            _create_database(database)
        uri = sqlite_uri(database) if database else self.address.uri
        if self.address.is_database:
            _require_current_schema(uri, self.address.public, self._may_create)
        return MlflowClient(uri)

    @contextmanager
    def request(self) -> Iterator[MlflowClient]:
        """Turns what MLflow raises into ``Retry``, ``Refused`` or ``StoreError``."""
        from mlflow.exceptions import MlflowException
        from requests import RequestException
        from sqlalchemy.exc import OperationalError

        earlier = sys.exception()
        try:
            yield self._client
        except (MlflowException, RequestException, OperationalError) as error:
            # It is not chained, because MLflow's messages hold the URI with its credentials.
            raise self._classify(_causes(error, earlier)) from None
        self._reached = True

    def _classify(self, causes: list[BaseException]) -> Exception:
        error, status, place = causes[0], _status(causes), f"MLflow at {self.address.public}"
        shown = causes[-1] if status is None else error
        message = mask_text(str(shown).replace(self.address.uri, self.address.public))[:400]
        if status is None:
            return Retry(f"{place} does not answer: {message}")
        if status in (408, 429, 502, 503, 504):
            return Retry(f"{place} is not available (status {status})")
        if status in (401, 403):
            return StoreError(f"{place} denied access (status {status}: {message}); {_SIGN_IN}")
        if status < 400:
            return StoreError(f"{place} sent a web page; check the address, or {_SIGN_IN}")
        # A missing run is a 404 too, but has an error code of its own.
        code = getattr(error, "error_code", None)
        if status == 404 and code in ("ENDPOINT_NOT_FOUND", "INTERNAL_ERROR"):
            if self._reached:  # a gateway answers like this while the server behind it restarts
                return Retry(f"{place} is not available (status 404)")
            return StoreError(f"{self.address.public} is no MLflow server (404); check the address")
        if status >= 500 or status == 409:
            return Failed(f"{place} failed (status {status}): {message}")
        return Refused(f"{place} refused (status {status}): {message}")


def _causes(error: BaseException | None, earlier: BaseException | None) -> list[BaseException]:
    """Lists an error and those that led to it, leaving out one that came before the request."""
    if error is None or error is earlier:
        return []
    return [error, *_causes(error.__cause__ or error.__context__, earlier)]


def _status(causes: list[BaseException]) -> int | None:
    """Returns a failure's HTTP status, or a database's equivalent. None means no answer."""
    import requests
    import urllib3
    from mlflow.exceptions import ERROR_CODE_TO_HTTP_STATUS
    from requests.exceptions import ChunkedEncodingError

    for error in causes:
        if isinstance(error, requests.ConnectionError | requests.Timeout | ChunkedEncodingError):
            return None
        # MLflow's exceptions drop the status, and its client has no hook for responses. The
        # response is still held by the calls that the exception passed through.
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            for value in frame.f_locals.values():
                if isinstance(value, requests.Response):
                    return value.status_code
                if isinstance(value, urllib3.HTTPResponse):
                    return value.status
    code = getattr(causes[0], "error_code", None)
    return ERROR_CODE_TO_HTTP_STATUS.get(code, 500) if code else None


def _require_current_schema(uri: str, shown: str, may_create: bool) -> None:
    """Refuses an older database, which MLflow would migrate in place and so break for its server."""
    from alembic.migration import MigrationContext
    from alembic.script import ScriptDirectory
    from mlflow.store import db_migrations
    from sqlalchemy import NullPool, create_engine

    with create_engine(uri, poolclass=NullPool).connect() as connection:
        revision = MigrationContext.configure(connection).get_current_revision()
    if revision is None and not may_create:
        raise StoreError(f"{shown} holds no MLflow store; check the database's name")
    if revision not in (None, ScriptDirectory(db_migrations.__path__[0]).get_current_head()):
        raise StoreError(
            f"{shown} belongs to another version of MLflow; give its server's address, "
            "install that version, or back it up and run 'mlflow db upgrade'"
        )


def sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL

    # Older MLflow makes a folder named after the escaped path, so it is escaped only if it must be.
    escaped = URL.create("sqlite", database=str(path)).render_as_string()
    return escaped if set("%?#@") & set(str(path)) else f"sqlite:///{path}"


def _create_database(path: Path) -> None:
    """Builds the store in a temporary folder, and moves it into place once it is complete.

    MLflow's migrations take seconds, and leave a file that it can never open again if they are
    killed or run by two processes at once.
    """
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
        fresh = Path(scratch) / path.name
        artifacts = (path.parent / _ARTIFACTS).as_uri()
        store = SqlAlchemyStore(sqlite_uri(fresh), artifacts)
        store.engine.dispose()
        contents = fresh.read_bytes()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(folder, fcntl.LOCK_EX)
        if not path.exists():
            write_atomically(path, contents, durable=True)
    finally:
        os.close(folder)
