"""Real ``torchrun`` jobs on loopback."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from support.ports import free_port

_TESTS = str(Path(__file__).parent.parent)


def torchrun(script, *nodes, ranks, timeout=300):
    """Runs ``ranks`` processes on each node, given as its arguments. Returns exit codes and output."""
    launcher = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *(f"--nnodes={len(nodes)}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"),
    ]
    path = os.pathsep.join(filter(None, [_TESTS, os.environ.get("PYTHONPATH")]))
    # A pipe would block one node once it was full, while another is waited for.
    with tempfile.TemporaryFile("a+") as output:
        agents = [
            subprocess.Popen(
                [*launcher, f"--node-rank={node}", str(script), *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": path},
                stdout=output,
                stderr=output,
            )
            for node, arguments in enumerate(nodes)
        ]
        try:
            with suppress(subprocess.TimeoutExpired):
                for agent in agents:
                    agent.wait(timeout)
            codes = [agent.poll() for agent in agents]
        finally:
            for agent in agents:
                agent.terminate()  # which torchrun passes on to its ranks
                agent.wait()
        output.seek(0)
        text = output.read()
    assert None not in codes, f"a node did not end within {timeout} s: {codes}\n{text}"
    return codes, text
