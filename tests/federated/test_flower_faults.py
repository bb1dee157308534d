"""The written app, with nodes that misbehave. test_flower_deployment.py has the real network."""

import json
import math

import numpy as np
import pytest
import torch
from flwr.app import Array, Error, Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tracker
from support.federation import events
from support.flower import final_weights, run_app
from tracker.errors import ClientError
from tracker.events import ClientFailure, ClientResult, RoundEnd
from tracker.training._config import load
from tracker.training.federated._messages import Refusal, Update
from tracker_integrations.flower import _wire

BOTH = [{"client": "st.mary"}, {"client": "north"}]
modes = pytest.mark.parametrize("secure", ["false", "true"], ids=["plain", "secure"])


def failures(run_dir):
    return [(e.step, e.client, e.kind) for e in events(tracker.load(run_dir), ClientFailure)]


def training(node, message, name="north"):
    return node["client"] == name and message.metadata.message_type == "train"


@modes
def test_numbered_clients_are_dealt_and_drawn_as_in_one_process(sites, tmp_path, secure):
    settings = [
        *("federated.clients=3", "federated.split=dirichlet", "federated.clients_per_round=2"),
        *("federated.rounds=3", f"federated.secure={secure}", "recipe.freeze=1"),
    ]
    load(sites, [f"run={tmp_path / 'here'}", *settings]).train()
    nodes = [{"client": 2}, {"partition-id": 0}, {"client": "1"}]
    run_app(sites, tmp_path / "there", nodes, *settings, "federated.client_metrics=true")
    weights = [final_weights(tmp_path / name) for name in ("here", "there")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    here, there = (
        events(tracker.load(tmp_path / name), ClientResult) for name in ("here", "there")
    )
    assert [(e.client, e.values) for e in here] == [(e.client, e.values) for e in there]


@modes
def test_a_run_that_lost_its_clients_resumes_exactly(sites, tmp_path, secure):
    def vanish(link, node, message, reply):
        second = message.content and '"round":2' in message.content["header"]["json"]
        return Message(Error(5, "node unavailable"), reply_to=message) if second else reply

    mode = f"federated.secure={secure}"
    load(sites, [f"run={tmp_path / 'here'}", mode]).train()
    with pytest.raises(ClientError, match="too few clients in round 2"):
        run_app(sites, tmp_path / "there", BOTH, mode, fault=vanish)
    assert failures(tmp_path / "there") == [(2, "north", "no_answer"), (2, "st.mary", "no_answer")]
    run_app(sites, tmp_path / "there", BOTH, mode)
    weights = [final_weights(tmp_path / name) for name in ("here", "there")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.fixture
def clock():
    """Waits pass at once, so that a generous timeout takes no time."""

    class Clock:
        now = 0.0
        perf_counter = monotonic = classmethod(lambda cls: cls.now)

        @classmethod
        def sleep(cls, seconds):
            cls.now += 100 * seconds

    return Clock


def test_a_silent_node_is_named_and_its_wait_is_not_communication(sites, run_dir, clock):
    def mute(link, node, message, reply):
        return None if training(node, message) else reply

    link = run_app(sites, run_dir, BOTH, fault=mute, clock=clock)
    assert failures(run_dir) == [(1, "north", "no_answer"), (2, "north", "no_answer")]
    last = events(tracker.load(run_dir), RoundEnd)[-1]
    assert last.clients == 1
    assert last.total.communication_seconds < 3600 < clock.now
    assert all(message.metadata.ttl > 3600 for message in link.sent)


def test_an_absent_client_is_waited_for_once_and_joins_when_it_comes(sites, run_dir, clock, caplog):
    def arrive(link, node, message, reply):
        if message.content and '"round":2' in message.content["header"]["json"]:
            link.connect({"client": "north"})
        return reply

    settings = ["federated.rounds=3", "federated.timeout=900"]
    run_app(sites, run_dir, BOTH[:1], *settings, fault=arrive, clock=clock)
    assert failures(run_dir) == [(1, "north", "no_answer"), (2, "north", "no_answer")]
    assert [each.clients for each in events(tracker.load(run_dir), RoundEnd)] == [1, 1, 2]
    assert 900 < clock.now < 1800
    assert "waiting up to 900 s for the clients ['north']" in caplog.text


def test_strangers_and_doubles_take_no_part(sites, run_dir, caplog):
    link = run_app(sites, run_dir, [*BOTH, {"client": "north"}, {"client": "east"}, {}])
    trained = {m.metadata.dst_node_id for m in link.sent if m.metadata.message_type == "train"}
    assert sorted(link.nodes[node].node_config["client"] for node in trained) == [
        "north",
        "st.mary",
    ]
    told = caplog.text
    assert "another Flower node is client 'north'" in told
    assert "the config has no client 'east'" in told
    assert "start it with --node-config" in told


@pytest.mark.parametrize(
    ("arrays", "kind", "words"),
    [
        (
            {"x": np.zeros((4, 4)), "y": np.arange(4)},
            "shape",
            "is float32 [4, 8], not float32 [3, 8]",
        ),
        ({"x": np.full((4, 4), 1e38), "y": np.arange(4) % 3}, "non_finite", "NaN or infinity"),
        (None, "error", "the node's log has the rest"),
    ],
)
def test_a_node_with_bad_data_is_named_and_its_paths_stay_with_it(
    sites, run_dir, capfd, arrays, kind, words
):
    path = sites.with_name("jane-doe.npz")
    if arrays:
        np.savez(path, **arrays)
    run_app(sites, run_dir, [BOTH[0], {"client": "north", "data": str(path)}], "federated.rounds=1")
    [failure] = events(tracker.load(run_dir), ClientFailure)
    assert (failure.client, failure.kind) == ("north", kind)
    assert words in failure.message
    assert "jane-doe" not in failure.message
    assert ("jane-doe" in capfd.readouterr().err) == (arrays is None)


def test_a_nodes_own_folder_keeps_the_spelling_of_its_classes(sites, run_dir):
    for name in ("no", "yes"):
        (sites.parent / "scans" / name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(sites.parent / "scans" / name / "0.png")
    sites.write_text(
        "model: {name: linear, input_shape: [3, 2, 2], classes: 2}\nplugins: []\n"
        "federated: {rounds: 1, clients: {north: {path: /absent, size: 2, classes: [no, yes]}}}"
    )
    run_app(sites, run_dir, [{"client": "north", "data": str(sites.parent / "scans")}])
    assert [each.examples for each in events(tracker.load(run_dir), ClientResult)] == [2]


def test_a_nodes_own_data_is_not_ignored_in_silence(sites, run_dir):
    run_app(sites, run_dir, [{"client": 0}, {"client": 1, "data": "mine"}], "federated.clients=2")
    assert "list the clients by name" in events(tracker.load(run_dir), ClientFailure)[0].message


def rewrite(**fields):
    def change(content):
        header = content["header"]
        header["json"] = json.dumps(json.loads(header["json"]) | fields)

    return change


def replace(*array):
    return lambda content: content["tensors"].update({"0.bias": Array(*array)})


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (RecordDict.clear, "error"),
        (rewrite(examples=-5), "error"),
        (rewrite(examples=10**400), "error"),
        (rewrite(spent={"compute": math.nan}), "error"),
        (rewrite(means={"loss": [1, math.inf]}), "error"),
        (rewrite(padding="x" * 2**24), "error"),
        (replace("float32", (2**30, 2**30), "tracker.raw", bytes(32)), "shape"),
        (replace("float32", (2**30, 2**30, 2**30, 0), "tracker.raw", b""), "shape"),
        (replace("float32", (-2, -4), "tracker.raw", bytes(32)), "shape"),
        (replace("object", (8,), "numpy.ndarray", b"cos\nabort\n(tR."), "shape"),
        (replace("float32", (8,), "tracker.raw", b"\xff" * 32), "non_finite"),
    ],
)
def test_a_malformed_reply_fails_its_sender_alone(sites, run_dir, change, kind):
    def spoil(link, node, message, reply):
        if training(node, message):
            change(reply.content)
        return reply

    run_app(sites, run_dir, BOTH, "federated.rounds=1", "plugins=[]", fault=spoil)
    assert failures(run_dir) == [(1, "north", kind)]
    assert [each.client for each in events(tracker.load(run_dir), ClientResult)] == ["st.mary"]


@given(st.sampled_from(sorted(_wire._TYPES)), st.lists(st.integers(0, 3), max_size=3), st.data())
def test_a_tensor_crosses_the_wire_whole_or_not_at_all(kind, shape, data):
    tensor = torch.arange(math.prod(shape)).reshape(shape).to(getattr(torch, kind))
    content = _wire.pack(Update(examples=1), {"w": tensor})
    torch.testing.assert_close(_wire.unpack(content, _wire.REPLIES)[1]["w"], tensor, rtol=0, atol=0)
    content["tensors"]["w"].data += data.draw(st.binary(min_size=1, max_size=9))
    with pytest.raises(Refusal, match="does not match its bytes"):
        _wire.unpack(content, _wire.REPLIES)
