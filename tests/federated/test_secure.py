"""What the server sees in secure mode, and what it cannot."""

import hashlib
import hmac
import math

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from support.federation import (
    IMPRINT,
    Broken,
    Probe,
    Tapped,
    constant,
    events,
    flat,
    hospitals,
    network,
    train,
)
from tracker.errors import ClientError
from tracker.events import ClientFailure, ClientResult, RoundEnd
from tracker.training.federated import _masks
from tracker.training.federated._messages import (
    Answer,
    Exchange,
    KeyRequest,
    Refusal,
    TrainRequest,
    UnlockRequest,
)
from tracker.training.federated._weights import copy_of, layout_of

SILENCE = Answer(Refusal("no_answer", "it did not answer").failure)


def secure_mean(values, shares, precision=32):
    secrets = [_masks.fresh_secret() for _ in values]
    exchange = Exchange(id=bytes(32), keys=list(map(_masks.public_key, secrets)), examples=1)
    total = _masks.MaskedSum(layout_of({"w": values[0]}))
    uploads = [
        _masks.mask(secret, exchange, {"w": value}, share, precision, {})
        for secret, value, share in zip(secrets, values, shares, strict=True)
    ]
    for upload in uploads:
        total.add(upload.words, {})
    lock = _masks.open_lock(uploads[0].seals[-1], uploads[-1].pad, uploads[0].digest)
    return total.reveal(lock, precision)[0]["w"]


def test_it_is_within_1e_7_of_the_plain_mean(tmp_path, count):
    plain, secure = network(nn.BatchNorm1d(8)), network(nn.BatchNorm1d(8))
    train(tmp_path / "plain", plain.double(), doubles(count))
    train(tmp_path / "secure", secure.double(), doubles(count), secure=True)
    assert 0 < (flat(secure) - flat(plain)).abs().max() <= count * 2**-33 < 1e-7


def doubles(count):
    clients = hospitals(count)
    for each in clients:
        each.tensors = (each.tensors[0].double(), each.tensors[1])
    return clients


@given(
    st.lists(st.tuples(st.floats(-1, 1), st.integers(1, 10**6)), min_size=2, max_size=5),
    st.integers(8, 56),
)
def test_any_values_in_range_sum_without_wrapping(clients, precision):
    edge = math.nextafter(_masks.limit(precision), 0)
    total = sum(n for _, n in clients)
    values = [torch.tensor([x * edge, edge, -edge, x], dtype=torch.float64) for x, _ in clients]
    expected = sum(value * n for value, (_, n) in zip(values, clients, strict=True)) / total
    result = secure_mean(values, [n / total for _, n in clients], precision)
    rounding = len(clients) * 2.0 ** -(precision + 1)
    assert (result - expected)[:3].abs().max() <= rounding + edge * 1e-14
    assert (result - expected)[3].abs() <= rounding + 1e-14


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.bool])
def test_other_types_and_tensors_longer_than_a_block(dtype):
    values = [(torch.arange(40_001) % period).to(dtype) for period in (3, 7)]
    expected = 0.25 * values[0].double() + 0.75 * values[1].double()
    assert torch.equal(secure_mean(values, [0.25, 0.75]), expected)


def test_the_mask_is_x25519_then_hkdf_then_aes_ctr():
    def expand(key, info):
        return hmac.digest(key, info + b"\x01", hashlib.sha256)

    first, second, salt = bytes(range(32)), bytes(range(32, 64)), b"s" * 32
    ours, theirs = map(X25519PrivateKey.from_private_bytes, (first, second))
    keys = [each.public_key().public_bytes_raw() for each in (ours, theirs)]
    extracted = hmac.digest(salt, ours.exchange(theirs.public_key()), hashlib.sha256)
    key = expand(expand(extracted, b"tracker secure sum 1" + b"".join(sorted(keys))), b"weights")
    counters = b"".join(block.to_bytes(16) for block in range(20_000))
    stream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)

    exchange = Exchange(id=salt, keys=keys, examples=1)
    upload = _masks.mask(second, exchange, {"w": torch.ones(40_000)}, 0.5, 32, {})
    assert np.array_equal(upload.words.numpy(), 2**31 - np.frombuffer(stream, "<i8"))


