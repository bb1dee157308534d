"""Finds the rank that the others wait for.

DDP makes all ranks' steps equally long, so each rank times how long it waits: from its last gradient
to its optimizer's step. The rank that waits least holds the others up.
"""

import socket
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tracker.plugin import Progress

#: A rank is a straggler if it costs the job this share of its time, over at least this many steps.
_LEAST_SHARE, _LEAST_STEPS, _LEAST_SECONDS = 0.1, 10, 0.5


class Times(NamedTuple):
    """One rank's training steps since its previous report."""

    host: str
    steps: int
    seconds: float
    data_seconds: float
    waiting_seconds: float


class Stopwatch:
    """Owns this rank's sums, and its hooks on an attached optimizer and on one of its parameters."""

    def __init__(self) -> None:
        self._steps, self._seconds, self._data_seconds = 0, 0.0, 0.0
        self._waits: list[tuple[Any, Any]] = []
        self._gradient_at: Any = None
        self._hooks: list[Any] | None = None
        self._is_on_cuda = False

    def add(self, progress: Progress, attached: Mapping[str, Any]) -> None:
        if self._hooks is None:
            self._hook_into(attached)
        elif progress.steps > progress.skipped + 1:  # a pass's first step starts the loader
            self._steps += 1
            self._seconds += progress.step_seconds
            self._data_seconds += progress.step_data_seconds
        elif self._waits:
            self._waits.pop()

    def _hook_into(self, attached: Mapping[str, Any]) -> None:
        import torch

        self._hooks = []
        for optimizer in attached.values():
            if isinstance(optimizer, torch.optim.Optimizer):
                groups = optimizer.param_groups
                for first in [p for group in groups for p in group["params"] if p.requires_grad][
                    :1
                ]:
                    self._is_on_cuda = first.is_cuda
                    self._hooks.append(first.register_post_accumulate_grad_hook(self._on_gradient))
                    self._hooks.append(optimizer.register_step_pre_hook(self._on_update))
                return

    def _now(self) -> Any:
        """On a GPU it is a marker in the stream, which is read only once the device has passed it."""
        if not self._is_on_cuda:
            return time.perf_counter()
        import torch

        with suppress(RuntimeError):
            if not torch.cuda.is_current_stream_capturing():
                (marker := torch.cuda.Event(enable_timing=True)).record()
                return marker
        return None

    def _on_gradient(self, _: object) -> None:
        self._gradient_at = self._now()

    def _on_update(self, *_: object) -> None:
        if self._gradient_at is not None and (now := self._now()) is not None:
            self._waits.append((self._gradient_at, now))
        self._gradient_at = None

    def take(self) -> Times:
        if self._is_on_cuda:
            waits = [a.elapsed_time(b) / 1000 for a, b in self._waits if b.query()]
        else:
            waits = [b - a for a, b in self._waits]
        waiting = statistics.fmean(waits) * min(len(self._waits), self._steps) if waits else 0.0
        times = Times(socket.gethostname(), self._steps, self._seconds, self._data_seconds, waiting)
        self._steps, self._seconds, self._data_seconds, self._waits = 0, 0.0, 0.0, []
        return times

    def close(self) -> None:
        for hook in self._hooks or ():
            hook.remove()


class Stragglers:
    """Owns each rank's sums over the current period, and the straggler that was named last."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._sums: dict[int, Times] = {}
        self._named: int | None = None

    def add(self, reports: Sequence[tuple[int, Times]], *, ending: bool) -> tuple[int, str] | None:
        for rank, times in reports:
            before = self._sums.get(rank, Times("", 0, 0.0, 0.0, 0.0))
            added = (a + b for a, b in zip(before[1:], times[1:], strict=True))
            self._sums[rank] = Times._make([times.host, *added])
        sums = {rank: each for rank, each in self._sums.items() if each.steps >= _LEAST_STEPS}
        if len(sums) < 2 or (max(e.seconds for e in sums.values()) < self._period and not ending):
            return None
        self._sums = {}
        own = {rank: (e.seconds - e.waiting_seconds) / e.steps for rank, e in sums.items()}
        data = {rank: each.data_seconds / each.steps for rank, each in sums.items()}
        (excess, rank), (data_excess, data_rank) = _slowest(own), _slowest(data)
        is_data = data_excess > excess / 2 and (data_rank == rank or data_excess > excess)
        excess, rank = (max(excess, data_excess), data_rank) if is_data else (excess, rank)
        share = excess * sums[rank].steps / sums[rank].seconds
        is_late = share >= _LEAST_SHARE and excess * sums[rank].steps >= _LEAST_SECONDS
        before_named, self._named = self._named, rank if is_late else None
        if not is_late or rank == before_named:
            return None
        return rank, (
            f"rank {rank} on {sums[rank].host} is a straggler: it takes {excess * 1000:,.0f} ms more "
            f"for {'the data of ' * is_data}a step than the others, which costs the job "
            f"{share:.0%} of its training time"
        )


def _slowest(seconds: Mapping[int, float]) -> tuple[float, int]:
    rank = max(seconds, key=seconds.__getitem__)
    return seconds[rank] - statistics.median(v for k, v in seconds.items() if k != rank), rank
