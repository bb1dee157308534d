"""Choosing the network interface on which the ranks reach each other.

gloo listens on the address that the host's name resolves to. On stock Debian and Ubuntu that is a
loopback address, which other nodes cannot reach although NCCL works there.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address

LOOPBACK = "127.0.0.1"
_VARIABLE = "GLOO_SOCKET_IFNAME"


def routable_address(host: str) -> str:
    """Returns the host's address as this node resolves it, or "" if that is loopback or unknown."""
    with suppress(OSError, ValueError):
        if host and not ip_address(address := socket.gethostbyname(host)).is_loopback:
            return address
    return ""


def own_address(towards: str) -> str:
    """Returns this node's address on the way to another, or loopback if there is no other."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        if towards:
            probe.connect((towards, 9))  # this only looks the route up, and sends nothing
            return str(probe.getsockname()[0])
    return LOOPBACK


def interface_towards(address: str) -> str | None:
    import psutil

    own = own_address(address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            return name
    return None


@contextmanager
def reachable_interface(master_addresses: Sequence[str]) -> Iterator[None]:
    """Has gloo use the route to the master node, which each rank has given its address for."""
    master = next(filter(None, master_addresses), "")
    needed = master and _VARIABLE not in os.environ and not routable_address(socket.gethostname())
    if interface := needed and interface_towards(master):
        os.environ[_VARIABLE] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ[_VARIABLE]
