"""Runs that exercise the browser view, and ways to read what it makes of them."""

import base64
import gzip
import json
import math
import re
import threading
from contextlib import contextmanager

import numpy as np
import PIL.Image

from support.handmade import HandmadeRun
from tracker import events
from tracker._report.server import open_server

MARKUP = "</script><script>window.ran=1</script><!--<img src=x onerror='window.ran=1'>"


def make_run(folder, config=None, **series):
    """Each series is a list of values, for steps from 1."""
    run = HandmadeRun(folder).add(events.Config(values=config or {}))
    for name, values in series.items():
        run.add(*(events.Metrics(step=s, values={name: v}) for s, v in enumerate(values, 1)))
    return run


def append_points(run, rows):
    """Many ``(step, values)`` lines, quicker than through the event classes."""
    with (run.dir / "log" / f"{run.attempt:04d}.jsonl").open("a") as log:
        for step, values in rows:
            run.time += 0.25
            fields = {"type": "metrics", "step": step, "time": run.time, "values": values, "n": 1.0}
            log.write(json.dumps(fields, separators=(",", ":")) + "\n")
    return run


def add_image(run, name, step, pixels):
    path = f"media/{len(list(run.dir.glob('media/*')))}.png"
    (run.dir / "media").mkdir(exist_ok=True)
    PIL.Image.fromarray(pixels).save(run.dir / path, compress_level=1)
    height, width = pixels.shape[:2]
    return run.add(events.Image(step=step, name=name, path=path, width=width, height=height))


