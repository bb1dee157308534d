"""Per-layer readings, and the first block to turn non-finite."""

import copy
import math
import pickle

import pytest
import torch

import tracker
from support.diagnosis import train
from support.fitting import assert_identical, events, mlp

LAYERS = {"summaries": {"layers": True, "every_steps": 1, "graph": False, "histograms": False}}


def one_step(folder, wrap=lambda model: model, lr=0.1):
    model, x = mlp(), torch.randn(5, 4, generator=torch.Generator().manual_seed(1))
    reference, wrapped = copy.deepcopy(model), wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with tracker.start(folder, plugins=[LAYERS]) as run:
        run.attach(model=wrapped, optimizer=optimizer)
        for batch in run.steps([x]):
            wrapped(batch).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                pickle.loads(pickle.dumps(model))(100 * batch)
    reference(x).square().mean().backward()
    return events(folder, "layers")[0], reference, x


def norm(tensors):
    return torch.cat([each.flatten() for each in tensors]).norm().item()


def test_each_reading_is_the_one_worked_out_by_hand(run_dir):
    event, model, x = one_step(run_dir)
    gradients = [norm(p.grad for p in model[i].parameters()) for i in (0, 2)]
    ratios = [0.1 * g / norm(model[i].parameters()) for g, i in zip(gradients, (0, 2), strict=True)]
    sizes = [model[:end](x).square().mean().sqrt().item() for end in (1, 3)]
    assert event.blocks == ["0", "2"]
    expected = {"gradient_norm": gradients, "update_ratio": ratios, "activation_rms": sizes}
    assert event.values == {key: pytest.approx(each, rel=1e-4) for key, each in expected.items()}


def test_a_compiled_model_reads_the_same_and_keeps_its_one_graph(tmp_path):
    plain = one_step(tmp_path / "plain", lr=1e-5)[0]
    compiled = one_step(
        tmp_path / "compiled", lambda m: torch.compile(m, backend="eager", fullgraph=True), 1e-5
    )[0]
    assert compiled.values == {
        key: pytest.approx(each, rel=1e-3) for key, each in plain.values.items()
    }


def test_reading_changes_no_weight(tmp_path):
    assert_identical(train(tmp_path / "a", LAYERS, epochs=1), train(tmp_path / "b", epochs=1))


def test_one_alert_names_the_first_block_with_a_non_finite_output(run_dir):
    def spoil(model, x):
        model[2].bias.data[0] = math.inf

    train(run_dir, "alerts", {"summaries": {"layers": True}}, at={9: spoil}, epochs=1)
    (alert,) = [each for each in events(run_dir, "alert") if each.kind == "non_finite"]
    assert (alert.step, alert.message[-14:]) == (9, "from block '2'")
