"""A tag can be moved and removed, and stands for its run wherever one is read."""

import tracker
from support import jobs
from support.commands import invoke
from support.handmade import HandmadeRun
from tracker.events import Tags


def test_a_tag_moves_to_an_older_run_and_can_be_removed(tmp_path):
    HandmadeRun(tmp_path / "old").add(Tags(tags={"stage": "test"})).end()
    HandmadeRun(tmp_path / "other").add(Tags(tags={"stage": "test"})).end()
    jobs.train(tmp_path / "new", epochs=1, opening=lambda run: run.tag("kept", stage="prod"))
    prod = f"{tmp_path}@stage=prod"
    with tracker.edit(prod) as run:
        run.note("shipped")
    assert tracker.load(tracker.fork(prod, tmp_path / "forks/a")).parent.name == "new"

    invoke("tag", tmp_path / "old", "stage=prod", "--move")
    tags = {run: tracker.load(tmp_path / run).tags for run in ("old", "other", "new")}
    assert tags == {"old": {"stage": "prod"}, "other": {"stage": "test"}, "new": {"kept": ""}}
    assert tracker.load(prod).dir.name == "old"

    assert invoke("tag", tmp_path, "stage", "--remove").stdout.count("Took") == 2
    assert "none of these runs" in invoke("tag", tmp_path, "stage", "--remove", code=1).stderr
    assert "one run" in invoke("tag", tmp_path, "stage", "--move", code=2).stderr
