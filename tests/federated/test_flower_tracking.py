"""``track`` and ``timed`` around Flower's own FedAvg."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import tracker
from support.federation import events
from support.flower import Link
from tracker.events import ClientFailure, ClientResult, EpochEnd, RoundEnd
from tracker_integrations.flower import timed, track

pytestmark = pytest.mark.usefixtures("sites")

NODES = [{"client": "a", "n": 10, "loss": 1.0}, {"partition-id": 7, "n": 30, "loss": 0.5}]


def client_app(mods):
    app = ClientApp(mods=mods)

    def reply(message, context, scale, **records):
        node = context.node_config
        metrics = MetricRecord(
            {"num-examples": node["n"], "loss": scale * node["loss"], "curve": [1, 2]}
        )
        return Message(RecordDict({"metrics": metrics, **records}), reply_to=message)

    @app.train()
    def train(message, context):
        [weights] = message.content["arrays"].to_numpy_ndarrays()
        return reply(
            message, context, 1, arrays=ArrayRecord([weights + context.node_config["loss"]])
        )

    @app.evaluate()
    def evaluate(message, context):
        return reply(message, context, 2)

    return app


def play(run_dir, link, plugins=(), rounds=2, **strategy):
    with tracker.start(run_dir, plugins=plugins) as run, track(run, link) as grid:
        result = FedAvg(**strategy).start(grid, ArrayRecord([np.zeros(100)]), num_rounds=rounds)
    return result.arrays.to_numpy_ndarrays()[0][0], tracker.load(run_dir)


def test_each_client_and_round_is_recorded_and_the_result_is_untouched(run_dir):
    def mute(node, message, reply):
        return None if "silent" in node else reply

    link = Link(client_app([timed]), [*NODES, {"broken": True}, {"silent": True}], mute)
    weight, record = play(run_dir, link)
    assert weight == pytest.approx(2 * 0.625)
    assert list(record.metric("train/loss").steps) == [1, 2]
    assert list(record.metric("train/loss").values) == pytest.approx([0.625] * 2)
    assert list(record.metric("valid/loss").values) == pytest.approx([1.25] * 2)

    results = {each.client: each for each in events(record, ClientResult) if each.step == 2}
    assert {name: (each.examples, each.values) for name, each in results.items()} == {
        "a": (10, {"loss": 1.0, "valid/loss": 2.0}),
        "7": (30, {"loss": 0.5, "valid/loss": 1.0}),
    }
    costs = results["a"].costs
    assert costs.compute_seconds > 0
    assert 800 < costs.bytes_up < 1600 < costs.bytes_down
    broken, silent = map(str, list(link.nodes)[2:])
    failed = {(each.client, each.kind) for each in events(record, ClientFailure)}
    assert failed == {(broken, "error"), (silent, "no_answer")}
    ends = events(record, RoundEnd | EpochEnd)
    assert [each.type for each in ends] == ["round_end", "epoch_end"] * 2
    assert (ends[2].clients, ends[2].failed, ends[2].examples) == (2, 2, 40)
    assert ends[2].total.bytes_down == ends[0].costs.bytes_down + ends[2].costs.bytes_down


def test_without_the_mod_or_evaluation_clients_go_by_node_id(run_dir):
    link = Link(client_app([]), NODES)
    _, record = play(run_dir, link, fraction_evaluate=0.0)
    assert {each.client for each in events(record, ClientResult)} == set(map(str, link.nodes))
    assert [each.step for each in events(record, RoundEnd)] == [1, 2]


def test_a_plugin_that_stops_the_run_does_not_disturb_the_strategy(run_dir):
    link, plugins = Link(client_app([]), NODES), [{"early_stop": {"patience": 1}}]
    weight, record = play(run_dir, link, plugins, rounds=4)
    assert weight == pytest.approx(4 * 0.625)
    assert [each.step for each in events(record, RoundEnd)] == [1, 2]
    assert record.metric("valid/loss").steps == [1, 2]
