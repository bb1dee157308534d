"""Importers from another package, installed by pip as an outside author's would be."""

import os
import subprocess
import sys

import pytest

import tracker
from support.installing import pip_install
from tracker import events

PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "outside"
version = "1"

[project.entry-points."tracker.importers"]
csv = "outside:command"
missing = "nowhere:command"
plain = "outside:read"
clashing = "outside:clashing"
endless = "outside:endless"
"""
MODULE = '''
import csv
from functools import partial
from pathlib import Path

import click

from tracker import events


@click.command()
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.option("--delimiter", default=",", help="What separates the columns.")
def command(source, delimiter):
    """Import each CSV file in SOURCE."""
    for path in sorted(source.glob("*.csv")):
        start = events.Start(run_id=f"csv:{path.resolve()}", attempt=1, name=path.stem)
        yield start, partial(read, path, delimiter)


def read(path, delimiter, keep):
    step = 0
    for step, row in enumerate(csv.DictReader(path.read_text().splitlines(), delimiter=delimiter), 1):
        yield events.Metrics(step=step, values=row)
    yield events.Artifact(step=step, name=path.name, path=keep(path), size=path.stat().st_size)
    yield events.End(step=step, status="finished")


@click.command()
@click.option("--into")
def clashing(into):
    yield from ()


@click.command()
def endless():
    yield events.Start(run_id="1", attempt=1, name="cut"), lambda keep: iter(())
'''


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    project, folder = tmp_path_factory.mktemp("outside"), tmp_path_factory.mktemp("installed")
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "outside.py").write_text(MODULE)
    pip_install("--target", folder, project)
    return folder


@pytest.fixture
def cli(target, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)

    def cli(*arguments, status=0):
        command = [sys.executable, "-m", "tracker", *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return cli


def test_it_gets_its_own_options_and_the_shared_ones(cli, tmp_path):
    (tmp_path / "a.csv").write_text("loss;acc\n0.5;0.1\n0.25;0.2\n")
    (tmp_path / "bad.csv").write_text("loss\nmany\n")
    (tmp_path / "old" / "a").mkdir(parents=True)  # so the run's id has to go into the folder's name
    arguments = ["import", "csv", ".", "--delimiter", ";", "--into", "old", "--rename", "acc=top1"]
    assert "bad was not imported" in cli(*arguments, status=1)
    (tmp_path / "bad.csv").unlink()
    assert "already there" in cli(*arguments)

    (folder,) = (tmp_path / "old").glob("a-*")
    run = tracker.load(folder)
    assert (run.status, run.metric("loss").values) == ("finished", [0.5, 0.25])
    assert run.metric("top1").values == [0.1, 0.2]
    (artifact,) = (event for event in run.events() if isinstance(event, events.Artifact))
    assert (folder / artifact.path).read_text() == (tmp_path / "a.csv").read_text()
    shown = cli("import", "csv", "--help")
    assert all(part in shown for part in ("SOURCE", "What separates", "--into", "--rename"))


def test_broken_importers_leave_the_others_listed(cli):
    assert "import" in cli("--help")
    listing = cli("import", "--help").partition("Commands:")[2]
    shown = dict(line.split(maxsplit=1) for line in listing.strip().splitlines() if "." in line)
    assert all(shown[name].startswith("Import") for name in ("csv", "mlflow", "tensorboard"))
    assert all(shown[name].startswith("Broken") for name in ("missing", "plain", "clashing"))
    assert "did you mean 'csv'" in cli("import", "cvs", "x", status=2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing", "x", "--flag"], "No module named 'nowhere'"),
        (["plain", "--help"], "decorated with @click.command()"),
        (["clashing"], "--into and --rename are added by tracker"),
        (["endless"], "must end with an End event"),
    ],
)
def test_a_broken_importer_says_what_is_wrong(cli, tmp_path, arguments, words):
    assert words in cli("import", *arguments, status=1)
    assert not list(tmp_path.glob("runs/*"))
