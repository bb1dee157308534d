"""Checkpoints that write only what has changed."""

import shutil
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import tracker
from support.jobs import Crash
from support.processes import cli
from tracker import checkpoints
from tracker._checkpoints import snapshot, storage, tensor_files
from tracker._checkpoints.sharing import Sharing
from tracker._checkpoints.writing import Writer
from tracker._cli import cli as commands
from tracker._state import readings
from tracker.errors import CheckpointError

WIDTH = 768
BASE_BYTES = 4 * WIDTH**2
EVERY_EPOCH = [{"checkpoint": {"last_every_epochs": 1}}]


def make_model(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1))
    model[:2].requires_grad_(False)
    return model


def train(
    run_dir, epochs=4, during=lambda run, model: None, seed=0, plugins=EVERY_EPOCH, **options
):
    model = make_model(seed)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with tracker.start(run_dir, plugins=plugins, **options) as run:
        run.attach(model=model, optimizer=optimizer)
        for _ in run.epochs(epochs):
            for _ in run.steps(range(2)):
                during(run, model)
                optimizer.zero_grad()
                model(torch.randn(4, WIDTH)).square().mean().backward()
                optimizer.step()
    return model.state_dict()


def crash_at(step):
    def during(run, model):
        if run.step == step:
            raise Crash

    return during


def crashed(run_dir, step=7, **options):
    with pytest.raises(Crash):
        train(run_dir, during=crash_at(step), **options)


def parts(run_dir):
    return sorted((run_dir / "checkpoints/parts").glob("*.tensors"))


def bytes_on_disk(folder):
    files = (each.stat() for each in folder.rglob("*") if each.is_file())
    return sum({each.st_ino: each.st_size for each in files}.values())


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def command(*words):
    commands.main([*map(str, words)], standalone_mode=False)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"))


def test_a_frozen_base_is_written_once_through_saves_and_resumes(run_dir, whole):
    crashed(run_dir, 5)
    (first,) = parts(run_dir)
    assert_equal(train(run_dir), whole)
    assert parts(run_dir) == [first]
    saves = [each for each in tracker.load(run_dir).events() if each.type == "checkpoint"]
    assert len(saves) == 5
    assert max(each.size for each in saves) < 0.05 * BASE_BYTES
    assert_equal(checkpoints.read(run_dir, "final")["model"], whole)


def test_plain_torch_gets_no_part_of_a_model(run_dir):
    train(run_dir, 2)
    for each in checkpoints.kept(run_dir):
        with pytest.raises(KeyError, match="objects"):
            torch.load(run_dir / each.path, weights_only=True)["objects"]


def unfreeze(run, model):
    model.requires_grad_()


def test_with_nothing_frozen_files_are_plain_and_final_repeats_no_bytes(run_dir):
    weights = train(run_dir, 2, unfreeze)
    final = torch.load(run_dir / checkpoints.find(run_dir, "final").path, weights_only=True)
    assert_equal(final["objects"]["model"], weights)
    assert len(checkpoints.kept(run_dir)) == 3
    assert bytes_on_disk(run_dir / "checkpoints") < 2.2 * BASE_BYTES
    assert_equal(train(run_dir, 3, unfreeze, resume=True), train(run_dir.parent / "b", 3, unfreeze))


CHANGES = {
    "nothing": lambda weight: None,
    "one number through .data": lambda weight: weight.data[501, 7].add_(1e-3),
    "one number through NumPy": lambda weight: weight.detach().numpy().__setitem__((3, 3), 0.25),
    "a zero": lambda weight: weight.data[3, 3].zero_(),
    "its sign": lambda weight: weight.data[3, 3].neg_(),
    "new memory": lambda weight: setattr(weight, "data", weight.data.clone()),
    "unfreezing": lambda weight: weight.requires_grad_(),
    "freezing": lambda weight: weight.requires_grad_(False),
}


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@settings(max_examples=8)
@given(st.lists(st.sampled_from(sorted(CHANGES)), min_size=7, max_size=7))
def test_every_checkpoint_has_the_bytes_of_its_step(tmp_path_factory, as_on_a_gpu, changes):
    run_dir, model, expected = tmp_path_factory.mktemp("changes"), make_model(), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    plugins = [{"checkpoint": {"every_steps": 1, "keep_periodic": None}}]
    with pytest.MonkeyPatch.context() as patch:
        if as_on_a_gpu:
            patch.setattr(snapshot, "_fill_on_host", snapshot._fill_from_devices)
        with tracker.start(run_dir, plugins=plugins, transient=["expected"]) as run:
            run.attach(model=model, optimizer=optimizer)
            for change in run.steps(changes):
                CHANGES[change](model[0].weight)
                optimizer.zero_grad()
                model(torch.randn(4, WIDTH)).square().mean().backward()
                optimizer.step()
                expected[run.step] = {k: v.numpy().tobytes() for k, v in model.state_dict().items()}
                run.log(val_loss=1 / run.step)  # which lends the buffers to a copy of the best
    for step, state in expected.items():
        found = checkpoints.read(run_dir, step)["model"]
        assert [key for key in state if found[key].numpy().tobytes() != state[key]] == []


