"""The example plugin, installed by pip as an outside author's would be."""

import os
import runpy
import sqlite3
import sys
from contextlib import closing

import pytest

import tracker
from support.installing import ROOT, pip_install, succeed
from support.tensorboard import until
from tracker.errors import UsageError

EXAMPLE = ROOT / "examples" / "plugin"
POINTS = [("loss", 1, 0.5), ("loss", 2, 0.25), ("valid/loss", 2, 1.0)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    pip_install("--target", folder, EXAMPLE)
    return folder


@pytest.fixture
def installed(target, monkeypatch):
    monkeypatch.syspath_prepend(target)
    monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)


def rows(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT name, step, value FROM metrics ORDER BY 1, 2").fetchall()


def train(run_dir, plugins):
    with tracker.start(run_dir, plugins=plugins) as run:
        run.log(loss=0.5)
        run.log({"loss": 0.25, "valid/loss": 1.0})


def cli(*arguments):
    return succeed(sys.executable, "-m", "tracker", *arguments)


def test_it_is_unknown_until_installed(run_dir):
    with pytest.raises(UsageError, match="no plugin named 'sqlite'"):
        train(run_dir, ["sqlite"])


def test_installed_it_is_listed_but_not_active(installed, run_dir):
    listing = cli("plugins", "sqlite")
    assert "sqlite (sink, from tracker-sqlite-example)" in listing
    assert "prefix = ''" in listing
    train(run_dir, None)
    assert not (run_dir / "metrics.db").exists()


def test_by_name_with_options(installed, run_dir, tmp_path):
    train(run_dir, [{"sqlite": {"path": tmp_path / "my.db", "prefix": "valid/"}}])
    assert rows(tmp_path / "my.db") == POINTS[2:]


def test_by_the_environment_and_live(installed, run_dir, monkeypatch):
    def delivered():
        try:
            return rows(run_dir / "metrics.db")
        except sqlite3.OperationalError:
            return []  # the table is not there yet

    monkeypatch.setenv("TRACKER_PLUGINS", "+sqlite")
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(loss=0.5)
        assert until(delivered) == POINTS[:1]
        run.log({"loss": 0.25, "valid/loss": 1.0})
    assert delivered() == POINTS


def test_under_replay_twice(installed, run_dir, tmp_path):
    train(run_dir, [])
    for _ in range(2):
        cli("replay", run_dir, "--to", "sqlite", "-o", f"sqlite.path={tmp_path / 'all.db'}")
        assert rows(tmp_path / "all.db") == POINTS


def test_sync_rebuilds_a_deleted_database_with_the_portable_option(installed, run_dir):
    train(run_dir, [{"sqlite": {"prefix": "loss"}}])
    (run_dir / "metrics.db").unlink()
    cli("sync", run_dir)
    assert rows(run_dir / "metrics.db") == POINTS[:2]


def test_its_own_contract_test_passes(installed, tmp_path):
    tests = runpy.run_path(str(EXAMPLE / "tests" / "test_sqlite.py"))
    tests["test_the_sink_keeps_the_contract"](tmp_path)
