import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.processes import python
from tracker.errors import UsageError
from tracker.training import Recipe
from tracker.training._config import _yaml, load
from tracker.training._config._template import template

CLEAN = """\
# Réglages
run: runs/é
data: digits
model:
  name: cnn
  batch_norm: false
recipe:
  lr: 0.001
  batch_size: 10
  optimizer: sgd
  shuffle: true
plugins:
  - checkpoint: {mode: max}
  - stats
"""
BASE = "data: digits\nmodel: cnn\n"


def loaded(text, *overrides):
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load("c.yaml", overrides)


def meaning(experiment):
    calls = experiment._data.record(), experiment._model.record()
    return experiment.dir, experiment.recipe, calls, experiment._plugins


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\xa0\xa0"),
        CLEAN.encode().replace("Ré".encode(), "Ré".encode("cp1252")),
        f"---\n{CLEAN}...\n",
        f"```yaml\n{CLEAN}```\n",
        CLEAN.replace("digits", "\uff44igits"),
        CLEAN.replace("0.001", "1e-3").replace("true", "yes").replace("false", "No"),
        CLEAN.replace(": 10", ": 010"),
        CLEAN.replace(": 10", ": 1e1"),
        CLEAN.replace("batch_size", "Batch-Size").replace("recipe", "Recipe").replace("sgd", "SGD"),
        CLEAN.replace("cnn", "CNN").replace("max", "Max").replace("stats", "Stats"),
        CLEAN.replace("  - stats", "  stats:\n  console: no").replace("- check", "check"),
        CLEAN.replace("  lr: 0.001", "  <<: {lr: 0.001, batch_size: 3}"),
    ],
    ids=lambda _: "",
)
def test_a_file_as_people_save_it(saved):
    experiment = loaded(saved)
    assert experiment.recipe == Recipe(lr=0.001, batch_size=10, optimizer="sgd")
    assert meaning(experiment) == meaning(loaded(CLEAN))


def test_scalars():
    tree = _yaml.parse('[1e-3, "1e-3", no, "no", None, none, 1_000, 1:30, 2026-01-01, !!str 1]', "")
    assert tree.plain() == [
        0.001,
        "1e-3",
        False,
        "no",
        None,
        "none",
        1000,
        "1:30",
        "2026-01-01",
        "1",
    ]