def test_precision_can_be_set(run_dir, count):
    model = Probe()
    train(run_dir, model, [constant(0.7, 1)] * count, IMPRINT, secure=True, precision=8)
    assert model.running_mean.item() == count * round(0.7 / count * 256) / 256


def test_a_value_out_of_range_is_refused_and_fits_at_a_lower_precision(tmp_path, count):
    model, clients = Probe(), [constant(2**32, 1), *[constant(2, 1)] * count]
    record = train(tmp_path / "32", model, clients, IMPRINT, secure=True)
    [failure] = events(record, ClientFailure)
    assert (failure.client, failure.kind) == ("0", "out_of_range")
    assert "'running_mean' is past ±2.15e+09" in failure.message
    assert model.running_mean.item() == pytest.approx(2)
    train(tmp_path / "24", model, clients, IMPRINT, secure=True, precision=24)
    assert model.running_mean.item() == pytest.approx((2**32 + 2 * count) / (count + 1))


def looks_uniform(words):
    """Each byte of a word by chi-square, and the words by Kolmogorov-Smirnov.

    The keys cannot be seeded, so the level is one at which a true uniform never fails in practice.
    """
    columns = words.view(np.uint8).reshape(-1, 8).T
    levels = [stats.chisquare(np.bincount(each, minlength=256)).pvalue for each in columns]
    return min(*levels, stats.kstest(words.view(np.uint64) / 2.0**64, "uniform").pvalue) > 1e-9


def test_an_upload_is_uniform_and_new_each_time_while_the_result_is_identical(tmp_path, count):
    runs = []
    for name in ("first", "second"):
        model = network(nn.Linear(8, 600), nn.Linear(600, 8))
        runs.append(Tapped(model, hospitals(count), secure=True))
        runs[-1].serve(tmp_path / name)
    first, second = ([a.tensors["masked"].numpy() for *_, a in r.answers("train")] for r in runs)
    assert torch.equal(flat(runs[0].model), flat(runs[1].model))
    for client in (0, count - 1):
        assert looks_uniform(first[client])
        assert looks_uniform(first[client] - second[client])
    assert not looks_uniform((flat(runs[0].model) * 2**32).long().numpy())


def test_a_dropout_redoes_the_exchange_and_its_late_answer_reveals_nothing(run_dir, count):
    def late(name, request, _):
        return SILENCE if name == "1" and request.type == "train" else None

    model = Probe()
    model.register_buffer("padding", torch.zeros(5000))
    clients = [constant(2, 1), constant(1000, 1), *[constant(2, 1)] * (count - 1)]
    transport = Tapped(model, clients, IMPRINT, late, secure=True)
    record = transport.serve(run_dir)
    assert model.running_mean.item() == pytest.approx(2)
    assert [(e.client, e.kind) for e in events(record, ClientFailure)] == [("1", "no_answer")]
    keys = [answer.reply.key for *_, answer in transport.answers("key")]
    assert len(set(keys)) == len(keys) == (count + 1) + count

    # A curious server that kept every upload of the first exchange, the late one too.
    abandoned = transport.answers("train")[: count + 1]
    assert looks_uniform(sum(answer.tensors["masked"] for *_, answer in abandoned).numpy())
    exchange = abandoned[0][1].exchange.id
    assert exchange not in [request.exchange for _, request, _ in transport.answers("unlock")]
    for name, client in transport.clients.items():
        if name != "1":  # the one that is gone
            assert client.answer(UnlockRequest(exchange=exchange), {}).reply.type == "failure"


def test_keys_are_fresh_each_round(run_dir):
    transport = Tapped(network(), hospitals(3), secure=True, rounds=3)
    transport.serve(run_dir)
    assert len({answer.reply.key for *_, answer in transport.answers("key")}) == 9


