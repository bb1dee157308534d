import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from transformers import TrainerCallback

import tracker
from support import transformers_job
from support.commands import invoke
from support.tensorboard import logged_scalars, scalars
from support.trainers import all_bytes, curves, of_type, steps
from support.transformers_job import DATA, Hook, crash_at, trainer
from tracker._cli import cli
from tracker._record.summary import summarise
from tracker.errors import ResumeError
from tracker_integrations.transformers import TrackerCallback

pytestmark = pytest.mark.preload("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def callback(run_dir, **options):
    return TrackerCallback(run_dir, **({"plugins": []} | options))


def history(job, key):
    return [(row["step"], row[key]) for row in job.state.log_history if key in row]


def crash(out, tracking, **arguments):
    with pytest.raises(RuntimeError, match="out of memory"):
        trainer(out, tracking, crash_at(11), **arguments).train()


def test_it_records_the_trainers_own_history(run_dir, out):
    def handlers():
        return [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]

    before, during = handlers(), []
    watch = Hook(lambda step: during.append(handlers()))
    job = trainer(out, TrackerCallback(run_dir), watch, metric_for_best_model="loss")
    result = job.train()

    found = curves(run_dir)
    assert steps(run_dir, "loss") == steps(run_dir, "epoch") == list(range(1, 13))
    assert found["loss"] == history(job, "loss")
    assert found["valid/loss"] == history(job, "eval_loss")
    assert found["attempt/loss"] == [(12, result.training_loss)]
    assert scalars(run_dir) == logged_scalars(run_dir)
    assert tracker.load(run_dir).status == "finished"
    assert [(goal.name, goal.mode) for goal in of_type(run_dir, "goal")] == [("valid/loss", "min")]
    assert of_type(run_dir, "parameters")[0].total == job.model.num_parameters()
    assert of_type(run_dir, "horizon")[0].last_step == 12
    assert during == [before] * 12


@pytest.mark.parametrize(("step", "every"), [(8, 1), (4, 2)])
def test_a_resume_gives_the_curves_of_an_unbroken_run(run_dir, out, tmp_path, step, every):
    unbroken = trainer(tmp_path / "unbroken", logging_steps=every)
    unbroken.train()
    crash(out, callback(run_dir, plugins=["tensorboard"]), logging_steps=every, run_name="monday")
    again = callback(run_dir, plugins=["tensorboard"])
    job = trainer(out, again, logging_steps=every, run_name="tuesday")
    job.train(resume_from_checkpoint=str(out / f"checkpoint-{step}"))

    found = curves(run_dir)
    assert found["loss"] == history(unbroken, "loss")
    assert found["valid/loss"] == history(unbroken, "eval_loss")
    assert scalars(run_dir) == logged_scalars(run_dir)
    assert [end.status for end in of_type(run_dir, "end")] == ["killed", "finished"]
    first, second = of_type(run_dir, "config")
    assert first.values == second.values


def test_a_resume_restores_the_history_that_led_to_its_checkpoint(run_dir, out, tmp_path):
    restoring = {"restore_callback_states_from_checkpoint": True}
    crash(out, callback(run_dir), **restoring)
    crash(tmp_path / "other", callback(run_dir, resume=True), learning_rate=0.5)
    job = trainer(out, callback(run_dir, resume=True), **restoring)
    job.train(resume_from_checkpoint=True)
    assert curves(run_dir)["loss"] == history(job, "loss")
    assert steps(run_dir, "valid/loss") == [4, 8, 12]


def test_a_resumed_run_ranks_as_an_unbroken_one(run_dir, out, tmp_path):
    arguments = {"eval_strategy": "no", "include_num_input_tokens_seen": "all"}
    unbroken = trainer(tmp_path / "other", callback(tmp_path / "unbroken"), **arguments)
    unbroken.train()
    crash(out, callback(run_dir), **arguments)
    job = trainer(out, callback(run_dir), **arguments)
    job.train(resume_from_checkpoint=True)

    found, expected = curves(run_dir), curves(tmp_path / "unbroken")
    assert found.keys() == expected.keys()
    assert all(found[name] == expected[name] for name in found if not name.startswith("attempt/"))
    losses = [loss for _, loss in history(unbroken, "loss")]
    assert found["attempt/loss"] == [(12, pytest.approx(sum(losses[8:]) / 4))]
    best = summarise(run_dir).best
    assert (best.name, best.value) == ("loss", min(losses))

    scored = job.evaluate(metric_key_prefix="train")["train_loss"]
    assert curves(run_dir)["evaluation/train/loss"] == [(12, scored)]


def test_evaluating_afterwards_replaces_nothing(run_dir, out):
    job = trainer(out, callback(run_dir), load_best_model_at_end=True, greater_is_better=True)
    job.train()
    trained, ranked = curves(run_dir), summarise(run_dir).best
    best = job.evaluate()["eval_loss"]
    assert best != trained["valid/loss"][-1][1]
    tested = job.predict(DATA).metrics["test_loss"]
    untrained = trainer(out, callback(run_dir)).evaluate()["eval_loss"]

    found = curves(run_dir)
    assert (found["valid/loss"], summarise(run_dir).best) == (trained["valid/loss"], ranked)
    assert found["evaluation/valid/loss"] == [(12, best), (13, untrained)]
    assert found["test/loss"] == [(12, tested)]
    assert (found["loss"], found["epoch"]) == (trained["loss"], trained["epoch"])
    assert tracker.load(run_dir).status == "finished"


def test_a_baseline_before_training_is_the_first_point(run_dir, out):
    job = trainer(out, callback(run_dir))
    baseline = job.evaluate()["eval_loss"]
    job.train()
    assert curves(run_dir)["valid/loss"][0] == (0, baseline)
    assert steps(run_dir, "valid/loss") == [0, 4, 8, 12]


def test_a_finished_run_is_extended_but_not_replaced(run_dir, out):
    trainer(out, callback(run_dir), max_steps=4).train()
    first = curves(run_dir)
    with pytest.raises(ResumeError, match="is finished"):
        trainer(out, callback(run_dir), max_steps=4).train()
    trainer(out, callback(run_dir), max_steps=4).train(resume_from_checkpoint=True)
    assert curves(run_dir) == first

    trainer(out, callback(run_dir), max_steps=6).train(resume_from_checkpoint=True)
    assert steps(run_dir, "loss") == [1, 2, 3, 4, 5, 6]
    assert tracker.load(run_dir).config["max_steps"] == 6


def test_a_resume_with_another_hyperparameter_needs_resume_true(run_dir, out, caplog):
    trainer(out, callback(run_dir), max_steps=4).train()
    longer = {"max_steps": 5, "learning_rate": 0.5}
    with pytest.raises(ResumeError, match=r"\(learning_rate: 0.01 -> 0.5\)"):
        trainer(out, callback(run_dir), **longer).train(resume_from_checkpoint=True)
    assert tracker.load(run_dir).config["learning_rate"] == 0.01
    trainer(out, callback(run_dir, resume=True), **longer).train(resume_from_checkpoint=True)
    assert tracker.load(run_dir).config["learning_rate"] == 0.5
    assert "replaces" not in caplog.text


def test_a_non_finite_loss_stops_the_trainer(run_dir, out):
    tracking = callback(run_dir, plugins=[{"alerts": {"stop_on_non_finite": True}}])
    spoil = Hook(lambda step: next(job.model.parameters()).data.fill_(float("nan")))
    job = trainer(out, tracking, spoil, logging_nan_inf_filter=False)
    job.train()
    assert job.state.global_step == 2
    assert of_type(run_dir, "alert")[0].message == "loss was nan"


def test_starting_over_after_a_crash_needs_the_same_experiment(run_dir, out, tmp_path):
    crash(out, callback(run_dir), run_name="monday")
    with pytest.raises(ResumeError, match=r"learning_rate: 0.01 -> 0.5"):
        trainer(out, callback(run_dir), learning_rate=0.5).train()
    trainer(tmp_path / "elsewhere", callback(run_dir), run_name="tuesday").train()
    assert steps(run_dir, "loss") == list(range(1, 13))


def test_the_config_has_arguments_and_model_and_no_secret(run_dir, out):
    tracking = callback(run_dir, config={"data": "v2", "api_key": "hunter2"})
    trainer(out, tracking, max_steps=1, hub_token="hunter2").train()
    config = tracker.load(run_dir).config
    assert (config["learning_rate"], config["model"]["n_embd"], config["data"]) == (0.01, 8, "v2")
    assert (config["hub_token"], config["model"]["eos_token_id"]) == ("***", 0)
    assert b"hunter2" not in all_bytes(run_dir)


def test_scores_that_are_not_numbers_become_text(run_dir, out):
    def scores(_):
        return {"report": "fine", "by_class": [0.5, 1.0], "none": None, "f1": {"macro": 0.25}}

    trainer(out, callback(run_dir), scores=scores, max_steps=4).train()
    assert curves(run_dir)["valid/f1/macro"] == [(4, 0.25)]
    texts = {text.name: text.text for text in of_type(run_dir, "text")}
    assert texts == {"valid/report": "fine", "valid/by_class": "[0.5, 1.0]"}


def test_each_trial_of_a_search_is_a_run(run_dir, out):
    class Searching(TrainerCallback):
        """Marks the state as a search back end would."""

        def on_train_begin(self, args, state, control, **kwargs):
            state.is_hyper_param_search, state.trial_params = True, {"width": 3}

    job = trainer(out, Searching(), callback(run_dir), max_steps=2, save_strategy="no")
    for _ in range(2):
        job.train()
    assert [steps(run_dir / name, "loss") for name in ("trial-1", "trial-2")] == [[1, 2], [1, 2]]
    assert tracker.load(run_dir / "trial-2").config["trial"] == {"width": 3}


def test_an_exception_is_never_taken_for_success(tmp_path):
    command = [sys.executable, transformers_job.__file__, str(tmp_path), "fail"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    ends = [of_type(tmp_path / name, "end")[0] for name in ("uncaught", "caught", "caught too")]
    assert [end.status for end in ends] == ["failed", "killed", "killed"]
    assert "out of memory" in ends[0].traceback


def test_two_ranks_make_one_run(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", transformers_job.__file__, str(tmp_path), "finish"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    run_dir = tmp_path / "run"
    assert (steps(run_dir, "loss"), steps(run_dir, "test/loss")) == ([1, 2, 3, 4], [4])
    assert curves(run_dir)["epoch"][-1] == (4, 2.0)  # two ranks share the data
    assert [end.status for end in of_type(run_dir, "end")] == ["finished", "finished"]


def test_the_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = Path(__file__).parents[2] / "examples/with_transformers.py"
    runpy.run_path(str(example), None, "__main__")
    losses = tracker.load("runs/counting").metric("valid/loss").values
    assert len(losses) == 10
    assert losses[-1] < losses[0]


def test_the_callback_gives_its_run_and_names_the_best_checkpoint(run_dir, out):
    tracking = callback(run_dir)
    tracking.run.tag("before")
    sample = Hook(lambda step: step % 5 or tracking.run.log_text("sample", f"at {step}"))
    options = {"metric_for_best_model": "loss", "greater_is_better": True}  # the first is the best
    job = trainer(out, tracking, sample, logging_steps=4, **options)
    job.train()
    tracking.run.log_table("generations", [{"prompt": "a", "reply": "b"}])

    record = tracker.load(run_dir)
    assert [(e.step, e.text) for e in of_type(run_dir, "text")] == [(5, "at 5"), (10, "at 10")]
    assert [event.step for event in of_type(run_dir, "table")] == [12]
    assert "before" in record.tags
    assert record.best.path == Path(job.state.best_model_checkpoint) == out / "checkpoint-4"
    assert (record.best.step, record.best.value) == curves(run_dir)["valid/loss"][0]
    assert "checkpoint-4" in CliRunner().invoke(cli, ["show", str(run_dir)]).output


def test_a_trainers_state_is_imported_point_for_point(out, tmp_path, caplog):
    (job := trainer(out, max_steps=8)).train()
    job.save_state()
    invoke("import", "transformers", out, "--into", tmp_path / "runs")
    names = {name for row in job.state.log_history for name in row} - {"step"}
    assert curves(tmp_path / "runs/out") == {name: history(job, name) for name in names}
    summary = summarise(tmp_path / "runs/out")
    assert (summary.status, summary.goal.name) == ("finished", "eval_loss")

    (out / "trainer_state.json").write_text('{"log_history": [')
    (out / "checkpoint-8/trainer_state.json").write_text("{}")
    invoke("import", "transformers", out, "--into", tmp_path / "crashed")
    summary = summarise(tmp_path / "crashed/out")
    assert (summary.status, summary.step, summary.config["model"]["n_embd"]) == ("killed", 4, 8)
    assert "is not valid JSON" in caplog.text
    refused = invoke("import", "transformers", out / "checkpoint-8", "--into", tmp_path, code=1)
    assert "has no global_step" in refused.stderr
