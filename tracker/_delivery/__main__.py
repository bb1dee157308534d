"""The follower process: feeds the sinks that were enabled by name, and never imports torch.

Its orders come on standard input, where credentials do not show in ``ps``: first the sinks, and at
the end of the run the seconds that it has left.
"""

import os
import pickle
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path

from tracker._delivery.delivery import POLL_SECONDS, Threads
from tracker._delivery.follower import read_order
from tracker._shared.plugins import build, installed
from tracker._shared.signals import STOP_SIGNALS
from tracker._shared.text import warn
from tracker.errors import TrackerError

#: After the trainer is killed: enough to deliver the tail, too short to be in the next one's way.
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
    if (order := read_order()) is None:
        return
    search_path, sinks = pickle.loads(order)
    sys.path[:] = search_path
    points, plugins = installed(), []
    for name, options in sinks:
        try:
            plugins.append(build(name, options, points))
        except TrackerError as error:
            warn(str(error))
    threads = Threads(run_dir, plugins)
    # A forked worker can keep the pipe open after the trainer has died, so watch for both.
    while not select.select([0], [], [], POLL_SECONDS)[0] and os.getppid() == trainer:
        pass
    order = read_order() if os.getppid() == trainer else None
    threads.finish(_ORPHAN_SECONDS if order is None else float(order))


if __name__ == "__main__":
    main()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)  # a sink may be stuck in a call, and the trainer is waiting
