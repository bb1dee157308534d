"""How fast questions about many runs are answered: ``tracker.sql`` beside MLflow on SQLite."""

import math
import random
import shutil
import sqlite3
import time
from pathlib import Path
from typing import Any

from benchmarks._figures import Figure, Target
from benchmarks._harness import Bench, Job, Results
from benchmarks._runs import peak_mb

_SETTINGS, _SCORES = 20, 5
_TABLE = "select run, status, config.*, last.* from runs"
_PEAKS = """select run, max(value) as peak from metrics where name = 'metric/0' group by run"""
#: A log counts as unchanged without a checksum once it is this old.
_SETTLE_SECONDS = 2.1


def write(folder: Path, runs: int, points: int, width: int, copied: int) -> dict[str, Any]:
    """Writes runs, and puts the first ``copied`` in MLflow's tables: its client would take hours."""
    from mlflow import MlflowClient

    import tracker
    from benchmarks._logs import write_run

    draw = random.Random(0)
    for index in range(runs):
        config = {f"setting_{key}": draw.random() for key in range(_SETTINGS)}
        write_run(folder / f"runs/{index:05d}", points, width, config=config, seed=index)
    if not copied:
        return {}
    MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()  # which makes the tables
    database = sqlite3.connect(folder / "mlflow.db")
    database.execute("pragma cache_size = -500000")

    def insert(table: str, columns: str, rows: Any) -> None:
        marks = ", ".join("?" * len(columns.split(",")))
        database.executemany(f"insert into {table} ({columns}) values ({marks})", rows)

    for index in range(copied):
        record, id = tracker.load(folder / f"runs/{index:05d}"), f"{index:032x}"
        run = id, record.dir.name, "UNKNOWN", "FINISHED", index + 1, "active", str(folder), 0
        columns = "name, source_type, status, start_time, lifecycle_stage, artifact_uri"
        insert("runs", f"run_uuid, {columns}, experiment_id, user_id", [(*run, "")])
        insert("params", "run_uuid, key, value", ((id, *each) for each in record.config.items()))
        for series in map(record.metric, record.names):
            each = zip(series.values, series.times, series.steps, strict=True)
            rows = [(id, series.name, value, int(at * 1e3), step, 0) for value, at, step in each]
            insert("metrics", "run_uuid, key, value, timestamp, step, is_nan", rows)
            insert("latest_metrics", "run_uuid, key, value, timestamp, step, is_nan", rows[-1:])
    database.commit()
    database.close()
    return {}


def ours(folder: Path, data: str, query: str, column: str, cached: bool) -> dict[str, float]:
    import pandas  # noqa: F401 (both sides are timed without their imports)

    import tracker

    runs = Path(data, "runs")
    for cache in () if cached else list(runs.glob("*/.cache")):
        shutil.rmtree(cache)
    tracker.sql(query, runs / "00000")
    before, began = peak_mb(), time.perf_counter()
    frame = tracker.sql(query, runs).sort_values("run")
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "memory": peak_mb() - before, "first": frame[column].iloc[0]} | {
        "rows": len(frame)
    }


def search(folder: Path, data: str) -> dict[str, float]:
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{data}/mlflow.db")
    mlflow.search_runs(["0"], max_results=1)
    began = time.perf_counter()
    frame = mlflow.search_runs(["0"])  # the newest comes first
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "rows": len(frame), "first": frame["metrics.metric/0"].iloc[-1]}


def histories(folder: Path, data: str, runs: int) -> dict[str, float]:
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{data}/mlflow.db")
    ids = [f"{index:032x}" for index in range(runs)]
    client.get_metric_history(ids[0], "metric/0")
    began = time.perf_counter()
    peaks = [max(each.value for each in client.get_metric_history(id, "metric/0")) for id in ids]
    return {"seconds": time.perf_counter() - began, "rows": len(peaks), "first": peaks[0]}


def _written(bench: Bench, runs: int, points: int, width: int, copied: int) -> str:
    folder = bench.folder()
    bench.run(
        Job(write, {"runs": runs, "points": points, "width": width, "copied": copied}), folder
    )
    time.sleep(bench.size(_SETTLE_SECONDS, 0))
    return str(folder)


def _measured(bench: Bench, ask: dict[str, Any], others: dict[str, Job]) -> tuple[Any, ...]:
    """The cold query goes first, and leaves the caches that the warm ones find."""
    cold = bench.run(Job(ours, ask | {"cached": False}))
    warm, *rest = bench.rounds(3, {"warm": Job(ours, ask | {"cached": True}), **others}).values()
    if not math.isclose(warm["first"][0], rest[0]["first"][0]):
        raise AssertionError(f"the answers differ: {warm} and {rest[0]}")
    return cold, warm, *rest


def _beside(what: str, cold: Any, warm: Any, theirs: list[float], peer: str, times: int) -> Results:
    rates = ([1 / each for each in seconds] for seconds in (warm["seconds"], theirs))
    yield Figure(f"{what}: {peer}", theirs, "s")
    yield Figure(f"{what}: tracker.sql, cold", [cold["seconds"]], "s", None, theirs, peer)
    yield Figure(f"{what}: tracker.sql", warm["seconds"], "s")
    yield Figure(
        f"{what}: its speed", next(rates), "a second", Target("≥", times), next(rates), peer
    )


def table(bench: Bench) -> Results:
    runs = bench.size(10_000, 10)
    ask = {"query": _TABLE, "column": "metric/0"}
    tenth = Job(ours, ask | {"data": _written(bench, runs // 10, 3, _SCORES, 0), "cached": True})
    bench.run(tenth)
    data = _written(bench, runs, 3, _SCORES, runs)
    others = {"theirs": Job(search, {"data": data}), "tenth": tenth}
    cold, warm, theirs, few = _measured(bench, ask | {"data": data}, others)
    if {*warm["rows"], *theirs["rows"]} != {runs}:
        raise AssertionError(f"a table lacks runs: {warm} and {theirs}")
    what = f"Table of {runs:,} runs"
    yield from _beside(what, cold, warm, theirs["seconds"], "search_runs", 10)
    for key, unit in ("seconds", "s"), ("memory", "MB"):
        baseline = [max(each, 1e-3) for each in few[key]]
        yield Figure(
            f"{what}: {key}", warm[key], unit, Target("≤", 10), baseline, "a tenth of them"
        )


def curves(bench: Bench, points: int, copied: int) -> Results:
    runs = bench.size(1000, 2)
    data = _written(bench, runs, points, 1, copied := min(copied, runs))
    others = {"theirs": Job(histories, {"data": data, "runs": copied}, most_rounds=1)}
    cold, warm, theirs = _measured(bench, {"query": _PEAKS, "column": "peak", "data": data}, others)
    scaled = [theirs["seconds"][0] * runs / copied] * len(warm["seconds"])
    what = f"{runs:,} curves of {points:,} points"
    yield from _beside(what, cold, warm, scaled, "get_metric_history", 100)
    if copied < runs:
        yield f"For {what}, MLflow holds and reads {copied} curves, and its time is scaled up."
    shutil.rmtree(data)


def measure(bench: Bench) -> Results:
    """Questions about many runs."""
    yield from table(bench)
    yield from curves(bench, bench.size(1000, 10), 1000)
    if not bench.quick:
        yield from curves(bench, 10_000, 50)
