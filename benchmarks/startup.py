"""What tracker adds to the start of a script, and how quickly its command answers."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

# A bare interpreter: the measuring process has imported much of the standard library already.
_TIMED = """
import os, time
began = time.perf_counter()
{}
with open("seconds", "w") as file:
    file.write(str(time.perf_counter() - began))
"""


def time_statement(folder: Path, statement: str) -> dict[str, float]:
    subprocess.run([sys.executable, "-c", _TIMED.format(statement)], check=True)
    return {"ms": 1e3 * float((folder / "seconds").read_text())}


def time_command(folder: Path, command: list[str]) -> dict[str, float]:
    began = time.perf_counter()
    subprocess.run(command, check=True)
    return {"ms": 1e3 * (time.perf_counter() - began)}


def measure(bench: Bench) -> Results:
    """Start-up."""
    command = str(Path(sys.executable).with_name("tracker"))
    samples = bench.rounds(
        5,
        {
            "torch": Job(time_statement, {"statement": "import torch"}),
            "start": Job(time_statement, {"statement": "import tracker; tracker.start('run')"}),
            "both": Job(
                time_command, {"command": [sys.executable, "-c", "import click, pydantic"]}
            ),
            "help": Job(time_command, {"command": [command, "--help"]}),
        },
    )
    torch, start, both, usage = (sample["ms"] for sample in samples.values())
    yield Figure("import torch", torch, "ms")
    yield Figure(
        "import tracker, and start", start, "ms", Target("<", 1 / 3), torch, "import torch"
    )
    yield Figure('python -c "import click, pydantic"', both, "ms")
    yield Figure("tracker --help", usage, "ms", Target("≤", 2), both, "click and pydantic")
