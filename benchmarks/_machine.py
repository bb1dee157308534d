"""What the figures were measured on."""

import os
import platform
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

_OURS = ("tracker-bus", "torch", "pydantic", "tensorboardx", "mlflow")


def versions(names: Iterable[str], environment: Path | None = None) -> dict[str, str]:
    """Of those that are installed, here or in a virtual environment."""
    if environment is None:
        found = metadata.distributions()
    else:
        found = metadata.distributions(
            path=[str(p) for p in environment.glob("lib/*/site-packages")]
        )
    installed = {each.name.lower().replace("_", "-"): each.version for each in found}
    return {name: installed[name] for name in names if name in installed}


def describe(scratch: Path, peers: Mapping[str, str]) -> dict[str, str]:
    disks = [p for p in psutil.disk_partitions(all=True) if scratch.is_relative_to(p.mountpoint)]
    disk = max(disks, key=lambda p: len(p.mountpoint), default=None)
    return {
        "Processor": f"{_processor()}, {os.cpu_count()} logical cores",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "File system": disk.fstype if disk else "unknown",
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Load average at the start": f"{os.getloadavg()[0]:.2f}",
        "Packages": _listed(versions(_OURS)),
        "Peers": _listed(peers) or "none",
    }


def _listed(packages: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in packages.items())


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
