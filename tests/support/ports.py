"""Ports for the servers and jobs that tests start."""

import random
import socket
from contextlib import suppress

#: The system hands out none of these by itself. One that it had handed out to a probe could go to
#: any socket of another test, in the seconds that a server takes to start.
_PORTS = range(10_000, 32_768)


def free_port():
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")
