"""The fork server imports this. It trains and resumes once, which loads what is imported lazily."""

import gc
import os
import tempfile
from importlib import import_module


def _warm_up() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in [name for name in os.environ if name.startswith("TRACKER_")]:
        del os.environ[name]
    for name in ("torchmetrics", "tqdm", "tracker.data", "benchmarks._scripts.starting"):
        import_module(name)
    import torch

    import tracker

    rows = torch.utils.data.TensorDataset(torch.ones(2, 1))
    with tempfile.TemporaryDirectory() as folder:
        for epochs in (1, 2):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.Adam(model.parameters())
            with tracker.start(folder, plugins=["checkpoint"], resume=True, signals=False) as run:
                run.attach(model=model, optimizer=optimizer)
                for _ in run.epochs(epochs):
                    for (x,) in run.steps(torch.utils.data.DataLoader(rows)):
                        (loss := model(x).sum()).backward()
                        optimizer.step()
                        run.log(loss=loss)


gc.disable()
_warm_up()
gc.freeze()  # or each child's first collection would copy all of the server's pages
gc.enable()
