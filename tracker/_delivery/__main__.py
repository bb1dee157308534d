"""The follower process, which feeds the named sinks and mirrors the run to its URL, if it has one.

It never imports torch. The trainer sends two messages on standard input, where credentials do not
show in ``ps``: the sinks and the URL, and at the end of the run the number of seconds left.
"""

import os
import resource
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tracker._delivery.delivery import POLL_SECONDS, DeliveryThreads
from tracker._delivery.mirror import MirrorThreads
from tracker._remote.layout import Claim
from tracker._shared import urls
from tracker._shared.plugins import build, installed
from tracker._shared.signals import STOP_SIGNALS
from tracker._shared.text import warn
from tracker.errors import TrackerError

#: How long it goes on after the trainer is killed. It must be gone before the run is resumed.
_ORPHAN_SECONDS = 3.0


def main() -> None:
    # Schedulers signal every process of a job, and the trainer's last events are still to come.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with suppress(AttributeError, OSError):
        # Linux: the same share of the CPU, but its threads do not push the trainer aside on waking.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    run_dir, trainer = Path(sys.argv[1]), int(sys.argv[2])
    pipe = Connection(os.dup(0), writable=False)
    try:
        sys.path[:], sinks, remote = pipe.recv()
    except (EOFError, OSError):
        return
    mirror = _start_mirror(run_dir, *remote) if remote else None
    points, plugins = installed(), []
    for name, options in sinks:
        try:
            plugins.append(build(name, options, points))
        except TrackerError as error:
            warn(str(error))
    threads = DeliveryThreads(run_dir, plugins)
    # A forked worker can keep the pipe open after the trainer has died, so watch for both.
    while not pipe.poll(POLL_SECONDS) and os.getppid() == trainer:
        pass
    seconds = _ORPHAN_SECONDS
    with suppress(EOFError, OSError):
        seconds = pipe.recv() if os.getppid() == trainer else seconds
    deadline = time.monotonic() + seconds
    if mirror:
        mirror.finish()
    threads.finish(seconds)
    if mirror:
        mirror.wait(deadline - time.monotonic())


def _start_mirror(
    run_dir: Path, url: urls.Url, claim: str, credentials: dict[str, tuple[str, str]]
) -> MirrorThreads:
    urls.credentials.update(credentials)
    with suppress(ValueError, OSError):  # an upload holds every shard of its checkpoint open
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return MirrorThreads(url, run_dir, Claim.model_validate_json(claim))


if __name__ == "__main__":
    main()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)  # a sink may be stuck in a call, and the trainer is waiting
