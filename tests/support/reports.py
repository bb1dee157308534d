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


def unpack(html):
    """A report's overview, and by name each run's details, curves and images."""
    text = re.search(r'<script id="data" type="application/json">(.*?)</script>', html.decode())[1]
    data = json.loads(text)
    packed = {name: gzip.decompress(base64.b64decode(b)) for name, b in data["packed"].items()}
    return data["overview"], {name: json.loads(text) for name, text in packed.items()}


def curve_of(run, name):
    return next(run["curves"][m["id"]] for m in run["details"]["metrics"] if m["name"] == name)


@contextmanager
def serving(folder):
    with open_server(folder, 0) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
