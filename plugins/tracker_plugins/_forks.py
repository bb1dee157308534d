"""Keeps a fork, as of a loader's workers, from catching a plugin's thread at a bad moment."""

import os
import threading

#: A thread holds this while it imports or starts a program. A child forked then would inherit
#: an import that never ends, or keep the program's pipes open for as long as it lives.
no_fork = threading.Lock()

os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)