def test_a_fork_a_copy_a_rewind_and_a_prune_each_stand_alone(run_dir, tmp_path, whole):
    crashed(run_dir)
    fork, copy = tracker.fork(run_dir, tmp_path / "fork", step=4), tmp_path / "copy"
    shutil.copytree(run_dir, copy)
    shutil.rmtree(run_dir)
    assert_equal(train(fork), whole)
    assert_equal(train(copy, rewind_to=4), whole)
    command("prune", copy, "--yes")
    assert_equal(checkpoints.read(copy)["model"], whole)
    assert len(parts(copy)) == 1


def test_a_part_goes_with_the_last_checkpoint_that_needs_it(run_dir):
    train(
        run_dir,
        5,
        lambda run, model: model.requires_grad_(run.step > 2) and model[2].requires_grad_(),
    )
    assert parts(run_dir) == []


def test_a_damaged_part_is_named_and_the_scripts_own_weights_stand_in(run_dir, whole, caplog):
    crashed(run_dir)
    (listed,) = checkpoints.find(run_dir).parts
    with (part := parts(run_dir)[0]).open("r+b") as file:
        file.seek(BASE_BYTES // 2)
        file.write(b"rot")
    checked = cli("check", run_dir)
    assert (checked.returncode, part.name in checked.stdout + checked.stderr) == (1, True)
    with pytest.raises(CheckpointError, match=part.name):
        checkpoints.read(run_dir)
    with pytest.raises(CheckpointError, match=f"{part.name} is damaged, and the script does not"):
        train(run_dir, seed=1)
    assert_equal(train(run_dir, plugins=[{"checkpoint": {"keep_last": 9}}]), whole)
    assert "will stand in for it" in caplog.text
    assert storage.matches(run_dir, listed), "the part itself is mended too"
    assert_equal(checkpoints.read(run_dir)["model"], whole)


def test_check_says_which_damage_a_run_can_do_without(run_dir):
    crashed(run_dir, 7, plugins=[{"checkpoint": {"last_every_epochs": 1, "keep_last": 9}}])
    abandoned = checkpoints.find(run_dir, 6).path
    with pytest.raises(Crash):
        train(run_dir, during=crash_at(5), rewind_to=4)
    (part,) = parts(run_dir)
    for file in (part, run_dir / abandoned):
        file.write_bytes(b"rot")
    lines = cli("check", run_dir).stdout.splitlines()
    (of_part,) = (each for each in lines if f"{part.name} does not match" in each)
    (of_abandoned,) = (each for each in lines if f"{abandoned} does not match" in each)
    assert of_part.endswith("a resume makes it again, if the script builds the same frozen weights")
    assert of_abandoned.endswith("so the run does not need it")


def test_the_evidence_of_a_resume_sees_one_trained_tensor_among_many_frozen_ones():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(500))).requires_grad_(False)
    for trained in (model[1].weight, model[250].bias):
        trained.requires_grad_(True)
        before = readings.of_weights({"model": model})
        trained.data += 1
        after = readings.of_weights({"model": model})
        assert [name for name in after if after[name] != before[name]] == ["the weights of 'model'"]


def test_a_lost_part_is_mended_although_some_of_its_tensors_are_trained_by_now(run_dir):
    def unfreeze_and_crash(run, model):
        model[0].weight.requires_grad_(run.step > 2)
        crash_at(7)(run, model)

    def make_wider(seed):
        model = original(seed)
        model.register_buffer("table", torch.arange(float(WIDTH**2)))
        return model

    original, plugins = make_model, [{"checkpoint": {"last_every_epochs": 1, "keep_last": 9}}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "make_model", make_wider)
        with pytest.raises(Crash):
            train(run_dir, during=unfreeze_and_crash, plugins=plugins)
        first = checkpoints.read(run_dir, 2)["model"]
        (part,) = parts(run_dir)
        part.unlink()
        assert "is missing; it is needed by" in cli("check", run_dir).stdout
        train(run_dir, plugins=plugins)
    assert_equal(checkpoints.read(run_dir, 2)["model"], first)


def test_load_best_takes_an_optimizer_that_has_got_more_parameters_since(run_dir):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer, weights = torch.optim.Adam(model[1].parameters()), []
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(model=model, optimizer=optimizer)
        for epoch in run.epochs(2):
            if epoch == 2:
                optimizer.add_param_group({"params": model[0].parameters()})
            for x in run.steps(torch.ones(2, 4)):
                model(x).sum().backward()
                optimizer.step()
            run.log(val_loss=epoch)
            weights.append({key: each.clone() for key, each in model.state_dict().items()})
        run.load_best()
    assert_equal(model.state_dict(), weights[0])
    assert (len(optimizer.param_groups), len(optimizer.state)) == (2, 0)
    optimizer.step()


def test_load_best_does_not_hide_an_optimizer_state_that_cannot_be_read(run_dir):
    def fail(optimizer, state):
        raise OSError("the disk has gone")

    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(model=model, optimizer=optimizer)
        for epoch in run.epochs(2):
            for x in run.steps(torch.ones(2, 4)):
                model(x).sum().backward()
                optimizer.step()
            run.log(val_loss=epoch)
        optimizer.register_load_state_dict_pre_hook(fail)
        with pytest.raises(tracker.errors.CheckpointError, match="the disk has gone"):
            run.load_best()
    assert len(optimizer.state) == 2


