"""The README and the core pages stay true. Other pages' examples run beside their features' tests."""

import re
import shlex
from pathlib import Path

import pytest

import tracker
from support.manual import ROOT, blocks
from support.processes import cli
from tracker import events
from tracker._cli import cli as commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("README.md", "python")[0], {})
    assert capsys.readouterr().out.endswith("0.01\n")


def test_the_tutorial_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/tutorial.md", "python")), {})
    assert tracker.load("runs/first").best.value < 0.4
    starts = [e.step for e in tracker.load("runs/crashed").events() if e.type == "start"]
    assert starts == [0, 64]
    lines = "".join(blocks("docs/tutorial.md", "sh")).splitlines()
    for words in (shlex.split(line, comments=True) for line in lines):
        done = cli(*words[1:])
        assert done.returncode == 0, done.stderr
    assert Path("report.html").is_file()
    assert Path("runs/fit/tensorboard").is_dir()


@pytest.mark.parametrize("page", ["docs/api.md", "docs/checkpoints.md"])
def test_examples_hold_their_own_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = "\n".join(blocks(page, "python"))
    assert "assert " in example
    exec(example, {})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def test_each_guarantee_names_tests_that_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text())
    assert named
    assert [name for name in named if f"def {name}(" not in sources] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("cli.md", [f"`tracker {name}`" for name in commands.list_commands(None)]),
        ("api.md", [name for name in dir(tracker.Run) if not name.startswith("_")]),
        ("api.md", tracker.__all__),
        (
            "log-format.md",
            [f"`{n}`" for n, c in events._classes.items() if c.__module__ == events.__name__],
        ),
    ],
    ids=["commands", "Run", "tracker", "events"],
)
def test_everything_public_is_in_the_manual(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if name not in text] == []
