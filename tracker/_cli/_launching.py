"""Starts the ranks of ``tracker train --nproc`` with torch's own launcher, on loopback."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partialmethod

import click

from tracker._cli._common import print_error, say
from tracker.errors import TrackerError

_LOOPBACK = "127.0.0.1"
#: This variable gives the ranks ``PID:FILE``: the launcher, and where it collects their errors.
_LAUNCHER = "_TRACKER_LAUNCHER"
#: The launcher would kill the ranks 30 seconds after a signal. The scheduler's own limit should do.
_SHUTDOWN_SECONDS = 3600
_TIMEOUT_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def launch(nproc: int, arguments: Sequence[str]) -> int:
    """Runs ``tracker ARGUMENTS`` on each rank, and returns the exit code."""
    with tempfile.NamedTemporaryFile("r", prefix="tracker-errors-") as errors:
        os.environ[_LAUNCHER] = f"{os.getpid()}:{errors.name}"
        code = _run_ranks(nproc, arguments)
        for line in dict.fromkeys(errors):
            print_error(TrackerError(json.loads(line)))
    return code


@contextmanager
def reporting_to_launcher() -> Iterator[None]:
    """Makes a rank exit with its launcher, and pass it errors so that each is printed once."""
    launcher, _, errors = os.environ.pop(_LAUNCHER, "").partition(":")
    if launcher:
        _exit_with_launcher(int(launcher))
    try:
        yield
    except TrackerError as error:
        if launcher != str(os.getppid()) or os.environ.get("TRACKER_DEBUG"):
            raise
        with open(errors, "ab", buffering=0) as file:
            file.write(f"{json.dumps(str(error))}\n".encode())
        raise click.exceptions.Exit(1) from None


def _run_ranks(nproc: int, arguments: Sequence[str]) -> int:
    import torch
    from torch.distributed import TCPStore, run  # type: ignore[attr-defined]
    from torch.distributed.elastic.multiprocessing.api import PContext, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    interface = "lo0" if sys.platform == "darwin" else "lo"
    for name, value in {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": "1",  # the launcher's own choice, without its warning
    }.items():
        os.environ.setdefault(name, value)
    if not os.environ.get("TRACKER_DEBUG"):
        logging.disable(logging.ERROR)  # the ranks say what went wrong; the launcher repeats it

    # The launcher's store would listen on every interface. It shares this one instead.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8",  # an older one's libuv server takes no open socket
    )
    flags = [
        f"--nproc-per-node={nproc}",
        f"--master-addr={_LOOPBACK}",
        f"--master-port={store.port}",
    ]
    # -P: the working folder must not shadow installed modules, as it does not for `tracker` itself.
    program = ["--no-python", sys.executable, "-P", "-m", "tracker", *arguments]
    settings = run.parse_args([*flags, *program])
    # An older torch has neither option. There `_exit_with_launcher` passes these signals on.
    if hasattr(settings, "signals_to_handle"):
        settings.signals_to_handle += ",SIGUSR1,SIGUSR2"
    if not hasattr(settings, "shutdown_timeout"):
        seconds = int(os.environ.get(_TIMEOUT_VARIABLE, _SHUTDOWN_SECONDS))
        PContext.close = partialmethod(PContext.close, timeout=seconds)  # type: ignore[method-assign,assignment]
    elif settings.shutdown_timeout is None and _TIMEOUT_VARIABLE not in os.environ:
        settings.shutdown_timeout = _SHUTDOWN_SECONDS
    try:
        run.run(settings)
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode >= 0:
            return failure.exitcode
        say(
            f"Error: rank {rank} died of {failure.signal_name()}; run this again to resume",
            err=True,
        )
        return 128 - failure.exitcode
    return 0


def _exit_with_launcher(launcher: int) -> None:
    """A rank has a session of its own, so a killed launcher would leave it holding the run."""

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="tracker-launcher", daemon=True).start()
