import numpy as np
import pytest
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import tracker
from support.tensorboard import scalars
from support.trainers import curves, of_type
from tracker.errors import ResumeError
from tracker_integrations.accelerate import Tracker


@pytest.fixture(autouse=True)
def fresh_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_it_gets_the_points_of_accelerates_own_tracker(run_dir, tmp_path):
    trackers = ["tensorboard", Tracker(run_dir, plugins=[])]
    accelerator = Accelerator(cpu=True, log_with=trackers, project_dir=tmp_path)
    accelerator.init_trackers("tensorboard", config={"lr": 0.5})
    for step in (1, 2, 4):
        accelerator.log({"loss": 1 / step, "remark": "fine"}, step=step)
    accelerator.get_tracker("tracker").log_images({"seen": np.zeros((2, 4, 4, 3))}, step=4)
    accelerator.get_tracker("tracker", unwrap=True).tag("mine")
    accelerator.end_training()

    record = tracker.load(run_dir)
    assert curves(run_dir) == scalars(tmp_path) == {"loss": [(1, 1), (2, 0.5), (4, 0.25)]}
    assert (record.status, record.config, record.tags) == ("finished", {"lr": 0.5}, {"mine": ""})
    assert (len(of_type(run_dir, "text")), len(of_type(run_dir, "image"))) == (3, 2)
    with pytest.raises(ResumeError, match="finished"):
        Accelerator(cpu=True, log_with=Tracker(run_dir)).init_trackers("again")
