"""Turns a file and ``KEY=VALUE`` overrides into a checked ``Experiment``. It writes no files."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from tracker._shared.config import MAX_DEPTH
from tracker._shared.rehearsal import redirected
from tracker._shared.secrets import MASK
from tracker._shared.urls import parse_url
from tracker.errors import UsageError
from tracker.training._config import _plugins, _yaml
from tracker.training._config._calls import (
    Call,
    SearchPath,
    call_of,
    expanded,
    imported,
    reported_at,
)
from tracker.training._config._checking import checked, normalise_keys, normalised
from tracker.training._config._steps import STEPS
from tracker.training._config._yaml import Node
from tracker.training._recipe import Recipe
from tracker.training.federated._settings import Federation

if TYPE_CHECKING:
    from tracker.training._config._experiment import Experiment

_MASKED_PART = re.compile(rf"""(?:=|: ?["']?|Bearer ){re.escape(MASK)}(?!\w)|{re.escape(MASK)}@""")

DATA = {name: f"_data:{name}" for name in ("digits", "breast_cancer", "folder", "npz")}
MODELS = {name: f"_models:{name}" for name in ("linear", "mlp", "cnn", "resnet")}
AUGMENTATIONS = {"jitter": "_augment:Jitter"}
#: A run adds these to its own config.yaml. They are not settings, so loading drops them.
_DERIVED_KEYS = ("classes", "class_names", "data_found", "model_inputs", "trainable_parameters")

_Section = dict[str, Any]
_Folder = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    run: _Folder | None = None
    root: _Folder = "."
    data: _Section | None = None
    model: _Section
    augment: _Section | None = None
    recipe: Recipe = Recipe()
    federated: Federation | None = None
    plugins: _Section


def load(
    path: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    *,
    client_paths: Mapping[str, str] | None = None,
) -> "Experiment":
    """Reads and checks a config. This imports the modules that it names.

    ``client_paths`` replace the ``path`` of those clients' data. Raises ``UsageError``, with the
    file, the line and how to fix the fault.
    """
    file = expanded(path)
    return experiment_of(overridden(file, overrides), file, client_paths)


def experiment_of(
    tree: Node, file: Path, client_paths: Mapping[str, str] | None = None
) -> "Experiment":
    """Checks a config that was read from ``file``."""
    sections: dict[str, Node] = tree.value

    root = sections["root"].spelling or str(sections["root"].value) if "root" in sections else "."
    search_path = SearchPath(Path(os.path.normpath(file.absolute().parent / expanded(root))))
    search_path.make_importable(tree)
    settings = checked(tree, _File)
    plugins = _plugins.checked_plugins(sections["plugins"])
    if transfer := settings.recipe.transfer:
        transfer._found = search_path.path(transfer.source)
        # Found or not: the source may be gone by a resume, whose config must be the same.
        search_path.used |= not expanded(transfer.source).is_absolute()

    federated, sources = settings.federated, {}
    if federated and isinstance(federated.clients, dict):
        for name, node in sections["federated"].value["clients"].value.items():
            if client_paths and name in client_paths:
                normalise_keys(node, ["path"])
                node.value["path"] = Node(client_paths[name], f"the data of {name}")
            sources[name] = _source(node, f"federated.clients.{name}")
    if settings.data is None and not sources:
        raise tree.error(f"data is missing; add it, and choose from: {', '.join(DATA)}")

    # These imports come late, so that most faults are reported before torch is loaded.
    from tracker.training._config._experiment import SUPPLIED, Experiment
    from tracker.training.federated._rules import check_rule

    rule = augment = None
    if federated and federated.aggregate:
        node = sections["federated"].value["aggregate"]
        rule = imported(node, "federated.aggregate")
        with reported_at(node, "federated.aggregate"):
            check_rule(rule, federated.secure)
    if settings.augment is not None:
        augment = call_of(sections["augment"], "augment", AUGMENTATIONS)
    return Experiment(
        dir=redirected(_folder(settings.run) if settings.run else _default_folder(file)),
        recipe=settings.recipe,
        federated=federated,
        aggregate=rule,
        _data=None if settings.data is None else _source(sections["data"], "data"),
        _sources=sources,
        _model=call_of(sections["model"], "model", MODELS, SUPPLIED),
        _augment=augment,
        _plugins=plugins,
        _search_path=search_path,
        _tree=tree,
    )


def overridden(file: Path, overrides: Iterable[str]) -> Node:
    """Reads a config, expands its short forms and applies the overrides, without checking it."""
    return prepared(_yaml.read(file), overrides)


def prepared(tree: Node, overrides: Iterable[str] = ()) -> Node:
    if tree.value is None:
        raise tree.error("the config is empty; `tracker init` writes one to start from")
    if not isinstance(tree.value, dict):
        raise tree.error("a config is made of `key: value` lines; `tracker init` writes one")
    # In any other file, `classes` is a misplaced option, and must not be dropped in silence.
    if "data_found" in tree.value or "trainable_parameters" in tree.value:
        tree.value = {key: node for key, node in tree.value.items() if key not in _DERIVED_KEYS}
    _expand(tree)
    for override in overrides:
        _override(tree, override)
        _expand(tree)
    _refuse_masked(tree, "")
    return tree


def _folder(run: str) -> Path:
    return url.folder() if (url := parse_url(run)) else expanded(run)


def _default_folder(file: Path) -> Path:
    """A run's own config.yaml continues that run. Any other config trains in ``runs/NAME``."""
    in_a_run = any((file.parent / "log").glob("[0-9]*.jsonl"))
    return file.parent if in_a_run else Path("runs", file.stem)


def _source(node: Node, key: str) -> Call:
    """Data that is named by its path alone is a folder, or else an .npz file."""
    normalise_keys(node, ["name", "path"])
    options: dict[str, Node] = node.value
    if "name" not in options and "path" in options:
        kind = "npz" if str(options["path"].value).lower().endswith(".npz") else "folder"
        options["name"] = Node(kind, node.where)
    return call_of(node, key, DATA)


def _expand(tree: Node) -> None:
    """Writes out the short forms, so that checks and overrides meet only the long ones."""
    normalise_keys(tree, _File.model_fields)
    sections: dict[str, Node] = tree.value
    for key, section in sections.items():
        if normalised(key) in Recipe.model_fields:
            raise section.error(
                f"{key!r} is a key of recipe; put it there, as recipe.{normalised(key)}"
            )
    _plugins.as_mapping(sections.setdefault("plugins", _plugins.defaults(tree.where)))
    if (node := sections.get("model")) and isinstance(node.value, str):
        _nest(node, "name")
    if node := sections.get("augment"):
        _expand_augment(node)

    clients = _find(tree, "federated", "clients")
    for node in [sections.get("data"), *(clients.children().values() if clients else ())]:
        if node and isinstance(text := node.value, str):
            is_path = ":" not in text and any(sign in text for sign in "/.")
            _nest(node, "path" if is_path else "name")
    transfer = _find(tree, "recipe", "transfer")
    if transfer and isinstance(transfer.value, str):
        _nest(transfer, "source")
    step = _find(tree, "recipe", "step")
    if step and isinstance(step.value, str):
        step.value = STEPS.get(normalised(step.value), step.value)


def _expand_augment(node: Node) -> None:
    if isinstance(node.value, bool):
        node.value = {} if node.value else None
    elif isinstance(node.value, str):
        _nest(node, "name")
    if isinstance(node.value, dict):
        normalise_keys(node, ["name"])
        node.value.setdefault("name", Node("jitter", node.where))


def _nest(node: Node, key: str) -> None:
    node.value, node.spelling = {key: Node(node.value, node.where, node.spelling)}, None


def _find(node: Node, *keys: str) -> Node | None:
    if not keys:
        return node
    found = (child for key, child in node.children().items() if normalised(str(key)) == keys[0])
    return next((_find(child, *keys[1:]) for child in found), None)


def _override(tree: Node, override: str) -> None:
    path, equals, text = override.partition("=")
    keys = [key.strip() for key in path.split(".")]
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise UsageError(f"{path!r:.80} is not of the form KEY=VALUE, as in recipe.lr=0.01")
    where = f"argument {path.strip()}=..."  # without the value, which may be a secret
    new = _yaml.parse_value(text, where)
    node = tree
    for depth, key in enumerate(keys, start=1):
        if node.value is None or isinstance(node.value, bool):
            node.value, node.spelling = {}, None
        if not isinstance(node.value, dict):
            raise new.error(f"{'.'.join(keys[: depth - 1])} is not a section; give its whole value")
        if key not in node.value:
            key = next((each for each in node.value if normalised(each) == normalised(key)), key)
        if depth == len(keys):
            node.value[key] = new
        node = node.value.setdefault(key, Node({}, where))


def _refuse_masked(node: Node, key: str) -> None:
    """Refuses a masked secret, which a run's own config.yaml has in place of the real one."""
    text = node.value
    if isinstance(text, str) and (text == MASK or _MASKED_PART.search(text)):
        raise node.error(f"{key} has a secret masked out of it; give it again as {key}=VALUE")
    for name, child in node.children().items():
        _refuse_masked(child, f"{key}.{name}" if key else name)
