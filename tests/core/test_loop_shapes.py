"""Each shape of loop is stopped by SIGTERM and SIGKILL, in mid-epoch and at an epoch's end."""

import re
import weakref
from signal import SIGKILL, SIGTERM

import pytest
import torch

import tracker
from support import loops
from support.jobs import points
from support.manual import ROOT
from support.processes import exit_code, launch

#: The step and the signal, and the steps between checkpoints. Epochs end at 5, 10 and 15.
INTERRUPTIONS = [
    ((6, SIGKILL), 5),
    ((8, SIGTERM), None),
    ((11, SIGKILL), 5),
    ((15, SIGTERM), None),
    ((19, SIGKILL), 2),
]


def alerts(run_dir, kind):
    return [e for e in tracker.load(run_dir).events() if e.type == "alert" and e.kind == kind]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One child process forks all the attempts, which spares each the imports."""
    path = tmp_path_factory.mktemp("shapes")
    process = launch(loops.interrupt_all, path, INTERRUPTIONS, log=path / "output.txt")
    assert exit_code(process, 400) == 0, (path / "output.txt").read_text()
    return path


@pytest.mark.parametrize("name", loops.EXACT)
def test_it_resumes_bit_for_bit_and_in_silence(folder, tmp_path, name, caplog):
    expected = loops.train(name, tmp_path)
    torch.testing.assert_close(loops.train(name, folder / name), expected, rtol=0, atol=0)
    assert points(folder / name) == points(tmp_path)
    events = list(tracker.load(folder / name).events())
    assert [e.step for e in events if e.type == "start"] == [0, 5, 8, 10, 15, 18]
    assert [e.message for e in events if e.type == "alert"] == []
    assert not caplog.text


@pytest.mark.parametrize("name", loops.WARNS)
def test_it_warns_at_the_first_checkpoint_and_again_on_the_resume(folder, name):
    loops.train(name, folder / name)
    first = next(
        e for e in alerts(folder / name, "unsaved_state") if loops.WARNS[name][1] in e.message
    )
    assert first.step == (8 if name == "folds_in_one_run" else 5)  # the second fold begins at 6
    assert alerts(folder / name, "inexact_resume")


def test_the_manual_says_how_many_shapes_are_tested():
    (count,) = re.findall(r"tests stop (\d+) shapes", (ROOT / "docs/checkpoints.md").read_text())
    assert int(count) == len(loops.EXACT) + len(loops.WARNS)


def test_a_resume_notices_that_the_data_has_changed(run_dir, caplog):
    for batches in ([1.0, 2.0, 3.0], [3.0, 2.0, 1.0]):
        run = tracker.start(run_dir, plugins=[{"checkpoint": {"last_every_steps": 1}}])
        run.attach(model=torch.nn.Linear(1, 1))
        for _ in run.steps(batches):
            if run.step == 2:
                break
        run.finish(KeyboardInterrupt())
    assert caplog.text.count("first batch is not the one") == 1


def test_a_setting_that_the_script_has_changed_is_not_put_back(run_dir):
    for frozen, epochs in ((True, 1), (False, 2)):
        model = torch.nn.Linear(1, 1)
        with tracker.start(run_dir, plugins=["checkpoint"], resume=True) as run:
            run.attach(model=model)
            model.requires_grad_(not frozen)
            for _ in run.epochs(epochs):
                list(run.steps([0]))
    assert model.weight.requires_grad


def test_looking_at_the_script_keeps_nothing_alive(run_dir):
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        activations = torch.ones(3)
        alive = weakref.ref(activations)
        list(run.epochs(1))
        del activations
        assert alive() is None


def test_a_batch_of_all_the_data_is_not_taken_for_reordered_state(run_dir):
    data = torch.utils.data.TensorDataset(torch.arange(9.0)[:, None], torch.arange(9) % 2)
    loader = torch.utils.data.DataLoader(data, 9, shuffle=True)
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(model=torch.nn.Linear(1, 1))
        for _ in run.epochs(4):
            for x, y in run.steps(loader):
                run.log(loss=(x[:, 0] - y).mean())
    assert not alerts(run_dir, "unsaved_state")
