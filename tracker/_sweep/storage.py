"""Where a study is kept: a journal in the sweep's folder, or a database."""

import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy.exc import SQLAlchemyError

from tracker._shared.files import FileLock
from tracker._shared.secrets import mask_text
from tracker._shared.text import describe, warn
from tracker.errors import UsageError

JOURNAL = "study.log"
DATABASE_ERRORS = (SQLAlchemyError, optuna.exceptions.StorageInternalError)


class _JournalLock:
    """Optuna's own lock is a file that a killed process leaves behind. This one ends with it.

    It owns the length of the journal that is known to be whole. Optuna would append to a torn
    record, and could never read the file again.
    """

    def __init__(self, folder: Path) -> None:
        self._lock, self._journal = FileLock(folder / ".locks" / "journal"), folder / JOURNAL
        self._whole = 0

    def acquire(self) -> bool:
        self._lock.acquire(math.inf)
        try:
            self._cut_torn_record()
        except BaseException:
            self.release()
            raise
        return True

    def _cut_torn_record(self) -> None:
        with self._journal.open("r+b") as file:
            file.seek(self._whole)
            while line := file.readline():
                if not _is_record(line):
                    if file.read(1):
                        copy = shutil.copy(self._journal, f"{self._journal}.damaged")
                        warn(f"{copy} is damaged in the middle; the trials from there on run again")
                    os.ftruncate(file.fileno(), self._whole)
                    return
                self._whole += len(line)

    def release(self) -> None:
        self._lock.release()


def _is_record(line: bytes) -> bool:
    try:
        return line.endswith(b"\n") and isinstance(json.loads(line), dict)
    except ValueError:
        return False


def cause_of(error: BaseException) -> str:
    return mask_text(describe(error.__cause__ or error).partition("\n")[0])


def storage_of(folder: Path, url: str | None) -> Any:
    if url:
        try:
            # A server or a firewall may drop the connection while a trial runs.
            return optuna.storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
        except (*DATABASE_ERRORS, ImportError, ValueError) as error:
            raise UsageError(
                f"cannot open the sweep's storage ({cause_of(error)}); check that it is a URL such "
                "as postgresql://host/name, that its driver is installed and its server is up"
            ) from None
    lock: Any = _JournalLock(folder)
    backend = JournalFileBackend(str(folder / JOURNAL), lock)
    lock.acquire()  # which mends the journal before it is read
    lock.release()
    return JournalStorage(backend)
