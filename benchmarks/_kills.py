"""The crash test of crash.py, as a table."""

from pathlib import Path
from typing import Any

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results


def kill_repeatedly(folder: Path, kills: int, faulty: bool) -> dict[str, Any]:
    from benchmarks import crash

    return crash.run(kills, 0, faulty)


def measure(bench: Bench) -> Results:
    """SIGKILL at random moments."""
    for server, faulty in {"Sound server": False, "Faulty proxy": True}.items():
        counts = bench.run(
            Job(
                kill_repeatedly, {"kills": bench.size(200 if faulty else 1000, 5), "faulty": faulty}
            )
        )
        checks = counts.pop("checks")
        for name, count in counts.items():
            yield Figure(f"{server}: {name}", [count], "")
        failed = [name for name, held in checks.items() if not held]
        label = f"{server}: checks that failed, of {len(checks)}"
        yield Figure(label, [len(failed)], "", Target("≤", 0))
        if failed:
            yield f"{server}: these failed: {', '.join(failed)}."
