"""A real SLURM cluster on loopback: munged, slurmctld, and a slurmd for each node."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from support.ports import free_port

NODES = ("n1", "n2")
_PATH = os.environ["PATH"] + ":/usr/sbin"
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=15
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=n1,n2 Default=YES PreemptMode=OFF
PartitionName=low Nodes=spot PriorityTier=1
PartitionName=high Nodes=spot PriorityTier=2 PreemptMode=OFF
"""


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def until(condition, timeout=180):
    """Asks seldom, since each question to SLURM is a process."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, slurm("scontrol", "show", "jobs")
        time.sleep(0.5)
    return result


@contextlib.contextmanager
def cluster():
    """SLURM's commands reach it inside the block. The partition ``high`` pre-empts ``low``."""
    if os.geteuid() or not all(
        shutil.which(n, path=_PATH) for n in ("slurmctld", "slurmd", "srun")
    ):
        give_up = pytest.fail if os.environ.get("TRACKER_TESTS_NEED_SLURM") else pytest.skip
        give_up("needs root, and the packages slurmctld, slurmd, slurm-client and munge")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        folder.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        nodes = "\n".join(
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs={cpus}"
            for name, cpus in [*((name, 16) for name in NODES), ("spot", 1)]
        )
        config = _CONFIG.format(host=host, port=free_port(), folder=folder, nodes=nodes)
        (folder / "slurm.conf").write_text(config)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(
            "SLURM_CONF", str(folder / "slurm.conf")
        )
        log = stack.enter_context(open(folder / "daemons.log", "w"))

        def start(name, *arguments):
            command = [shutil.which(name, path=_PATH), *arguments]
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "-F", "-f", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        until((folder / "munge").exists)
        start("slurmctld", "-D", "-c")
        for name in (*NODES, "spot"):
            start("slurmd", "-D", "-N", name)
        until(lambda: slurm("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield
        finally:
            slurm("scancel", "--user=root", "--signal=KILL")
            until(lambda: not slurm("squeue", "--noheader"))
