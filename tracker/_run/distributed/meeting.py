"""How the ranks find each other, through the job's store."""

import itertools
import os
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from tracker._shared.network import reachable_interface, routable_address
from tracker._shared.text import warn
from tracker.errors import RankError

#: Every send and receive has a timeout of its own, so this one covers only the connecting.
_CONNECT_TIMEOUT = timedelta(seconds=120)
_NOTICE_SECONDS = 30.0
_group_numbers = itertools.count()
_stores: list[Any] = []


def make_group(timeout: float) -> tuple[Any, str]:
    """Returns a gloo group of our own, and the master node's address if there are several nodes."""
    store, rank, size = _store(timeout)
    store = dist.PrefixStore(f"tracker/{next(_group_numbers)}", store)  # type: ignore[attr-defined]
    store = meet(store, rank, size, timeout)
    addresses = [store.get(f"here/{each}").decode() for each in range(size)]
    try:
        with reachable_interface(addresses):
            group = dist.ProcessGroupGloo(store, rank, size, _CONNECT_TIMEOUT)
    except RuntimeError as error:
        raise RankError(
            f"rank {rank} could not connect to the other ranks; set GLOO_SOCKET_IFNAME to "
            f"the network interface that joins the nodes, such as eth0 ({error})"
        ) from error
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    return group, "" if is_one_node else next(filter(None, addresses), "")


def _store(timeout: float) -> tuple[Any, int, int]:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    if not _stores:  # it is never closed: rank 0 may be hosting it, and a later run needs it again
        _stores.append(next(rendezvous("env://", timeout=timedelta(seconds=timeout))))
    found: tuple[Any, int, int] = _stores[0]
    return found


def meet(store: Any, rank: int, size: int, timeout: float) -> Any:
    """Waits for all ranks, and returns a part of the store that only they have used.

    torchrun's store outlives a restart, and its nodes count restarts differently. So each rank
    leaves a random word, and rank 0 answers each word that it finds with its own, which is the prefix.
    """
    word, began, noticed = os.urandom(8).hex(), time.monotonic(), False
    store.set(f"word/{rank}", word)
    fresh, absent = None, list(range(size))
    while True:
        if rank == 0:
            for key in (f"word/{each}" for each in absent):
                if store.check([key]):
                    store.set(f"answer/{store.get(key).decode()}", word)
        if fresh is None and store.check([f"answer/{word}"]):
            fresh = dist.PrefixStore(store.get(f"answer/{word}").decode(), store)  # type: ignore[attr-defined]
            fresh.set(f"here/{rank}", routable_address(os.environ.get("MASTER_ADDR", "")))
        if fresh is not None and fresh.check([f"here/{each}" for each in absent]):
            return fresh
        waited = time.monotonic() - began
        is_late = waited > timeout or (waited > _NOTICE_SECONDS and not noticed)
        if fresh is not None and (rank == 0 or is_late):
            absent = [each for each in absent if not fresh.check([f"here/{each}"])]
            if not absent:
                return fresh
        if is_late:
            names = "0" if fresh is None else ", ".join(map(str, absent))
            message = (
                f"rank {names} has not called tracker.start in {waited:.0f} s; "
                "call it on every rank, or pass distributed=False where only one tracks"
            )
            if waited > timeout:
                raise RankError(message)
            warn(message)
            noticed = True
        time.sleep(min(0.5, 0.01 + waited / 20))
