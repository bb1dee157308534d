"""Feeds a sink by hand, to put flushes, crashes and a full disk exactly where a test wants them."""

import errno
import json
import os
from contextlib import contextmanager
from unittest import mock

from tracker.plugin import SinkContext


def opened(sink, folder, state=None):
    """The sink, opened as the follower would: at the start, or from a state that it gave."""
    folder.mkdir(parents=True, exist_ok=True)
    if state is not None:
        sink.load_state_dict(state)
    sink.wants_all_again = sink.on_open(SinkContext(folder, "id", 1, from_start=state is None))
    return sink


def flushed(sink, events):
    """Deliver and flush. Returns the state, as it would come back from strict JSON."""
    sink.on_events(list(events))
    sink.on_flush()
    return json.loads(json.dumps(sink.state_dict(), allow_nan=False))


@contextmanager
def full_disk():
    """Data reaches the file, but syncing it finds no space, as on a network file system."""
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        yield