def test_shards_from_before_a_failed_save_are_not_taken_for_the_present_ones(run_dir):
    train(run_dir, 1)
    writer, shard, draft = Writer(0), torch.zeros(2**20), checkpoints.find(run_dir, "final")
    items = [SimpleNamespace(index=SimpleNamespace(fqn="shard"))]

    def save(name):
        named = draft.model_copy(update={"path": f"checkpoints/{name}.pt"})
        return writer.write_shards(run_dir, named, items, writer.shards.take({"shard": shard}))

    save("first")
    shard += 1
    with mock.patch.object(Sharing, "share", side_effect=OSError), pytest.raises(OSError):
        save("failed")
    (span,) = save("last").spans
    with (run_dir / span.path).open("rb") as file:
        assert torch.equal(tensor_files.read(file, span), shard)


def test_a_part_that_vanishes_under_a_live_run_is_written_again(run_dir, whole):
    def purge(run, model):
        if run.step == 4:
            run._parts.manager.wait()
            parts(run_dir)[0].unlink()

    train(run_dir, during=purge)
    assert_equal(checkpoints.read(run_dir)["model"], whole)


def test_a_url_gets_a_part_once_and_a_full_cache_drops_only_what_a_url_has(
    tmp_path, monkeypatch, whole
):
    def url(name):
        return f"file://{tmp_path}/store/{name}"

    def cached(name):
        return tmp_path / "second/mirrored/file" / tmp_path.relative_to("/") / "store" / name

    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "first"))
    crashed(url("a"))
    (part,) = parts(tmp_path / "store/a")
    sent = part.stat().st_mtime_ns
    monkeypatch.setenv("TRACKER_CACHE", str(tmp_path / "second"))
    assert_equal(train(url("a")), whole)
    assert [each.stat().st_mtime_ns for each in parts(tmp_path / "store/a")] == [sent]
    assert bytes_on_disk(tmp_path / "store/a") < 1.2 * BASE_BYTES

    train(url("lost"), 1)
    shutil.rmtree(tmp_path / "store/lost/checkpoints/parts")
    train(url("b"), 1)
    shutil.rmtree(cached("b") / "checkpoints/parts")
    monkeypatch.setenv("TRACKER_CACHE_GB", "0")
    train(url("b"), 2, resume=True)
    assert (len(parts(cached("a"))), len(parts(cached("lost"))), len(parts(cached("b")))) == (
        0,
        1,
        1,
    )
    assert_equal(train(url("a"), 5, resume=True), train(tmp_path / "longer", 5))


def test_trainable_weights_are_those_that_changed_since_the_run_began(run_dir, tmp_path, whole):
    crashed(run_dir)
    train(run_dir)
    command("weights", run_dir, "--trainable", "-o", tmp_path / "head.safetensors")
    found = load_file(tmp_path / "head.safetensors")
    assert (tmp_path / "head.safetensors").stat().st_mode == (
        run_dir / "config.yaml"
    ).stat().st_mode
    statistics = ["1.num_batches_tracked", "1.running_mean", "1.running_var"]
    assert sorted(found) == [*statistics, "2.bias", "2.weight"]
    (model := make_model()).load_state_dict(found, strict=False)
    assert_equal(model.state_dict(), whole)


def test_peft_itself_loads_the_adapter(run_dir, tmp_path):
    import peft

    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2))

    config = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"])
    model, x = peft.get_peft_model(base(), config), torch.randn(4, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(model=model, optimizer=optimizer)
        for _ in run.steps(range(3)):
            model(x).square().mean().backward()
            optimizer.step()
    command("weights", run_dir, "--trainable", "-o", tmp_path / "adapter")
    assert torch.equal(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")(x), model(x))
    model.save_pretrained(tmp_path / "theirs")
    assert_equal(
        *(load_file(tmp_path / n / "adapter_model.safetensors") for n in ("adapter", "theirs"))
    )


class Costly:
    def state_dict(self):
        time.sleep(0.3)
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("options", "most", "least"), [({}, 3, 1), ({"last_every_epochs": 1}, 5, 5)]
)
def test_costly_saves_come_less_often_unless_an_option_says_when(run_dir, options, most, least):
    with tracker.start(run_dir, plugins=[{"checkpoint": options | {"final": False}}]) as run:
        run.attach(costly=Costly())
        for _ in run.epochs(5):
            run._parts.manager.wait()
    assert (
        least <= sum(each.type == "checkpoint" for each in tracker.load(run_dir).events()) <= most
    )


def test_the_numbers_do_not_depend_on_when_saves_fall(run_dir, whole):
    always = [{"checkpoint": {"last_every_minutes": 1e-9}}, "alerts", "early_stop"]
    with suppress(Crash):
        train(run_dir, during=crash_at(6), plugins=always)
    assert checkpoints.find(run_dir).step == 5
    assert_equal(train(run_dir, plugins=always), whole)