def test_what_is_meant_as_text_keeps_its_spelling():
    experiment = loaded("run: 1.10\nmodel: cnn\ndata: {path: 007, classes: [no, Yes, 01]}")
    assert experiment.dir == Path("1.10")
    assert experiment._data.options == {"path": Path("007"), "classes": ["no", "Yes", "01"]}


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (
            "recipe:\n  lr: 1\n  epocs: 2",
            5,
            "'epocs' is not a key of recipe; did you mean 'epochs'?",
        ),
        ("recipy: {}", 3, "did you mean 'recipe'?"),
        ("epochs: 3", 3, "as recipe.epochs"),
        ("classes: [a, b]", 3, "'classes' is not a key of the config"),
        ("recipe:\n  transfer:\n    source: a\n    blocs: b", 6, "did you mean 'blocks'?"),
        ("recipe:\n  transfer:\n    blocks: b", 4, "recipe.transfer.source is missing"),
        ("recipe:\n  lr: 1\n  lr: 2", 5, "given twice, first at c.yaml:4"),
        ("recipe:\n  lr: 1\n  LR: 2", 5, "given twice"),
        ('recipe:\n  lr: "1e-3"', 4, "is the text '1e-3'; remove the quotes"),
        ("recipe:\n  lr: 0,001", 4, "write a number like 0.001"),
        ("recipe:\n  lr: .nan", 4, "finite"),
        ("recipe:\n  epochs: yes", 4, "give a number"),
        ("recipe:\n  epochs: 2.5", 4, "integer"),
        ("recipe:\n  epochs:", 4, "recipe.epochs is empty"),
        ("recipe:\n  batch_size: 0", 4, "greater than or equal to 1"),
        ("recipe:\n  betas:\n  - 0.9\n  - 2", 6, "recipe.betas.1 is 2"),
        ("recipe:\n  precision: bf61", 4, "did you mean 'bf16'?"),
        ("recipe:\n  lr: 1\n  schedule: step", 5, "needs milestones"),
        ("recipe:\n  step: absent:step", 4, "cannot import 'absent:step'"),
        ("recipe: 3", 3, "a section"),
        ("recipe:\n  lr:0.1", 3, "a space after the colon"),
        ("recipe: {lr:0.1}", 3, "a space after the colon"),
        ("recipe:\n\tlr: 1", 4, "use spaces"),
        ("recipe:\n  lr: 1\n epochs: 2", 5, "check the indentation"),
        ('run: "a\n\nrecipe: {}', 3, "not YAML"),
        ('run: "C:\\Users"', 3, "single quotes"),
        ("run: \u201ca\u201d", 3, "typographic quotes"),
        ("run: a\x00", 3, "control character"),
        ("run: !!python/name:os.getcwd a", 3, "is not read"),
        ("run: &a [*a]", 3, "no finished &anchor"),
        ("---\nrun: a", 4, "a second YAML document"),
        ("plugins:\n- console\n- tensorbord", 5, "did you mean 'tensorboard'?"),
        ("plugins:\n- stats\n- stats", 5, "given twice"),
        ("plugins:\n- early_stop:\n    patiense: 2", 5, "did you mean 'patience'?"),
        ("plugins:\n- early_stop:\n  patience: 2", 5, "indent it under its plugin"),
        ("plugins:\n- checkpoint:\n    keep_best: yes", 5, "it should be a number"),
        ("plugins:\n- stats:\n    path: a", 5, "is not a key of plugins.stats; there are none"),
        ("plugins:\n- mlflow: {uri: nowhere}", 4, "not an MLflow tracking URI"),
        ("plugins:\n- mlflow: {uri: 'http://***@host'}", 4, "again as plugins.mlflow.uri=VALUE"),
        ("augment:\n  shift: 4", 4, "less than 1"),
        ("federated:\n  clients: 2\n  round: 3", 5, "did you mean 'rounds'?"),
        ("federated:\n  clients: 2\n  min_clients: 3", 5, "lower it"),
        ("federated:\n  clients:\n    a: digits\n    b: digit", 6, "did you mean 'digits'?"),
    ],
)
def test_a_fault_is_told_with_its_line_and_cure(project, text, line, message):
    with pytest.raises(UsageError, match=f"^c.yaml:{line}: .*{re.escape(message)}"):
        loaded(BASE + text)
    assert [path.name for path in project.iterdir()] == ["c.yaml"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", ":1: the config is empty"),
        ("[1]", ":1: a config is made of"),
        ("model: cnn", ":1: data is missing"),
        ("data: digits", ":1: model is missing"),
        ("data: digits\nmodel: cnnn", ":2: .*did you mean 'cnn'"),
        ("data: digits\nmodel: {dropout: 0.1}", ":2: model needs a name"),
        ("data: digits\nmodel:\n name: cnn\n dropuot: 1", ":4: .*did you mean 'dropout'"),
        ("model: cnn\ndata: folder", ":2: data.path is missing"),
        *((BASE.encode(name), ":1: .*save it as UTF-8") for name in ("utf-16", "utf-16-be")),
        (f"{BASE}run: é".encode("cp1252"), ":3: .*save the file as UTF-8"),
    ],
)
def test_a_faulty_file(text, message):
    with pytest.raises(UsageError, match=f"^c.yaml{message}"):
        loaded(text)


def test_limits_are_refused_before_torch_is_imported():
    laughs = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
    nested = "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))
    files = {
        "over 1 MiB; keep bulk": "#" * 2**20 + "\n",
        "aliases blow": "a0: &a0 x\n" + laughs,
        "aliases blow the": f"a: &a {'x' * 2**12}\nb: [{'*a,' * 300}]",
        "over 64 levels": "a: " + "[" * 100_000,
        "over 64 levels deep": "a0: &a0 x\n" + nested,
        "did you mean 'epochs'": BASE + "recipe: {epocs: 1}",
    }
    for index, text in enumerate(files.values()):
        Path(f"{index}.yaml").write_text(text)
    program = f"""
import sys, tracker
from tracker.training._config import load
for index in range({len(files)}):
    try:
        load(f"{{index}}.yaml")
    except tracker.TrackerError as error:
        print(error)
print("torch" in sys.modules)
"""
    lines = python(program).stdout.splitlines()
    for expected, line in zip([*files, "False"], lines, strict=True):
        assert expected in line


