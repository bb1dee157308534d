import sys

import pytest

from tracker._cli import main


@pytest.fixture
def here(monkeypatch, capsys):
    """Runs a command in this process. Gives its exit code and what it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tracker", *arguments])
        with pytest.raises(SystemExit) as leaving:
            main()
        return leaving.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty working folder. Modules that a config imports from it are forgotten afterwards."""
    folder = tmp_path / "mon projet é"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]
