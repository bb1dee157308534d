"""What a run makes of a script's data, settings and variables when they change."""

import weakref

import torch

import tracker


def test_a_resume_notices_that_the_data_has_changed(run_dir, caplog):
    for batches in ([1.0, 2.0, 3.0], [1.0, 3.0, 2.0]):
        run = tracker.start(run_dir, plugins=[{"checkpoint": {"last_every_steps": 1}}])
        run.attach(model=torch.nn.Linear(1, 1))
        for _ in run.steps(batches):
            if run.step == 2:
                break
        run.finish(KeyboardInterrupt())
    assert caplog.text.count("diverged: at step 2, there is a difference in the batch") == 1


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
    assert not [event for event in tracker.load(run_dir).events() if event.type == "alert"]