def test_overrides():
    experiment = loaded(
        CLEAN,
        *("recipe.LR=1e-2", "recipe.betas=[0.5, 0.6]", "run=runs/a #1: b", "model.channels=8"),
        *(
            "data.test=0.1",
            "plugins.stats=off",
            "plugins.early_stop.patience=2",
            "augment.flip=yes",
        ),
    )
    assert (experiment.recipe.lr, experiment.recipe.betas) == (0.01, (0.5, 0.6))
    assert experiment.dir == Path("runs/a #1: b")
    assert experiment._model.options == {"batch_norm": False, "channels": (8,)}
    assert (experiment._data.options, experiment._augment.options) == (
        {"test": 0.1},
        {"flip": True},
    )
    assert experiment._plugins == {"checkpoint": {"mode": "max"}, "early_stop": {"patience": 2}}
    assert loaded(CLEAN, "model=mlp")._model.options == {}
    assert list(loaded(BASE, "plugins.mlflow=on")._plugins)[::9] == ["console", "mlflow"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recipe.epocs=1", "argument recipe.epocs=...: 'epocs' is not a key"),
        ("recipe.lr.x=1", "recipe.lr is not a section"),
        ("lr=1", "as recipe.lr"),
        ("recipe.lr", "not of the form KEY=VALUE"),
        ("recipe.betas=[1", "argument recipe.betas=...: this is not YAML"),
    ],
)
def test_a_faulty_override(override, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        loaded(CLEAN, override)


def test_an_override_changes_only_one_copy_of_an_alias():
    text = "model: cnn\nfederated: {clients: {a: &same {name: digits, seed: 1}, b: *same}}"
    sources = loaded(text, "federated.clients.b.seed=2")._sources
    assert [source.options["seed"] for source in sources.values()] == [1, 2]


def test_the_template_shows_every_recipe_key_with_its_true_default():
    text = template(Path("config.yaml"), None)
    opened = re.sub(r"(?m)^( *)# (?=(  |- )?[a-z_]+(:|$))", r"\1", text)
    everything, plain = loaded(opened), loaded(text)
    assert everything.recipe.model_fields_set == set(Recipe.model_fields)
    assert meaning(everything)[:3] == meaning(plain)[:3]
    assert everything._augment.record() == loaded(text, "augment=yes")._augment.record()
    assert everything.federated.clients == 6 and "early_stop" in everything._plugins


_KEYS = [
    "run",
    "root",
    "data",
    "model",
    "augment",
    "recipe",
    "federated",
    "plugins",
    "name",
    "path",
]
_KEYS += ["clients", "step", "transfer", "betas", "freeze", "aggregate", "checkpoint", "Name"]
_VALUES = st.recursive(
    st.sampled_from(
        [None, True, 0, -1, 2.5, "", "~a", "cnn", "digits", "a.b", "a:b", "stats", "\0"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=3)
    ),
    max_leaves=4,
)


@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(_KEYS[:8]), _VALUES)
def test_any_value_in_any_section_loads_or_is_refused_with_a_line(key, value):
    try:
        loaded(json.dumps({"data": "digits", "model": "cnn", "plugins": [], key: value}))
    except UsageError as error:
        assert str(error).startswith("c.yaml:1: ")


def test_the_template_says_that_summaries_copies_images():
    text = template(Path("c.yaml"), Path())
    assert "Copies a few input images into the run and its sinks" in text
    Path("c.yaml").write_text(text.replace("- summaries  ", "- summaries: {images: 0}"))
    assert load("c.yaml")._plugins["summaries"]["images"] == 0
