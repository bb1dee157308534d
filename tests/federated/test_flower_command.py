import io
import zipfile

import pytest
from click.testing import CliRunner
from flwr.cli.build import build_fab_from_disk

from support.trainers import all_bytes
from tracker._cli import cli
from tracker.errors import UsageError
from tracker.training._config import load


def write(*arguments):
    return CliRunner().invoke(cli, ["flower", *map(str, arguments)], catch_exceptions=False)


def test_the_bundle_holds_the_config_and_its_code_and_nothing_else(sites):
    folder, out = sites.parent, sites.parent / "an app"
    (folder / "site_parts").mkdir()
    for name in ("site_parts/__init__.py", "site_parts/late.py", "unrelated.py", "extra.py"):
        (folder / name).write_text("")
    (carried := folder / "site-packages" / "library" / "_vendor").mkdir(parents=True)
    (carried / "carried.py").write_text("")
    with (folder / "site_model.py").open("a") as model:
        model.write(f"import sys; sys.path.append({str(carried)!r})\nimport site_parts, carried\n")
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
    assert load(out / "sites.yaml").recipe.lr == 0.5
    with pytest.raises(UsageError, match="holds other files"):
        write(sites, "--out", sites.parent)


def test_the_apps_yaml_holds_the_overrides(sites):
    out = sites.parent / "app"
    overrides = ["federated.secure=true", "run=a: b #c", "recipe.betas=[0.8, 9e-1]"]
    overrides += ["recipe.step=regression", "plugins.stats=off", "recipe.transfer='no'"]
    write(sites, *overrides, "--out", out)
    assert "\n  secure: true\n" in (out / "sites.yaml").read_text()
    written, meant = load(out / "sites.yaml"), load(sites, overrides)
    for part in ("dir", "recipe", "federated", "_plugins"):
        assert getattr(written, part) == getattr(meant, part)


def test_without_data_the_model_must_be_told_its_shape(sites):
    arguments = [sites, "data=null", "model=linear", "--out", sites.parent / "app"]
    with pytest.raises(UsageError, match=r"model\.input_shape=.* model\.classes="):
        write(*arguments)
    assert not (sites.parent / "app").exists()
    write(*arguments, "model.input_shape=[4]", "model.classes=3")
    server = load(sites.parent / "app/sites.yaml")
    assert server.model(server.data()).head.weight.shape == (3, 4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("federated=null", "has no federated section"),
        ("federated.round=3", "did you mean 'rounds'"),
        ("federated.min_clients=3", "a round has 2 clients"),
        ("plugins.mlflow.uri=https://ann:hunter2@127.0.0.1", "every node receives the app"),
        ("plugins.alerts={webhook: 'http://127.0.0.1/hunter2'}", "every node receives the app"),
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
        write(sites, "--out", sites.parent / "app")
    write(sites, "plugins=[]", "--out", sites.parent / "app")
    assert b"hunter2" not in all_bytes(sites.parent / "app")