@pytest.mark.parametrize("fault", ["silent", "lying"])
def test_any_client_can_unlock_so_a_dropout_then_needs_no_redo(run_dir, fault):
    def leave(name, request, answer):
        if name != "2" and request.type == "unlock":
            lie = Answer(answer.reply.model_copy(update={"pad": bytes(32)}))
            return SILENCE if fault == "silent" else lie
        return None

    transport = Tapped(Probe(), [constant(v, 1) for v in (1, 2, 6)], IMPRINT, leave, secure=True)
    [end] = events(transport.serve(run_dir), RoundEnd)
    assert (end.clients, end.failed, len(transport.answers("train"))) == (3, 0, 3)
    assert transport.model.running_mean.item() == pytest.approx(3)


def test_a_sum_that_nobody_unlocks_is_not_redone(run_dir):
    def leave(_, request, __):
        return SILENCE if request.type == "unlock" else None

    transport = Tapped(Probe(), [constant(1, 1)] * 3, IMPRINT, leave, secure=True)
    with pytest.raises(ClientError, match="3 failed"):
        transport.serve(run_dir)
    assert len(transport.answers("train")) == 3
    assert transport.model.running_mean.item() == -1


def test_the_last_client_left_is_never_summed_alone(run_dir):
    with pytest.raises(ClientError, match="needs 2 and 1 failed"):
        train(run_dir, Probe(), [constant(1, 1), constant(math.nan, 1)], IMPRINT, secure=True)


def test_a_client_masks_once_per_key_never_alone_and_never_in_the_clear():
    model = Probe()
    client, peer = Tapped(model, [constant(1, 1)] * 2, IMPRINT, secure=True).clients.values()

    def key_of(each):
        return each.answer(KeyRequest(exchange=bytes(32)), {}).reply.key

    def ask(keys):
        exchange = keys and Exchange(id=bytes(32), keys=keys, examples=2)
        request = TrainRequest(round=1, multiplier=1, fixed=[], exchange=exchange)
        return client.answer(request, copy_of(model)).reply

    assert "asked for a plain update" in ask(None).reason
    assert "without a peer" in ask([key_of(client)]).reason
    keys = [key_of(client), key_of(peer)]
    assert ask(keys).type == "update"
    assert "holds no key" in ask(keys).reason


@pytest.mark.parametrize("key", ["low order", "copied"])
def test_a_bad_key_fails_its_owner_and_not_its_peers(run_dir, key):
    def swap(name, request, answer):
        if name == "2" and request.type == "key":
            bad = bytes(32) if key == "low order" else transport.heard[0][2].reply.key
            return Answer(answer.reply.model_copy(update={"key": bad}))
        return None

    transport = Tapped(Probe(), [constant(1, 1)] * 3, IMPRINT, swap, secure=True)
    assert [each.client for each in events(transport.serve(run_dir), ClientFailure)] == ["2"]


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
@pytest.mark.parametrize("asked", [None, True])
def test_across_hosts_client_metrics_are_off_unless_asked_for(run_dir, count, secure, asked):
    clients = [constant(1.0, 10), constant(0.5, 30)] * (count // 2) + [Broken(torch.zeros(1))]
    transport = Tapped(Probe(), clients, IMPRINT, remote=True, secure=secure, client_metrics=asked)
    record = transport.serve(run_dir)
    assert list(record.metric("train/loss").values) == pytest.approx([0.625], abs=1e-8)
    shown = [each.values for each in events(record, ClientResult)]
    assert shown == ([{"loss": 1.0}, {"loss": 0.5}] if asked else [{}, {}]) * (count // 2)
    assert ("jane-doe" in events(record, ClientFailure)[0].message) == bool(asked)
    if secure and not asked:
        updates = [a.reply for *_, a in transport.answers("train") if a.reply.type == "update"]
        assert not any(each.means for each in updates)
        assert len({each.masked_means["loss"] for each in updates}) == len(updates)
