"""The hazards of saving a script's variables. ``test_generated_scripts.py`` has the usual ones."""

import copy
import itertools
import random
import signal
import sys
import threading
import time
import weakref
from collections import deque
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import random_split

import tracker
from support.jobs import Crash, points
from support.processes import python
from support.resuming import alerts, assert_exact, interrupted, learn, started
from tracker._cli import cli
from tracker.errors import CheckpointError, UsageError


def saved_bytes(folder):
    return b"".join(path.read_bytes() for path in (folder / "checkpoints").glob("*.pt"))


def test_variables_are_written_back_on_this_python():
    check = Path(__file__).with_name("frames_check.py")
    done = python("import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')", check)
    assert "Ran 7 tests" in done.stderr
    assert done.returncode == 0, done.stderr


LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.binary(max_size=2),
    st.text(max_size=1).map(np.str_),
    st.integers(0, 3).map(np.arange),
    st.integers(0, 3).map(torch.ones),
    st.floats(0, 1).map(np.float32),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.lists(inner, max_size=3).map(deque),
        st.dictionaries(st.sampled_from(["a", "b", 1, (2, 3)]), inner, max_size=3),
    ),
    max_leaves=6,
)


@settings(max_examples=25)
@given(VALUES, VALUES)
def test_any_plain_value_comes_back_whatever_was_there_at_first(tmp_path_factory, first, later):
    def script(folder, stop):
        run, _ = started(folder)
        bound, holder = copy.deepcopy(first), {"in place": copy.deepcopy(first)}
        with run:
            for _ in run.steps(range(2)):
                if run.step == 1:
                    bound = holder["in place"] = copy.deepcopy(later)
                learn(run, stop=stop)
        return repr((bound, holder))

    folder = tmp_path_factory.mktemp("run")
    assert interrupted(script, folder, 2) == repr((later, {"in place": later}))


class Memory:
    def __init__(self):
        self.items, self.latest = [], []

    def state_dict(self):
        return {"items": list(self.items)}

    def load_state_dict(self, state):
        self.items = list(state["items"])


ITEMS = [
    lambda t: torch.full((2,), t),
    lambda t: (torch.full((2,), t), float(t)),
    lambda t: (np.full(4, t), t % 2, np.full(4, -t)),
    lambda t: {"state": [np.full(1, t)], "reward": t},
    lambda t: (torch.full((2000,), t), [t]),
]


@pytest.mark.parametrize("attached", ["nothing", "the list", "its owner"])
def test_buffers_come_back_whoever_else_holds_their_items(tmp_path, attached):
    """A batch is a temporary, which is given up at some item if it is too large to be saved."""

    def script(folder, stop, seed):
        run, _ = started(folder)
        rng, memory = random.Random(seed), Memory()
        make, size, carries = ITEMS[seed % len(ITEMS)], rng.randint(3, 12), rng.random() < 0.5
        seen, recent, chosen, by_step, best = [], deque(maxlen=3), [], {}, None
        with run:
            run.attach(
                **{"the list": {"items": memory.items}, "its owner": {"memory": memory}}.get(
                    attached, {}
                )
            )
            for t in run.steps(range(9)):
                seen.append(repr(memory.latest))
                memory.items += [make(10 * t + n) for n in range(3)]
                batch = rng.sample(memory.items, min(size, len(memory.items)))
                recent.append(batch[0])
                memory.latest = memory.items[-2:]
                chosen.append(batch[-1] if carries or t % 2 else make(100 + t))
                by_step[t % 4], best = batch[0], batch[1:3] if t % 3 == 0 else best
                learn(run, stop=stop)
        return repr((memory.items, seen, recent, chosen, by_step, best))

    for seed in range(5):
        assert_exact(partial(script, seed=seed), tmp_path / str(seed), 6 + seed % 3)


def test_a_name_that_an_epoch_gives_to_other_data_leaves_that_data_whole(tmp_path):
    def script(folder, stop):
        run, _ = started(folder)
        stages = [{"pool": [1.0, 2.0], "scale": 1}, {"pool": [3.0, 4.0, 5.0, 6.0], "scale": 2}]
        stage, pool = stages[0], stages[0]["pool"]
        with run:
            for epoch in run.epochs(2):
                stage = stages[epoch - 1]
                pool = stage["pool"]
                for target in run.steps(each * stage["scale"] for each in [*pool] * stage["scale"]):
                    learn(run, target, stop)
        return stages

    assert_exact(script, tmp_path, 4, 8)


