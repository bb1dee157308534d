"""Built as a wheel or installed from a git URL, tracker is whole and needs no checkout."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import tracker
from support.installing import ROOT, pip_install, succeed

PACKAGES = {"tracker": ".", "tracker_plugins": "plugins", "tracker_integrations": "integrations"}
CLEAN = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "GIT_"))}
IMPORT_ALL = """
import importlib.metadata, tracker, tracker_integrations, tracker_plugins
for point in importlib.metadata.entry_points(group="tracker"):
    point.load()
for package in (tracker, tracker_plugins, tracker_integrations):
    print(package.__file__)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, less what git ignores, as one commit of a new repository."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("tracker", "plugins", "integrations"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        succeed(*git, *words, cwd=folder, env=CLEAN)
    return folder


class Environment:
    """A new virtual environment that borrows this one's other packages, by a link to each."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if "tracker" not in path.name and path.suffix != ".pth" and path.name != "__pycache__":
                (self.site / path.name).symlink_to(path)

    def install(self, requirement):
        pip_install("--no-compile", requirement, python=self.bin / "python", env=CLEAN)
        return self

    def run(self, program, *arguments, cwd):
        return succeed(self.bin / program, *arguments, cwd=cwd, env=CLEAN)


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # With no other flag, `build` makes the sdist and then the wheel from that.
    succeed(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    [wheel] = folder.glob("*.whl")
    return Environment(folder / "venv").install(wheel)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("git")).install(f"git+{repository.as_uri()}")


@pytest.fixture(params=["from_wheel", "from_git"])
def environment(request):
    return request.getfixturevalue(request.param)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if "__pycache__" not in path.parts}


def test_every_file_of_the_packages_is_installed(environment, repository):
    for package, parent in PACKAGES.items():
        installed = files_in(environment.site / package)
        assert installed == files_in(repository / parent / package)
        assert Path("py.typed") in installed


def test_every_plugin_loads_from_the_installation(environment, tmp_path):
    homes = environment.run("python", "-c", IMPORT_ALL, cwd=tmp_path).splitlines()
    assert [Path(home).parents[1] for home in homes] == [environment.site] * 3


def test_the_demo_runs_outside_the_checkout(from_git, tmp_path):
    """Once is enough: the wheel installs the same files."""
    from_git.run("tracker", "demo", cwd=tmp_path)
    [run_dir] = [path.parent for path in tmp_path.glob("runs/*/log")]
    from_git.run("tracker", "sync", run_dir, cwd=tmp_path)  # a busy machine can miss the deadline
    record = tracker.load(run_dir)
    assert record.status == "finished"
    assert max(record.metric("valid/accuracy").values) >= 0.95
    assert record.best.path.is_file()
    assert list(run_dir.glob("tensorboard/events.*"))
    assert "finished" in (run_dir / "Stats").read_text()
    assert list(tmp_path.rglob("mlflow.db"))
