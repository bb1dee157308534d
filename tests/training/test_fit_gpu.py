"""On CUDA, ``fit`` logs what ``.item()`` gives and never waits in an ordinary step."""

import pytest
import torch

import tracker
from support import on_gpu
from support.fitting import (
    EVERY_STEP,
    Augmented,
    Crash,
    CrashAt,
    assert_identical,
    noisy_mlp,
    trained,
)
from support.torchrun import torchrun

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", on_gpu.RECIPES)
def test_one_gpu(tmp_path, name):
    on_gpu.check(tmp_path, name)


def test_nccl(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a device for each rank")
    codes, output = torchrun(on_gpu.__file__, [tmp_path], ranks=2)
    assert codes == [0], output
    assert {tracker.load(tmp_path / name / "deferred").status for name in on_gpu.RECIPES} == {
        "finished"
    }


def test_a_resume_restores_the_devices_generator_and_the_loss_scale(tmp_path):
    def train(name, *plugins):
        options = {
            "epochs": 2,
            "batch_size": 8,
            "precision": "fp16",
            "plugins": [EVERY_STEP, *plugins],
        }
        return trained(tmp_path / name, noisy_mlp(), Augmented(32), device="cuda", **options)

    with pytest.raises(Crash):
        train("cut", CrashAt(7))
    resumed = train("cut")
    assert resumed[0].weight.is_cuda
    assert_identical(resumed, train("whole"))
