"""Scripts that know nothing of tracker. Each function takes the library that it logs to."""

import os
import socket
import textwrap
from contextlib import contextmanager
from unittest import mock

from benchmarks._offline import OFFLINE, WANDB_SETTINGS
from support.processes import cli


def tracker_run(folder, source, *arguments, options=("--dir", "run"), **more):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return cli("run", *options, "train.py", *arguments, cwd=folder, **more)


@contextmanager
def real_wandb(home):
    """Yields W&B itself, and the options of ``init`` that keep it off the network."""
    with mock.patch.dict(os.environ, OFFLINE | {"HOME": str(home)}), socket.socket() as closed:
        import wandb

        closed.bind(("127.0.0.1", 0))  # should it try a server all the same, it finds this
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        addresses = {"base_url": nowhere, "x_stats_coreweave_metadata_base_url": nowhere}
        settings = wandb.Settings(console="off", **addresses, **WANDB_SETTINGS)
        try:
            yield wandb, {"mode": "offline", "settings": settings}
        finally:
            wandb.teardown()


def wandb_steps(wandb, **options):
    """Every rule for steps and commits. Returns what the script read back."""
    import numpy as np

    run = wandb.init(project="rules", config={"lr": 0.1, "net": {"depth": 2}}, **options)
    assert wandb.init(**options) is run
    wandb.config.batch = 4
    wandb.log({"a": 1, "nested": {"b": np.float32(0.5)}})
    wandb.log({"a": 2}, commit=False)
    wandb.log({"b": 3, "a": 2.5})
    wandb.log({"a": 4}, step=5)
    wandb.log({"a": 5, "c": 1}, step=5)
    wandb.log({"a": 99}, step=3)
    wandb.log({"d": 6})
    wandb.log({"a": 7}, step=8, commit=True)
    wandb.log({"a": 99}, step=8)
    wandb.log({})
    wandb.log({"a": 8})
    wandb.define_metric("val/*", step_metric="epoch")
    wandb.define_metric("val/free", step_metric="epoch", step_sync=False)
    for row in ({"val/acc": 1}, {"epoch": 3}, {"val/acc": 2}, {"val/free": 3}):
        wandb.log(row)
    wandb.log({"a": 9}, step=20)
    seen = [run.step, wandb.config.lr, wandb.config["net"]["depth"], dict(run.config)]
    wandb.finish()
    return [*seen, wandb.run]


def mlflow_logging(mlflow, folder):
    """Returns what the script read back."""
    (folder / "notes.txt").write_text("remember")
    mlflow.set_experiment("first steps")
    with mlflow.start_run(run_name="outer", description="why") as outer:
        mlflow.log_params({"lr": 0.1, "layers": [1, 2], "name": "007"})
        mlflow.set_tag("team", "vision")
        for step in range(3):
            mlflow.log_metric("loss", 1 / (step + 1), step=step)
            mlflow.log_metrics({"a": step, "b": -step}, step=10 * step)
        mlflow.log_metric("unstepped", 5)
        mlflow.log_artifact(str(folder / "notes.txt"), "docs")
        mlflow.log_dict({"k": 1}, "facts.json")
        with mlflow.start_run(run_name="inner", nested=True) as inner:
            mlflow.log_metric("loss", 7, step=2)
        mlflow.log_metric("loss", 0.25, step=3)
    client, seen = mlflow.MlflowClient(), {}
    for id in (outer.info.run_id, inner.info.run_id):
        run = client.get_run(id)
        histories = {key: client.get_metric_history(id, key) for key in run.data.metrics}
        seen[run.info.run_name] = {
            "points": {k: sorted((m.step, m.value) for m in v) for k, v in histories.items()},
            "read": [run.info.status, run.data.params, run.data.metrics, run.data.tags.get("team")],
            "files": [file.path for file in client.list_artifacts(id)],
            "nested": run.data.tags.get("mlflow.parentRunId") == outer.info.run_id,
        }
    return seen | {"text": mlflow.artifacts.load_text(f"runs:/{outer.info.run_id}/docs/notes.txt")}


def writer_logging(writer):
    import torch

    for step in range(3):
        writer.add_scalar("loss", torch.tensor(1 / 2**step), step)
        writer.add_scalar("Accuracy/train", step, global_step=10 * step)
    writer.add_scalar("unstepped", 5.0)
    writer.add_histogram("weights", torch.arange(10.0), 4)
    writer.add_image("one", torch.arange(36).reshape(3, 3, 4).byte(), 5)
    writer.add_images("many", torch.arange(9 * 36).reshape(9, 3, 3, 4).byte(), 6)
    writer.add_text("sample", "hello", 7)
    writer.close()
