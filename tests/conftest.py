import gc
import os
import signal

# Collection imports every library, and makes no garbage worth the search.
gc.disable()

# Set before any library is imported, and inherited by every process that a test starts.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
)
for name in ("MLFLOW_TRACKING_URI", "TRACKER_PLUGINS"):
    os.environ.pop(name, None)

# A shell starts a background job with SIGINT and SIGQUIT ignored, and every descendant inherits
# that. A handler is not inherited, so with one here a test's children get the default behaviour.
for number in (signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler)

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from support import overhead, warm  # noqa: E402

overhead.keep_files_in_memory()
overhead.remember_entry_points()
warm.install()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


#: The files that take longest, which go first so that no worker is left alone with one.
_SLOW = [
    *("test_sharded", "test_training", "test_generated_scripts", "test_ranks", "test_mlflow_live"),
    *(
        "test_slurm",
        "test_restarts",
        "test_hangs",
        "test_steering",
        "test_rehearsal",
        "test_explaining",
    ),
    *("test_sweep", "test_crash", "test_data_ranks", "test_resume", "test_mlflow_store"),
    *("test_mlflow_sink", "test_deciding", "test_packaging", "test_numbers", "test_loader"),
    *("test_guard", "test_lost_attempts", "test_language_model", "test_page", "test_commands"),
    *("test_flower_deployment", "test_benchmarks", "test_columns", "test_lightning", "test_wandb"),
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(_SLOW)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    warm.begin(item)
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def _after_earlier_imports():
    gc.collect()
    overhead.after_imports()


@pytest.fixture(autouse=True)
def _no_known_secrets():
    """A process remembers secrets for good, and one test's password is another's plain word."""
    from tracker._shared import secrets

    secrets._known = secrets._Known()


@pytest.fixture
def run_dir(tmp_path):
    """Where a test's run goes. Spaces and accents keep every code path honest about paths."""
    return tmp_path / "runs" / "première run"


@pytest.fixture(scope="session")
def mlflow_uri(tmp_path_factory):
    """A real ``mlflow server`` on loopback. One serves the session, and all its xdist workers."""
    from support.mlflow_server import mlflow_server, shared_server

    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        yield shared_server(base.parent / "mlflow-server", owner=os.getppid())
    else:
        with mlflow_server(base / "mlflow-server") as uri:
            yield uri
