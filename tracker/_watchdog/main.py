"""The watchdog's program. It gets a socket to its rank, and the files of its position and settings."""

import os
import select
import sys

#: Most runs of tests and trials are over by then, and so cost no more than an interpreter's start.
_FIRST_PAUSE = 1.0


def main() -> None:
    descriptor, given, is_alone = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "alone"
    if is_alone and select.select([0], [], [], _FIRST_PAUSE)[0]:
        return
    import json
    import socket

    settings = json.loads(os.pread(given, 2**24, 0))
    sys.path[:] = settings["path"]
    from tracker._watchdog.hub import Hub
    from tracker._watchdog.link import Link
    from tracker._watchdog.position import Position
    from tracker._watchdog.rank import Rank
    from tracker._watchdog.watcher import Peer

    rank, trainer = Rank(settings, Position(descriptor)), Link(socket.socket(fileno=0))
    try:
        watcher = (Peer if rank.number else Hub)(settings, rank, trainer)
    except ConnectionRefusedError:
        return  # rank 0 has ended its run already
    except OSError as error:
        sys.exit(f"tracker: a hang cannot be traced to rank {rank.number}: {error}")
    watcher.run()


if __name__ == "__main__":
    main()
