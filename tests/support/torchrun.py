"""Real ``torchrun`` jobs on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

_TESTS = str(Path(__file__).parent.parent)


def torchrun(script, *nodes, ranks, timeout=300):
    """Runs ``ranks`` processes on each node, given as its arguments. Returns exit codes and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *(f"--nnodes={len(nodes)}", "--master-addr=127.0.0.1", f"--master-port={port}"),
    ]
    path = os.pathsep.join(filter(None, [_TESTS, os.environ.get("PYTHONPATH")]))
    agents = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", str(script), *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node, arguments in enumerate(nodes)
    ]
    try:
        output = "".join(agent.communicate(timeout=timeout)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()  # which torchrun passes on to its ranks
            agent.wait()
    return [agent.returncode for agent in agents], output
