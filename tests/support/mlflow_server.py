"""A real ``mlflow server`` on loopback, and reading back what a store holds."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil

_STARTUP_SECONDS = 240


def _start(folder, owner):
    """Starts a server under a keeper that ends it when the process ``owner`` is gone."""
    from support.ports import free_port  # the keeper runs this file without the package

    folder.mkdir(parents=True, exist_ok=True)
    port = free_port()
    with (folder / "server.log").open("wb") as log:
        keeper = subprocess.Popen(
            [sys.executable, __file__, str(owner), str(port)],
            cwd=folder,
            env={
                **os.environ,
                "PYTHONSAFEPATH": "1",  # the files beside this one must not shadow any library
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
                "MLFLOW_DISABLE_TELEMETRY": "true",
            },
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    uri, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _STARTUP_SECONDS
    while keeper.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{uri}/health", timeout=5):
            return keeper, uri
        time.sleep(0.2)
    _stop(keeper.pid)
    raise RuntimeError(f"mlflow server did not start:\n{(folder / 'server.log').read_text()}")


def _stop(keeper_pid):
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(keeper_pid, signal.SIGKILL)


@contextlib.contextmanager
def mlflow_server(folder):
    """Yields the URI of a new server that keeps its data in ``folder``."""
    keeper, uri = _start(Path(folder), os.getpid())
    try:
        yield uri
    finally:
        _stop(keeper.pid)
        keeper.wait()


def shared_server(folder, owner):
    """The URI of the server in ``folder``, started by the first caller, ended with ``owner``."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "uri").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (uri := file.read()):
            _, uri = _start(folder, owner)
            file.write(uri)
        return uri


def client(uri):
    """An MLflow client for a URI, or for the path of an SQLite store."""
    from mlflow import MlflowClient
    from sqlalchemy import URL

    if isinstance(uri, Path):
        assert uri.exists(), f"there is no store at {uri}"
        uri = URL.create("sqlite", database=str(uri)).render_as_string()
    return MlflowClient(uri)


def mlflow_runs(uri, run_dir, *, deleted=False):
    """The MLflow runs of the tracker run in ``run_dir``: the active ones, or the deleted ones."""
    from mlflow.entities import ViewType

    import tracker

    store = client(uri)
    return store.search_runs(
        [experiment.experiment_id for experiment in store.search_experiments()],
        f"tags.`tracker.run_id` = '{tracker.load(run_dir).id}'",
        ViewType.DELETED_ONLY if deleted else ViewType.ACTIVE_ONLY,
    )


def mlflow_points(uri, run_dir, *, system=False):
    """``{key: [(step, value), ...]}`` by step, repeats kept, from the run's one active copy."""
    (run,) = mlflow_runs(uri, run_dir)
    store = client(uri)
    return {
        key: sorted((m.step, m.value) for m in store.get_metric_history(run.info.run_id, key))
        for key in run.data.metrics
        if system or not key.startswith("system/")  # only a slow run has these
    }


def _keep(owner, port):
    server = subprocess.Popen(
        [
            *(sys.executable, "-m", "mlflow", "server", "--workers", "1"),
            *("--host", "127.0.0.1", "--port", port),
            *("--backend-store-uri", "sqlite:///mlflow.db", "--artifacts-destination", "artifacts"),
        ]
    )
    try:
        while server.poll() is None and owner.is_running() and owner.status() != "zombie":
            time.sleep(0.1)
    finally:
        _stop(os.getpid())


if __name__ == "__main__":
    _keep(psutil.Process(int(sys.argv[1])), sys.argv[2])
