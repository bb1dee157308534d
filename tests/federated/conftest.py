import sys

import pytest


@pytest.fixture
def sites(tmp_path, monkeypatch):
    """A config of two sites, with Flower's messages set up as inside one of its processes."""
    from flwr.supercore.task_identity import TaskIdentity

    from support.flower import write_sites

    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield write_sites(tmp_path, "site_model")
    sys.modules.pop("site_model", None)


@pytest.fixture(params=[False, True], ids=["plain", "secure"])
def secure(request):
    return request.param


@pytest.fixture(params=[2, 6, 50])
def count(request):
    """A number of clients."""
    return request.param
