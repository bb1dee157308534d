"""Keeping DataLoader workers alive when a scheduler signals the whole process group.

If they died, torch would raise in the middle of the step that has to finish before the checkpoint.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tracker._shared.signals import STOP_SIGNALS


@dataclass
class _Shield:
    """A ``worker_init_fn`` that blocks the stop signals, and then calls the user's own."""

    init: Callable[[int], None] | None
    trainer: int
    is_its_child: bool

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=self._exit_with_trainer, daemon=True).start()
        if self.init is not None:
            self.init(worker)

    def _exit_with_trainer(self) -> None:
        # The trainer's own SIGTERM is how torch and multiprocessing shut a worker down.
        # torch's own watch on its parent misses one that is killed while the worker starts.
        while not self.is_its_child or os.getppid() == self.trainer:
            sent = signal.sigtimedwait([signal.SIGTERM], 1.0)
            if sent and sent.si_pid == self.trainer:
                break
        os._exit(0)


@contextmanager
def shielded(loader: Any) -> Iterator[None]:
    """Workers that start in this block outlive signals from anyone but this process."""
    if not hasattr(signal, "sigtimedwait"):  # macOS
        yield
        return
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    init = loader.worker_init_fn
    loader.worker_init_fn = _Shield(init, os.getpid(), method != "forkserver")
    # The inherited mask covers their start-up. A fork server would pass it on to everyone for good.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else STOP_SIGNALS)
    try:
        yield
    finally:
        loader.worker_init_fn = init
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
