"""The crash test of crash.py, as a table."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results

#: Each run is killed this often. A start reads every earlier attempt, so one long run would be slow.
KILLS_IN_A_RUN = 50


def kill_repeatedly(folder: Path, kills: int, seed: int, faulty: bool) -> dict[str, Any]:
    from benchmarks import crash

    return crash.run(kills, seed, faulty)


def add_up(results: Iterable[dict[str, Any]], prefix: str = "") -> Results:
    """Sums the counts of several runs, and counts the checks that failed in any."""
    counts, failed = Counter[str](), []
    for result in results:
        checks = result.pop("checks")
        counts.update(result | {"checks": len(checks)})
        failed += [name for name, held in checks.items() if not held]
    for name, count in counts.items():
        yield Figure(prefix + name, [count], "")
    yield Figure(f"{prefix}checks that failed", [len(failed)], "", Target("≤", 0))
    if failed:
        yield f"{prefix}these failed: {', '.join(failed)}."


def measure(bench: Bench) -> Results:
    """SIGKILL at random moments."""
    for server, faulty in {"Sound server": False, "Faulty proxy": True}.items():
        common = {"kills": bench.size(KILLS_IN_A_RUN, 5), "faulty": faulty}
        seeds = range(bench.size(10, 1))
        jobs = (Job(kill_repeatedly, common | {"seed": 2 * seed + faulty}) for seed in seeds)
        yield from add_up(map(bench.run, jobs), f"{server}: ")