def test_a_list_may_become_a_pair_of_tensors(tmp_path):
    def script(folder, stop):
        run, _ = started(folder)
        hidden = []
        with run:
            for _ in run.steps(range(4)):
                hidden = (sum(hidden) + torch.ones(2), torch.ones(2))
                learn(run, hidden[0].sum(), stop)

    assert_exact(script, tmp_path, 3)


class Client:
    def __init__(self):
        self.rounds = 0


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (list, lambda item: item.append(1), len),
        (Client, lambda item: setattr(item, "rounds", item.rounds + 1), lambda item: item.rounds),
        (lambda: (torch.zeros(()), 0), lambda item: item[0].add_(1), lambda item: int(item[0])),
        (lambda: np.zeros(2), lambda item: np.add(item, 1, out=item), lambda item: int(item[0])),
    ],
)
def test_a_change_inside_one_item_of_a_long_list_is_saved(tmp_path, make, change, read):
    def script(folder, stop):
        run, _ = started(folder)
        items = [make() for _ in range(1200)]
        with run:
            for _ in run.steps(range(3)):
                change(items[7])
                learn(run, stop=stop)
        return read(items[7])

    assert interrupted(script, tmp_path, 3) == 3


@pytest.mark.parametrize("key", [0, 600])
def test_a_long_dict_keeps_its_new_order(tmp_path, key):
    def script(folder, stop):
        run, _ = started(folder)
        by_age = {n: n for n in range(1200)}
        with run:
            for _ in run.steps(range(3)):
                if run.step == 1:
                    by_age[key] = by_age.pop(key)
                learn(run, stop=stop)
        return list(by_age)[-1]

    assert interrupted(script, tmp_path, 3) == key


def test_aliases_stay_aliases_and_tensors_stay_where_they_are(tmp_path):
    def script(folder, stop):
        run, _ = started(folder)
        table = torch.zeros(2, 3)
        row, history, address = table[1], [], table.data_ptr()
        views = {"history": history}
        with run:
            for _ in run.steps(range(5)):
                row += 1
                views["history"].append(run.step)
                learn(run, table.sum() + len(history), stop)
        return table.tolist(), history, table.data_ptr() == address

    assert assert_exact(script, tmp_path, 3)[1:] == ([1, 2, 3, 4, 5], True)


def test_a_setting_stays_the_scripts_also_when_it_is_passed_on(run_dir):
    def one_epoch(run, scale, stop):
        for _ in run.steps(range(3)):
            run.log(scale=scale)
            learn(run, stop=stop)

    def script(scale, stop):
        with started(run_dir)[0] as run:
            for _ in run.epochs(1):
                one_epoch(run, scale, stop)

    with pytest.raises(Crash):
        script(1.5, 2)
    script(2.5, None)
    assert tracker.load(run_dir).metric("scale").values == [1.5, 2.5, 2.5]


def test_temporaries_data_secrets_and_transient_variables_stay_out(run_dir):
    run, _ = started(run_dir, transient=["cache"], config={"api_key": "from-the-config-1"})
    errors = []
    cache, dataset, key = {}, torch.ones(2**18), "given-before-the-loop"
    with pytest.raises(Crash), run:
        for _ in run.epochs(2):
            passed_on = [key]  # noqa: F841
            api_token = "renewed-" + str(run.epoch)  # noqa: F841
            for _ in run.steps(range(2)):
                logits = dataset * 2
                cache[run.step] = logits
                errors.append(f"step {run.step} sent from-the-config-1")
                learn(run, stop=4)
    data = saved_bytes(run_dir)
    assert len(data) < 2**18
    assert b"given-before" not in data
    assert b"renewed-" not in data
    assert (b"from-the-config" in data, b"step 1 sent ***" in data) == (False, True)


def test_transient_follows_an_object_under_another_name_and_warns_of_a_slip(run_dir, caplog):
    class Trainer:
        def fit(self, run, stop):
            for _ in run.steps(range(4)):
                self.cache.append(run.step)
                self.kept.append(run.step)
                learn(run, stop=stop)

    def script(folder, stop):
        trainer = Trainer()
        trainer.cache, trainer.kept = [], []
        with started(folder, transient=["trainer.cache", "cahce"])[0] as run:
            trainer.fit(run, stop)
        return trainer.cache, trainer.kept

    assert interrupted(script, run_dir, 3) == ([3, 4], [1, 2, 3, 4])
    assert caplog.messages == [
        "tracker: transient names 'cahce', but the script has no such variable"
    ]