def _checkpoint(run, step, value):
    path = f"checkpoints/step{step}.pt"
    (run.dir / "checkpoints").mkdir(exist_ok=True)
    (run.dir / path).touch()
    score = events.Score(name="valid/loss", mode="min", value=value)
    fields = {"epoch": step // 10, "roles": ["last"], "position": (1, 0), "size": 0, "sha256": ""}
    run.add(events.Checkpoint(step=step, path=path, score=score, **fields))


def make_study(folder):
    """Three seeds whose loss is 1, 2 and 6; a troubled run; a federated one; a damaged one."""
    for seed, level in enumerate([1, 2, 6]):
        config = {"recipe": {"lr": 0.001, "seed": seed}, "dir": f"runs/base-{seed}", "depth": 4}
        run = make_run(folder / f"base-{seed}", config, loss=[level] * 40)
        run.add(
            *(events.EpochEnd(step=10 * e, epoch=e, seconds=1, total_seconds=e) for e in (1, 2))
        )
        run.add(events.Metrics(step=40, values={"valid/loss": level / 10})).end()

    losses = [3 - step / 20 for step in range(1, 41)]
    losses[14], losses[29] = 50, math.nan
    config = {"recipe": {"lr": 0.1, "seed": 0}, "dir": "runs/wild", "depth": 4}
    run = make_run(folder / "wild", config, loss=losses[:20])
    _checkpoint(run, 10, 0.05)
    _checkpoint(run, 20, 0.07)
    run.time += 86_400
    run.start(step=20, from_step=20)
    run.add(*(events.Metrics(step=s, values={"loss": losses[s - 1]}) for s in range(21, 41)))
    run.add(events.Metrics(step=40, values={"valid/loss": 0.05}))
    run.add(events.Alert(step=30, kind="non_finite", message="loss is nan", level="error"))
    for step in (10, 20, 30):
        add_image(run, "samples", step, np.full((8, 8, 3), step * 5, np.uint8))
        run.add(events.SystemSample(step=step, values={"memory/used": step * 1e8}))
    run.end("failed", step=40, reason="ValueError: boom", traceback="Traceback:\n  line 3\nboom")

    run = make_run(folder / "federated", {"recipe": {"lr": 0.01}, "depth": 4})
    for step in (1, 2, 3):
        for client, examples in [("north", 30), ("south", 10)]:
            if (step, client) == (2, "south"):
                run.add(
                    events.ClientFailure(step=2, client=client, kind="no_answer", message="gone")
                )
                continue
            costs = events.Costs(compute_seconds=examples / 10, bytes_up=2000)
            fields = {"examples": examples, "values": {"loss": examples / step}, "costs": costs}
            run.add(events.ClientResult(step=step, client=client, **fields))
        parts = {"seconds": 10, "compute_seconds": 4, "copy_seconds": 1, "communication_seconds": 3}
        total = events.Costs(**{name: seconds * step for name, seconds in parts.items()})
        fields = {"costs": events.Costs(**parts), "total": total}
        run.add(events.RoundEnd(step=step, clients=2, failed=0, examples=40, **fields))
    run.end()

    make_run(folder / "future").end()
    (folder / "future/log/0001.jsonl").write_text('{"type":"header","format":99}\n')
    return folder


SPIKE, SECOND_SPIKE, LOST = 7003, 7011, 7019


def make_seeds(folder):
    """Five noisy seeds of 10,000 steps. One has two spikes and a NaN, all close together."""
    steps = np.arange(1, 10_001)
    for seed in range(5):
        losses = 0.5 + 1 / steps + np.random.default_rng(seed).normal(0, 0.03, len(steps))
        if seed == 2:
            losses[[SPIKE - 1, SECOND_SPIKE - 1, LOST - 1]] = 50, 20, math.nan
        run = make_run(folder / f"adam-seed{seed}", {"seed": seed})
        rows = enumerate(losses.tolist(), 1)
        append_points(run, ((s, {"loss": loss, "tokens": 512.0 * s}) for s, loss in rows)).end()
    return folder


def make_sweep(folder):
    """Twenty settings with three seeds. The rate matters most, and the last setting is pruned."""
    random = np.random.default_rng(0)
    configs = [
        {
            "lr": float(f"{10 ** random.uniform(-4, -1):.3g}"),
            "model": {"depth": int(random.integers(1, 5)), "act": ["relu", "gelu"][i % 2]},
            "dropout": round(random.uniform(0, 0.5), 2),
        }
        for i in range(20)
    ]
    for trial in range(60):
        config, seed = configs[trial % 20], trial // 20
        level = 0.3 + 0.2 * (math.log10(config["lr"]) + 3) ** 2 + 0.02 * config["model"]["depth"]
        pruned = trial % 20 == 19
        run = make_run(folder / str(trial), config | {"seed": seed})
        tags = {"sweep": "rates", "trial": str(trial)} | ({"pruned": ""} if pruned else {})
        run.add(events.Tags(tags=tags))
        for step in range(1, 4 if pruned else 11):
            loss = level + 1 / step + random.normal(0, 0.02)
            values = {"valid/loss": loss, "valid/accuracy": 1 / (1 + loss), "train/loss": loss / 2}
            append_points(run, [(step, values | {"z/fourth": 2 * loss, "z/fifth": -loss})])
        run.end()
    return folder


def add_media(run):
    """Logs one of everything, twice, to a real run."""
    for step in (1, 2):
        run.log(loss=1 / step, step=step)
        run.log_image("wide", np.full((300, 900, 3), 100 * step, np.uint8), step=step)
        run.log_audio("tone", 0.5 * np.sin(np.arange(4000 * step) / 5), 8000, step=step)
        frames = np.linspace(0, 255, 4 * 8 * 12 * 3).astype(np.uint8).reshape(4, 8, 12, 3)
        run.log_video("rollout", frames, 10, step=step)
        picture = PIL.Image.new("RGB", (6, 4), "red")
        rows = [
            {"input": MARKUP, "score": 0.25 * step, "id": 2**60 + 1, "picture": picture},
            {"input": "=1+1", "score": -3.0, "id": 7, "picture": None},
        ]
        run.log_table("guesses", rows, step=step)
        run.emit(events.Output(text=f"\x1b[32mepoch {step}\x1b[0m\n"))
    run.emit(events.Output(stream="stderr", text=f"{MARKUP}\n"))
    random, blocks = np.random.default_rng(0), ["embed", "blocks.0", "blocks.1", "head"]
    for step in range(3, 303):
        run.log(loss=1 / step, step=step)
        run.emit(events.Text(name="story", text=f"At step {step}:\n" + "and so on " * 300))
        if step % 30 == 0:
            weights = random.normal(0, step / 300, 1000)
            counts, edges = np.histogram(weights, 12)
            moments = {"sum": weights.sum(), "sum_squares": (weights**2).sum()}
            run.emit(events.Histogram(name="w", edges=edges, counts=counts.tolist(), **moments))
            norms = [0.01 * step, 3.0, math.nan if step == 150 else 0.5, 1 / step]
            values = {"gradient_norm": norms, "update_ratio": [1e-3, None, 2e-3, 4e-3]}
            run.emit(events.Layers(name="model", blocks=blocks, values=values))


def _unpacked(text):
    return json.loads(gzip.decompress(base64.b64decode(text)))


def embedded(html):
    found = re.search(r'<script id="data" type="application/json">(.*?)</script>', html.decode())
    return json.loads(found[1])


def unpack(html):
    """A report's overview, and by name each run's details, extras, curves and attachments."""
    data = embedded(html)
    return _unpacked(data["overview"]), {name: _unpacked(text) for name, text in data["packed"]}


def decoded(curve):
    """A curve as the page gets it, with lists for its columns."""
    columns = {
        name: np.frombuffer(base64.b64decode(text), np.uint8).reshape(8, -1).T.copy().view("<f8")
        for name, text in curve.items()
        if name != "total"
    }
    columns["steps"] = columns["steps"].cumsum()
    return {name: column.ravel().tolist() for name, column in columns.items()}


def curve_of(run, name):
    [key] = (metric["id"] for metric in run["details"]["metrics"] if metric["name"] == name)
    return decoded(run["curves"][key])


@contextmanager
def serving(folder):
    with open_server(folder, 0) as server:
        thread = threading.Thread(target=server.serve)
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join()
