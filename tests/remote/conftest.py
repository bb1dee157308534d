import itertools

import pytest

from support import s3
from support.proxy import FaultProxy


@pytest.fixture(scope="session")
def endpoint():
    with s3.s3_server() as address:
        yield address


@pytest.fixture
def proxy(endpoint):
    """Stands between tracker and the store. ``requests`` has all that went through it."""
    requests = []
    with FaultProxy(endpoint, rule=requests.append) as between:
        between.requests = requests
        yield between


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch, proxy):
    """Moves this process to a machine with an empty cache, and returns that one's environment."""
    numbers = itertools.count()

    def move(variables=None):
        variables = variables or s3.environment(proxy.uri, tmp_path / f"cache {next(numbers)}")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return variables

    move()
    return move


@pytest.fixture
def s3_url(endpoint):
    return f"s3://{s3.new_bucket(endpoint)}/runs/première run"


@pytest.fixture
def store(tmp_path):
    """The folder behind ``url``."""
    return tmp_path / "store" / "première run"


@pytest.fixture
def url(store):
    return store.as_uri()
