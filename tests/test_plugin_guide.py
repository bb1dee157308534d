"""The plugin guide's code runs, in order, and prints what the guide says that it does."""

import re
from pathlib import Path

from tracker import testing
from tracker.hooks import CallbackHooks, SinkHooks

GUIDE = (Path(__file__).parents[1] / "docs" / "plugins.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", GUIDE, re.S)


def test_each_example_prints_what_follows_it(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "guide"}
    for code, printed in EXAMPLES:
        exec(code, names)
        assert capsys.readouterr().out == printed, code
        assert not caplog.text, code  # a plugin that raises only warns


def test_every_hook_has_an_example():
    shown = re.findall(r"hookimpl\n +def (\w+)", "".join(code for code, _ in EXAMPLES))
    hooks = {name for name in [*vars(CallbackHooks), *vars(SinkHooks)] if name.startswith("on_")}
    assert set(shown) == hooks


def test_every_check_of_the_contract_is_listed():
    assert re.findall(r"^\| `([a-z_]+)` \|", GUIDE, re.M) == list(testing._CHECKS)
