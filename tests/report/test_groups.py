"""A setting's score is the same in the terminal and in the browser, and says what it leaves out."""

import json
import math

import pytest
from playwright.sync_api import expect

import tracker
from support.handmade import HandmadeRun
from support.processes import cli
from support.reports import make_run
from support.viewer import numbers, report_of, viewing
from tracker import events
from tracker._record.summary import summarise
from tracker._view.fields import readable_rows
from tracker._view.scores import setting_scores

LEFT_OUT = {"a-crash": "failed", "a-fork": "a fork", "a-stopped": "killed"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups") / "runs"

    def made(name, lr, seed, *losses):
        return make_run(folder / name, {"lr": lr, "seed": seed}, loss=losses)

    first = made("a-0", 1, 0, 9, 2).end()
    made("a-crash", 1, 1, 9).end("failed")
    made("a-retry", 1, 1, 9, 4).end()
    made("a-stopped", 1, 2, 9).end("killed")
    parent = events.Parent(run_id=first.id, name="a-0", step=1)
    fork = HandmadeRun(folder / "a-fork", parent=parent)
    fork.add(events.Config(values={"lr": 1, "seed": 7})).log([1], loss=0).end()
    made("b-0", 2, 0, 9, 0.1).end()
    made("b-1", 2, 1, 0.1, math.nan).end("failed")
    made("c-0", 3, 0, 5).end()
    made("c-1", 3, 1, 7).end()
    return folder


def test_the_terminal_counts_each_seed_once_and_ranks_a_divergence_last(runs):
    a, c, b = json.loads(cli("compare", runs, "--json", check=True).stdout)["settings"]
    assert (a["mean"], a["runs"], a["left_out"]) == (3, ["a-0", "a-retry"], LEFT_OUT)
    assert (c["mean"], c["sd"]) == (6, pytest.approx(math.sqrt(2)))
    assert (b["mean"], b["diverged"]) == ("NaN", ["b-1"])
    assert "a-fork is left out (a fork)" in cli("compare", runs, check=True).stdout

    rows = readable_rows([summarise(runs / "c-0"), summarise(runs / "c-1")], pytest.fail)
    [score] = setting_scores(rows, listed={"c-0"})
    assert (score.mean, score.left_out) == (5, {"c-1": "filtered out"})


def test_the_browser_view_agrees(browser, runs):
    with viewing(browser, report_of(runs) + "#rows=settings") as view:
        a, c, b = view.table()
        assert (numbers(a["minloss"])[0], a["Seeds"], numbers(c["minloss"])[0]) == (3, "2", 6)
        assert a["Notes"] == "; ".join(f"{k} is left out ({why})" for k, why in LEFT_OUT.items())
        assert (b["minloss"], b["Notes"]) == ("NaN", "b-1 diverged")
        lines = view.drawn("loss", "chart.lines.map(line => line.runs)")
        assert ["a-0", "a-retry"] in lines
        assert ["a-fork"] in lines
        expect(view.chart("loss")).to_contain_text("a-crash is left out (failed)")

        view.page.get_by_label("Filter runs").fill("lr=3 min.loss<6")
        [c] = view.table()
        assert (c["minloss"], c["Notes"]) == ("5", "c-1 is left out (filtered out)")


def test_trials_rank_by_what_the_objective_returned(browser, tmp_path):
    from tracker_integrations.optuna import sweep

    def objective(run, trial):
        trial.suggest_float("x", 0, 1)
        run.log({"valid/loss": trial.number})
        return [5, 1, 3][trial.number]

    sweep(folder := tmp_path / "runs", objective, trials=3, plugins=[])
    listed = json.loads(cli("ls", folder, "--sort", "best", "--json", check=True).stdout)
    assert [(run["run"], run["best"]["value"]) for run in listed] == [("1", 1), ("2", 3), ("0", 5)]
    assert tracker.load_runs(folder)["best"].tolist() == [5, 1, 3]
    with viewing(browser, report_of(folder) + "#tab=Sweep") as view:
        view.chart("Scatter")
        rows = view.csv("Save Scatter as CSV")
        assert [row["min.objective"] for row in rows] == ["5", "1", "3"]
