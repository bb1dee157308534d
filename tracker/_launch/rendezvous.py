"""How the nodes of a job meet, and how their launchers agree on what to do after a failure."""

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from tracker._launch.causes import NodeReport
from tracker._shared.network import LOOPBACK
from tracker.errors import UsageError

_DEFAULT_PORT = 29400
#: A node's ranks have ended well within this time of another node's.
_REPORT_SECONDS = 90.0
_stores: list[Any] = []


def _loopback_store(port: int) -> Any:
    """torchelastic's store would listen on every interface. It shares this one instead."""
    listener = socket.create_server((LOOPBACK, port))
    return TCPStore(
        LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        multi_tenant=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8",  # an older one's libuv server takes no open socket
    )


class _OneNode(StaticTCPRendezvous):
    """Each start gets a new store, since ranks would find the addresses of the dead in an old one."""

    def next_rendezvous(self) -> Any:
        self._store = _loopback_store(0)
        self.master_port = self._store.port
        return super().next_rendezvous()


def handler_for(nodes: int, endpoint: str) -> RendezvousHandler:
    try:
        host, port = parse_rendezvous_endpoint(endpoint, _DEFAULT_PORT)
    except ValueError as error:
        raise UsageError(f"--rdzv-endpoint is not HOST:PORT: {error}") from None
    is_local = nodes == 1 or host in ("localhost", LOOPBACK)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if is_local else ():
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    if nodes == 1:
        return _OneNode(LOOPBACK, 0, 0, 1, os.urandom(8).hex(), 60)
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # which gives each start a new store
    more: dict[str, Any] = {}
    if is_local:
        more = {"local_addr": LOOPBACK, "is_host": False}
        with suppress(OSError):  # another launcher on this machine has it
            _stores.append(_loopback_store(port))
    name = os.environ.get("PET_RDZV_ID", "tracker")
    return get_rendezvous_handler(
        RendezvousParameters("c10d", endpoint, name, nodes, nodes, **more)
    )


class Meeting:
    """One start's messages between the launchers, through the store of that start's rendezvous."""

    def __init__(self, store: Any, node: int, nodes: int) -> None:
        self._store, self._node, self._nodes = store, node, nodes
        self._keys = [f"tracker/report/{each}" for each in range(nodes)]
        self.has_reported = False

    def raise_alarm(self, kind: str) -> None:
        self._store.set(f"tracker/{kind}", "")

    def has_alarm(self, kind: str) -> bool:
        return bool(self._store.check([f"tracker/{kind}"]))

    def report(self, own: NodeReport) -> None:
        self._store.set(self._keys[self._node], own.model_dump_json())
        self.has_reported = True

    def have_all_reported(self) -> bool:
        return bool(self._store.check(self._keys))

    def reports(self) -> list[NodeReport | None]:
        _wait_for(self.have_all_reported, _REPORT_SECONDS)
        return [
            NodeReport.model_validate_json(self._store.get(key))
            if self._store.check([key])
            else None
            for key in self._keys
        ]

    def share(self, decision: str | None, listeners: int) -> str:
        """Gives every launcher the first node's decision. The store's host may exit afterwards."""
        if decision is not None:
            self._store.set("tracker/decision", decision)
        self._store.wait(["tracker/decision"], timedelta(seconds=2 * _REPORT_SECONDS))
        text: str = self._store.get("tracker/decision").decode()
        with suppress(RuntimeError):
            self._store.add("tracker/heard", 1)
            _wait_for(lambda: self._store.add("tracker/heard", 0) >= listeners, 5.0)
        return text


def _wait_for(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