def test_a_variable_over_the_limit_is_named_and_training_goes_on(run_dir, monkeypatch, caplog):
    monkeypatch.setattr("tracker._state.changes.MOST_BYTES", 2**16)
    run, _ = started(run_dir)
    cache, count = [], 0
    with run:
        for _ in run.steps(range(4)):
            cache.append(torch.ones(2**13))
            count += 1
    assert caplog.text.count("'cache' is not saved") == 1
    assert (tracker.load(run_dir).status, count) == ("finished", 4)


def test_odd_values_among_the_variables_harm_nothing(tmp_path):
    class Unbound:
        __class__ = property(lambda self: 1 / 0)

    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError(name)

        def __eq__(self, other):
            raise RuntimeError

    def script(folder, stop):
        run, _ = started(folder)
        proxy, gone, hostile = Unbound(), weakref.proxy(set()), Hostile()
        odd = [proxy, gone, hostile, torch.eye(2).to_sparse(), torch.ones(2, device="meta")]
        odd += [np.array([None]), np.zeros((0, 2)), torch.ones(2, dtype=torch.cfloat).conj(), odd]
        huge, cycle, count = 1, [], 0
        with run:
            for _ in run.epochs(2):
                for _ in run.steps(range(2)):
                    huge, count = huge << 5000, count + 1
                    cycle.append(cycle)
                    learn(run, count + len(cycle), stop)
        return cycle[0] is cycle

    assert assert_exact(script, tmp_path, 2, 4)


def test_a_clock_reading_of_another_process_is_not_put_back(run_dir):
    def script(folder, stop):
        run, _ = started(folder)
        began = last = time.monotonic()
        with run:
            for _ in run.steps(range(4)):
                fresh = last >= began
                last = time.monotonic()
                run.log(fresh=fresh)
                learn(run, stop=stop)

    interrupted(script, run_dir, 3)
    assert tracker.load(run_dir).metric("fresh").values == [1, 1, 1, 1]


@pytest.mark.parametrize("batches", [[1, 2, 3], torch.utils.data.DataLoader([1, 2, 3])])
def test_an_iterator_that_the_loop_makes_goes_on_where_it_was(tmp_path, batches):
    def script(folder, stop):
        with started(folder)[0] as run:
            for _ in run.steps(range(9)):
                if run.step % 3 == 1:
                    iterator = iter(batches)
                learn(run, next(iterator), stop)

    assert_exact(script, tmp_path, 3, 5, 7)


@pytest.mark.parametrize("declaration", ["pass", "global NAME"])
def test_a_renamed_variable_is_named_as_the_cause(run_dir, caplog, declaration):
    source = f"""
def script(folder, stop):
    {declaration}
    run, _ = started(folder, plugins=[dict(checkpoint=dict(last_every_steps=2))])
    NAME = 1.0
    with run:
        for _ in run.steps(range(6)):
            NAME *= 0.5
            learn(run, NAME, stop)
"""
    for name, stop in (("epsilon", 4), ("exploration", None)):
        exec(source.replace("NAME", name), namespace := dict(globals()))
        with pytest.raises(Crash) if stop else threading.Lock():
            namespace["script"](run_dir, stop)
    (resume,) = tracker.load(run_dir).resumes
    assert resume.verdict == "diverged"
    assert "'epsilon' was not restored" in resume.message
    assert "'epsilon' was not restored" in caplog.text


def test_what_cannot_be_saved_is_marked_everywhere_with_its_cause(run_dir):
    def script(folder, stop):
        run, _ = started(folder, plugins=[{"checkpoint": {"last_every_steps": 2}}, "stats"])
        simulator = itertools.cycle([1, 2, 3])
        with run:
            for _ in run.steps(range(8)):
                learn(run, next(simulator), stop)

    interrupted(script, run_dir, 4)
    (message,) = alerts(run_dir)
    assert "'simulator' was not saved (cycle)" in message
    assert tracker.load(run_dir).status == "finished"
    shown = [CliRunner().invoke(cli, [each, str(run_dir)]).output for each in ("ls", "show")]
    assert all(message in text for text in (*shown, (run_dir / "Stats").read_text()))


def test_a_rewind_to_before_an_inexact_resume_takes_the_mark_away(run_dir):
    def script(folder, stop):
        run, _ = started(folder, plugins=[{"checkpoint": {"every_steps": 2}}])
        with run:
            for _ in run.steps(range(8)):
                learn(run, random.SystemRandom().random(), stop)

    interrupted(script, run_dir, 4)
    assert "diverged" in CliRunner().invoke(cli, ["ls", str(run_dir)]).output
    CliRunner().invoke(cli, ["rewind", str(run_dir), "--to", "2"])
    assert "diverged" not in CliRunner().invoke(cli, ["ls", str(run_dir)]).output


