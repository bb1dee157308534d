import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from support.federation import (
    IMPRINT,
    Probe,
    Tapped,
    blobs,
    constant,
    events,
    flat,
    hospitals,
    network,
    train,
)
from tracker.errors import UsageError
from tracker.events import ClientFailure, ClientResult
from tracker.training.federated._messages import Answer, Pad, Refusal


def test_each_bad_client_is_named_and_the_round_goes_on(tmp_path, secure):
    def mute(name, *_):
        return Answer(Refusal("no_answer", "silence").failure) if name == "5" else None

    poisoned = blobs(5)
    poisoned.tensors[0][0, 0] = torch.nan
    clients = [*hospitals(2), blobs(0), blobs(5), poisoned, blobs(5)]
    transport = Tapped(network(), clients, fault=mute, secure=secure, rounds=2)
    transport.clients["3"].model = lambda: nn.Sequential(
        nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3)
    )
    record = transport.serve(tmp_path / "mixed")

    failures = {e.client: e for e in events(record, ClientFailure) if e.step == 2}
    kinds = {"2": "empty", "3": "shape", "4": "non_finite", "5": "no_answer"}
    assert {name: each.kind for name, each in failures.items()} == kinds
    assert failures["3"].message == "its '0.weight' is float32 [9, 4], not float32 [8, 4]"
    train(tmp_path / "good", alone := network(), hospitals(2), secure=secure, rounds=2)
    assert torch.equal(flat(transport.model), flat(alone))


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda a: Answer(a.reply, {}), "shape"),
        (lambda a: Answer(a.reply, {**a.tensors, "more": torch.zeros(1)}), "shape"),
        (lambda a: Answer(a.reply, {k: v.reshape(-1, 1) for k, v in a.tensors.items()}), "shape"),
        (lambda a: Answer(a.reply, {k: v.double() for k, v in a.tensors.items()}), "shape"),
        (lambda a: Answer(Pad(pad=bytes(32))), "error"),
    ],
)
def test_the_server_checks_what_it_is_sent(run_dir, secure, change, kind):
    def fault(name, request, answer):
        return change(answer) if name == "0" and request.type == "train" else None

    clients = [constant(100, 1), constant(1, 1), constant(3, 1)]
    transport = Tapped(Probe(), clients, IMPRINT, fault, secure=secure)
    record = transport.serve(run_dir)
    assert [(each.client, each.kind) for each in events(record, ClientFailure)] == [("0", kind)]
    assert transport.model.running_mean.item() == pytest.approx(2)


def test_clients_keep_their_names(run_dir):
    names = ["St. Mary's <b>", "hôpital/nord"]
    record = train(run_dir, network(), dict(zip(names, hospitals(2), strict=True)))
    assert [each.client for each in events(record, ClientResult)] == names


@pytest.mark.parametrize(
    ("clients", "options", "message"),
    [
        ([], {}, "there are no clients"),
        (blobs(4), {}, "split_iid deals one dataset"),
        ([DataLoader(blobs(4))], {}, "client '0' is a DataLoader"),
        ([None], {}, "client '0' is a NoneType"),
        ({"": blobs(4)}, {}, "a client is named ''"),
        (hospitals(1), {"secure": True}, "needs two clients"),
        (hospitals(2), {"rounds": -1}, "rounds is -1"),
        (hospitals(2), {"local_epochs": 0}, "local_epochs is 0"),
        (hospitals(2), {"precision": 64}, "precision is 64"),
        (hospitals(2), {"proximal": float("nan")}, "proximal is nan"),
        (hospitals(2), {"weighting": "size"}, "'examples' or 'equal'"),
        (hospitals(2), {"clients_per_round": 3}, "clients_per_round is 3 with 2 clients"),
        (hospitals(3), {"clients_per_round": 2, "min_clients": 3}, "a round has 2 clients"),
        (hospitals(2), {"aggregate": "median"}, "give a function"),
        (hospitals(2), {"aggregate": lambda *_: {}}, "gave no '0.weight' of shape [8, 4]"),
        (hospitals(2), {"aggregate": lambda *_: {}, "secure": True}, "accepts_mean"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cure(run_dir, clients, options, message):
    model = network()
    with pytest.raises(UsageError, match=re.escape(message)):
        train(run_dir, model, clients, **options)
    assert torch.equal(flat(model), flat(network()))
