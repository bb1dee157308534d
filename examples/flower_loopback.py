"""Runs a federated config on a real Flower deployment on this machine: one link and two nodes.

    python examples/flower_loopback.py [CONFIG.yaml] [KEY=VALUE ...]

Everything listens on 127.0.0.1, without TLS. For real hosts see docs/flower.md.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import tracker

HOST = "127.0.0.1"


@contextmanager
def deployment(home: Path, node_configs: Sequence[str]) -> Iterator[dict[str, str]]:
    """Starts a SuperLink and a SuperNode per node config. Yields the environment for ``flwr run``."""
    link, *ports = free_ports(1 + len(node_configs))
    home.mkdir(parents=True, exist_ok=True)
    # Flower's own default file would also name its hosted service.
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "loopback"\n\n'
        f'[superlink.loopback]\naddress = "{HOST}:{link}"\ninsecure = true\n'
    )
    env = os.environ | {
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPERGRID_API_URL": f"http://{HOST}:{link}/none",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
        "UV_OFFLINE": "1",
        "NO_PROXY": HOST,
        # Flower starts its helpers by name.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
    }
    with ExitStack() as running:

        def start(program: str, port: int, *flags: str) -> subprocess.Popen[bytes]:
            command = [program, "--insecure", "--host", HOST, "--port", str(port), *flags]
            with (home / f"{program}-{port}.log").open("wb") as log:
                process = subprocess.Popen(
                    command,
                    # Each unpacks the app into its own folder, as separate hosts would.
                    env=env | {"FLWR_HOME": str(home / str(port))},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            running.callback(stop, process)
            return process

        superlink = start("flower-superlink", link, "--disable-runtime-dependency-installation")
        while not listening(link):
            if superlink.poll() is not None:
                log = (home / f"flower-superlink-{link}.log").read_text()
                raise RuntimeError(f"the SuperLink did not start:\n{log}")
            time.sleep(0.2)
        for port, config in zip(ports, node_configs, strict=True):
            start("flower-supernode", port, f"--superlink={HOST}:{link}", f"--node-config={config}")
        yield env


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends the process and the helpers that it started."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(10)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main(arguments: list[str]) -> int:
    config = Path(__file__).with_name("federated.yaml")
    if arguments and "=" not in arguments[0]:
        config = Path(arguments.pop(0))
    run_dir = Path("runs", time.strftime("flower-%Y%m%d-%H%M%S")).absolute()
    # A Flower round takes 10 to 60 seconds however small the model is, so two make the point.
    defaults = ["federated.clients=2", "federated.rounds=2"]
    with tempfile.TemporaryDirectory() as scratch:
        app = str(Path(scratch, "app"))
        write = [sys.executable, "-m", "tracker", "flower", str(config), "--out", app]
        if code := subprocess.call([*write, *defaults, *arguments, f"run={run_dir}"]):
            return code
        with deployment(Path(scratch, "flower"), ["client=0", "client=1"]) as env:
            subprocess.run(["flwr", "run", app, "loopback", "--stream"], env=env, check=True)
    status = tracker.load(run_dir).status
    print(f"The run is {status}. See it with: tracker show {run_dir}")
    return 0 if status == "finished" else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