@pytest.fixture
def library(monkeypatch):
    """An installed package with a vector of environments."""
    module = ModuleType("some_simulator")
    module.__file__ = str(Path(torch.__file__).parents[1] / "some_simulator.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    source = """
import numpy as np

class Env:
    def __init__(self, seed):
        self.rng, self.state, self.render = np.random.default_rng(seed), None, lambda: None

    def step(self):
        self.state = self.rng.normal(size=2) + (0 if self.state is None else self.state)
        return self.state.sum()

class Vector:
    def __init__(self):
        self.envs = [Env(0), Env(1)]
"""
    exec(source, vars(module))
    return module


def test_attach_takes_containers_generators_and_a_librarys_objects(tmp_path, library):
    def script(folder, stop):
        run, _ = started(folder)
        envs, buffer, rng, total = (
            library.Vector(),
            deque(maxlen=3),
            random.Random(1),
            torch.zeros(1),
        )
        first = envs.envs[0]
        run.attach(envs=envs, buffer=buffer, rng=rng, total=total)
        restored = len(buffer)
        with run:
            for _ in run.steps(range(6)):
                buffer.append(sum(env.step() for env in envs.envs))
                total += rng.choice(buffer)
                learn(run, total, stop)
        assert restored == (3 if run.resumed else 0)
        return first is envs.envs[0], list(buffer)

    _, buffer = assert_exact(script, tmp_path, 4)
    states = tracker.checkpoints.read(tmp_path / "cut")
    assert states["buffer"] == buffer
    assert states["envs"]["envs"][1]["state"].shape == (2,)
    tracker.checkpoints.restore(tmp_path / "cut", buffer=(again := deque(maxlen=3)))
    assert list(again) == buffer


def test_a_simulator_that_matters_only_at_the_next_epoch_is_caught(run_dir, library):
    def script(stop):
        run, _ = started(run_dir, plugins=["checkpoint"])
        env = library.Env(0)
        with run:
            for _ in run.epochs(3):
                rollout = env.step()
                for _ in run.steps(range(8)):
                    learn(run, rollout)
                    if run.step == stop:
                        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        script(9)
    script(None)
    (message,) = alerts(run_dir)
    assert "diverged: at step 17" in message
    assert "Possible causes: 'env' was not saved (Env)" in message


@pytest.mark.parametrize("value", [3, (1, 2), threading.Lock(), len])
def test_what_cannot_be_restored_in_place_is_refused_at_attach(run_dir, value):
    with tracker.start(run_dir, plugins=[]) as run, pytest.raises(UsageError, match="in place"):
        run.attach(value=value)


class Average:
    def __init__(self, device="cpu"):
        self.shadow = torch.zeros(2, device=device)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_state_goes_into_the_tensors_that_exist(run_dir, device):
    def script(folder, stop):
        model, average = nn.Linear(2, 1, device=device), Average(device)
        rate = torch.tensor(0.1, device=device)
        optimizer = torch.optim.Adam(model.parameters(), rate, capturable=device == "cuda")
        static_input, group = torch.ones(2, device=device), optimizer.param_groups[0]

        def step():
            model(static_input).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            average.shadow += 1
            static_input.add_(1)

        def addresses():
            moments = optimizer.state[model.weight].values()
            tensors = (optimizer.param_groups[0]["lr"], *moments, model.weight.grad)
            return [each.data_ptr() for each in (*tensors, average.shadow, static_input)]

        with tracker.start(folder, plugins=[{"checkpoint": {"last_every_steps": 1}}]) as run:
            run.attach(model=model, optimizer=optimizer, average=average)
            step()  # the warm-up before a graph's capture
            captured = addresses()
            for _ in run.steps(range(4)):
                step()
                if run.step == stop:
                    raise Crash
        assert addresses() == captured
        assert optimizer.param_groups[0] is group
        return average.shadow.tolist(), static_input.tolist()

    assert interrupted(script, run_dir, 3) == ([5, 5], [6, 6])


def test_an_objects_tensors_come_back_on_the_device_that_they_are_on_now(run_dir):
    for average in (Average(), Average("meta")):
        with tracker.start(run_dir, plugins=["checkpoint"], resume=True) as run:
            run.attach(average=average)
    assert average.shadow.is_meta


@pytest.mark.parametrize("placeholder", [None, torch.empty(0), "not registered"])
def test_a_buffer_that_the_first_batch_makes_is_restored(tmp_path, placeholder):
    def script(folder, stop):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        if not isinstance(placeholder, str):
            model.register_buffer("center", placeholder)
        with tracker.start(folder, plugins=[{"checkpoint": {"last_every_steps": 1}}]) as run:
            run.attach(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
            for _ in run.steps(range(4)):
                if run.step == 1:
                    model.register_buffer("center", torch.randn(3))
                learn(run, model.center.sum(), stop)
        return model.center.tolist()

    assert_exact(script, tmp_path, 3)


def test_gradients_that_another_models_loss_left_are_kept(tmp_path):
    def script(folder, stop):
        run, critic = started(folder)
        actor = nn.Linear(2, 2)
        optimizers = run.attached["optimizer"], torch.optim.SGD(actor.parameters(), 0.1)
        with run:
            for _ in run.steps(range(5)):
                for sign, optimizer in zip((1, -1), optimizers, strict=True):
                    (sign * critic(actor(torch.randn(2))).tanh()).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                if run.step == stop:
                    raise Crash
        return actor.weight.tolist(), critic.weight.tolist()

    assert_exact(script, tmp_path, 3)


def test_gradients_that_were_applied_are_not_saved(run_dir):
    model = nn.Linear(256, 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tracker.start(run_dir, plugins=["checkpoint"]) as run:
        run.attach(model=model, optimizer=optimizer)
        for _ in run.steps(range(2)):
            model(torch.ones(256)).sum().backward()
            optimizer.step()
    assert tracker.checkpoints.find(run_dir).size < 1.3 * model.weight.nbytes


def test_an_unseeded_random_split_stays_as_it_was(run_dir):
    def script(folder, stop):
        unseeded = torch.Generator().manual_seed(random.SystemRandom().getrandbits(60))
        train, valid = random_split(range(60), [40, 20], unseeded)
        with started(folder)[0] as run:
            for _ in run.epochs(2):
                for item in run.steps(train, limit=3):
                    run.log(item=item)
                    learn(run, stop=stop)
        return list(train), list(valid)

    train, valid = interrupted(script, run_dir, 2, 5)
    assert tracker.load(run_dir).metric("item").values == 2 * train[:3]
    assert sorted(train + valid) == list(range(60))


def test_a_split_by_hand_that_is_drawn_again_is_refused_and_nothing_is_lost(run_dir):
    def script(seed, stop):
        rows = torch.arange(60.0)[torch.randperm(60, generator=torch.Generator().manual_seed(seed))]
        train, held_out = rows[:40], rows[40:]  # noqa: F841
        with started(run_dir, plugins=[{"checkpoint": {"last_every_steps": 2}}])[0] as run:
            for item in run.steps(train):
                learn(run, item / 60, stop)

    with pytest.raises(Crash):
        script(1, 3)
    before = points(run_dir), tracker.load(run_dir).status
    with pytest.raises(CheckpointError, match=r"'train', 'held_out' divide .* fixed seed"):
        script(2, None)
    assert (points(run_dir), tracker.load(run_dir).status) == before
    script(1, None)
    assert alerts(run_dir) == []


def with_reference(folder, stop):
    run, model = started(folder)
    reference = copy.deepcopy(model).half().requires_grad_(False)
    with run:
        for _ in run.steps(range(6)):
            learn(run, reference.weight.sum().float(), stop)
    return model.weight.tolist()


def test_a_reference_that_is_copied_after_attach_is_the_first_one(tmp_path):
    assert_exact(with_reference, tmp_path, 3, 5)


def test_a_reference_that_is_too_large_to_save_is_refused(run_dir, monkeypatch):
    monkeypatch.setattr("tracker._state.inputs.MOST_COPIED_BYTES", 0)
    with pytest.raises(CheckpointError, match=r"'reference' was a copy .* before run\.attach"):
        interrupted(with_reference, run_dir, 3)
    assert [step for step, _ in points(run_dir)["loss"]] == [1, 2, 3]


def test_a_checkpoint_builds_no_class_of_a_library_that_was_not_attached():
    from tracker._state.decoding import Decoder
    from tracker._state.encoding import Unsavable

    table = [{"class": ("subprocess", "Popen"), "fixed": False, "parts": {}, "rebuildable": True}]
    with pytest.raises(Unsavable, match="Popen"):
        Decoder(table).value(["entry", 0])
