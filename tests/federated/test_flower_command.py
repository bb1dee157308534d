import io
import zipfile

import pytest
from click.testing import CliRunner
from flwr.cli.build import build_fab_from_disk

from tracker._cli import cli
from tracker.errors import UsageError


def write(*arguments):
    return CliRunner().invoke(cli, ["flower", *map(str, arguments)], catch_exceptions=False)


def test_the_bundle_holds_the_config_and_its_code_and_nothing_else(sites):
    folder, out = sites.parent, sites.parent / "an app"
    (folder / "site_parts").mkdir()
    for name in ("site_parts/__init__.py", "site_parts/late.py", "unrelated.py", "extra.py"):
        (folder / name).write_text("")
    with (folder / "site_model.py").open("a") as model:
        model.write("import site_parts\n")
    write(sites, "--out", out, "--include", folder / "extra.py")
    (out / "patients.json").write_text("[]")
    assert set(zipfile.ZipFile(io.BytesIO(build_fab_from_disk(out))).namelist()) == {
        *(".info/CONTENT", "pyproject.toml", "sites.yaml", "tracker_flower_app.py"),
        *("site_model.py", "site_parts/__init__.py", "site_parts/late.py", "extra.py"),
    }


def test_it_writes_over_its_own_app_and_no_other_folder(sites):
    out = sites.parent / "app"
    write(sites, "--out", out)
    assert "flwr run" in write(sites, "recipe.lr=0.5", "--out", out).output
    assert "recipe.lr=0.5" in (out / "tracker_flower_app.py").read_text()
    with pytest.raises(UsageError, match="holds other files"):
        write(sites, "--out", sites.parent)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("federated=null", "has no federated section"),
        ("federated.round=3", "did you mean 'rounds'"),
        ("federated.min_clients=3", "a round has 2 clients"),
        ("plugins.mlflow.uri=https://ann:hunter2@127.0.0.1", "every node receives the app"),
    ],
)
def test_a_bad_config_writes_nothing(sites, override, message):
    with pytest.raises(UsageError, match=message):
        write(sites, override, "--out", sites.parent / "app")
    assert not (sites.parent / "app").exists()


def test_a_secret_in_the_file_is_not_sent_to_the_nodes(sites):
    plugins = "[{mlflow: {uri: 'https://ann:hunter2@127.0.0.1'}}]"
    sites.write_text(sites.read_text().replace("[checkpoint, stats]", plugins))
    with pytest.raises(UsageError, match="every node receives the app"):
        write(sites, "plugins=[]", "--out", sites.parent / "app")
