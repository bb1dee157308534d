"""MLflow's client, with its retries off and its errors sorted by what to do about them."""

from __future__ import annotations

import fcntl
import os
import re
import tempfile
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
# MLflow gives these failures one error code, and keeps the status only in the message.
_STATUS = re.compile(r"too many (\d{3}) error responses|failed with error code (\d{3})")
_NO_ANSWER = re.compile(r"API request to .* failed with (?:timeout )?exception")
_CAUSE = re.compile(r"\[(?:Errno -?\d+|SSL[^\]]*)\] ([^\"')]+)|(timed out|Connection aborted)")


class StoreError(TrackerError):
    """Nothing more can be delivered until a person acts."""


class Refused(StoreError):
    """MLflow will never take this request, though it may take others."""


class Failed(Retry):
    """MLflow is there but failed: it may recover, or this one request may always break it."""


def configure(retries: int = 0) -> None:
    """Call before importing MLflow, which takes these settings from the environment only."""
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
    """One tracking store. Its client is had only through ``request``."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._reached = False

    @property
    def artifact_root(self) -> Path | None:
        """Beside an SQLite file; MLflow's own choice would be the working directory."""
        database = self.address.database
        return database.parent / _ARTIFACTS if database else None

    @cached_property
    def _client(self) -> MlflowClient:
        from mlflow import MlflowClient

        database = self.address.database
        if database is None:
            return MlflowClient(self.address.uri)
        if not database.exists():
            _create_database(database)
        return MlflowClient(sqlite_uri(database))

    @contextmanager
    def request(self) -> Iterator[MlflowClient]:
        """Turns what MLflow raises into ``Retry``, ``Refused`` or ``StoreError``."""
        from mlflow.exceptions import MlflowException
        from requests import RequestException

        try:
            yield self._client
        except (MlflowException, RequestException) as error:
            # Not chained: MLflow's messages hold the URI with its credentials.
            raise self._sort(error) from None
        self._reached = True

    def _sort(self, error: Exception) -> Exception:
        status, place = _status(error), f"MLflow at {self.address.public}"
        message = mask_text(str(error).replace(self.address.uri, self.address.public))[:400]
        if status is None:
            cause = _CAUSE.search(str(error))
            return Retry(f"{place} does not answer: {(cause[1] or cause[2]) if cause else message}")
        if status in (408, 429, 502, 503, 504):
            return Retry(f"{place} is not available (status {status})")
        if status in (401, 403):
            return StoreError(
                f"{place} denied access ({message}); set MLFLOW_TRACKING_TOKEN, or "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
            )
        if getattr(error, "error_code", None) == "ENDPOINT_NOT_FOUND":
            if self._reached:  # as a gateway answers while the server behind it restarts
                return Retry(f"{place} is not available (status 404)")
            return StoreError(f"{self.address.public} is no MLflow server (404); check the address")
        if status >= 500 or status == 409:
            detail = "see its log" if "too many 500" in str(error) else message
            return Failed(f"{place} failed (status {status}): {detail}")
        return Refused(f"{place} refused: {message}")


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error, or its like from a database; None if nothing answered."""
    from mlflow.exceptions import ERROR_CODE_TO_HTTP_STATUS, MlflowException

    if not isinstance(error, MlflowException):
        response = getattr(error, "response", None)
        return None if response is None else int(response.status_code)
    if str(error).startswith("API request to"):
        if found := _STATUS.search(str(error)):
            return int(found[1] or found[2])
        if _NO_ANSWER.match(str(error)):
            return None
    return ERROR_CODE_TO_HTTP_STATUS.get(error.error_code, 500)


def sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path)).render_as_string()


def _create_database(path: Path) -> None:
    """Builds the store elsewhere and moves it in whole.

    MLflow's migrations take seconds, and leave a file that it can never open again if they are
    killed or run by two processes at once.
    """
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
        fresh = Path(scratch) / path.name
        artifacts = (path.parent / _ARTIFACTS).as_uri()
        store = SqlAlchemyStore(sqlite_uri(fresh), artifacts)  # type: ignore[no-untyped-call]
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
