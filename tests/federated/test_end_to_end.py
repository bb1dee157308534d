"""The manual's code, and every plugin that shows a federated run."""

from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import tracker
from support.federation import IMPRINT, Probe, constant, events
from support.manual import blocks
from tracker.events import RoundEnd


def test_the_manuals_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_PLUGINS", "-tensorboard,-stats")
    exec("\n".join(blocks("docs/federated.md")), {})
    assert tracker.load("runs/six-sites").metric("valid/accuracy").values[-1] > 0.7
    assert len(events(tracker.load("runs/median"), RoundEnd)) == 2


def test_every_plugin_shows_the_clients(run_dir, mlflow_uri, capfd):
    clients = {"north": constant(1.0, 10), "south": constant(0.5, 30), "void": constant(0, 0)}
    plugins = ["console", "tensorboard", "stats", "plots", {"mlflow": {"uri": mlflow_uri}}]
    with tracker.start(run_dir, plugins=plugins, deadline=300) as run:
        tracker.training.federate(run, Probe(), clients, recipe=IMPRINT, rounds=2)

    shown = capfd.readouterr().out
    assert "void" in shown
    assert "communication" in shown
    stats = (run_dir / "Stats").read_text()
    assert stats.count("total - copy - communication") >= 2
    assert "void" in stats
    assert (run_dir / "plots" / "clients.png").read_bytes().startswith(b"\x89PNG")

    board = EventMultiplexer().AddRunsFromDirectory(str(run_dir / "tensorboard")).Reload()
    curves = {
        f"{folder}/{tag}": [point.value for point in board.Scalars(folder, tag)]
        for folder, tags in board.Runs().items()
        for tag in tags["scalars"]
    }
    mlflow = MlflowClient(mlflow_uri)
    everything = mlflow.search_runs([each.experiment_id for each in mlflow.search_experiments()])
    [parent] = [
        each
        for each in everything
        if run.id in each.data.tags.values() and "mlflow.parentRunId" not in each.data.tags
    ]
    children = [
        each
        for each in everything
        if each.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    ]
    for name, loss in (("north", 1.0), ("south", 0.5)):
        assert [v for key, v in curves.items() if name in key and "loss" in key] == [[loss] * 2]
        [child] = [each for each in children if name in each.info.run_name]
        assert [v for key, v in child.data.metrics.items() if "loss" in key] == [loss]
