"""File names and the encoding of one line. docs/log-format.md describes them."""

import re
from typing import Any, Literal

from pydantic import ValidationError
from pydantic.json_schema import models_json_schema
from pydantic_core import PydanticSerializationError, from_json

from tracker import events
from tracker.errors import UsageError
from tracker.events import Event, Metrics, Model, Unknown

FORMAT = 1
MAX_LINE = 16 * 2**20
LOG_DIR = "log"
MEDIA_DIR = "media"
_RESERVED = (f"{LOG_DIR}/", "checkpoints/", "sinks/", ".", "/")
#: How every ``Metrics`` line that we write begins, so that readers can sort lines unparsed.
METRICS_PREFIX = b'{"type":"metrics",'
#: Rank 0's files. The other ranks' files are kept beside them, but are not the run's stream.
ATTEMPT_FILE = re.compile(r"([0-9]{4}|[1-9][0-9]{4,8})\.jsonl")


class Header(Model):
    """The first line of every log file."""

    type: Literal["header"] = "header"
    format: int = FORMAT
    run_id: str = ""
    attempt: int = 0
    rank: int = 0


class _UnknownPersistent(Unknown):
    """A user's ``PersistentEvent`` whose class this process has not imported."""

    _persistent = True


def file_of(event: Event) -> str | None:
    """Returns the path of the media file that an event carries, whether or not its class is known."""
    path = getattr(event, "path", None)
    return path if isinstance(path, str) and not path.startswith(_RESERVED) else None


def file_name(attempt: int, rank: int = 0) -> str:
    return f"{attempt:04d}.jsonl" if rank == 0 else f"{attempt:04d}.rank{rank}.jsonl"


def encode(event: Model) -> bytes:
    try:
        line = event.__pydantic_serializer__.to_json(event, warnings=False)
    except PydanticSerializationError as error:
        raise UsageError(
            f"this {type(event).__name__} event cannot be written as JSON ({error}); "
            "use plain numbers, lists, dicts and valid Unicode text"
        ) from None
    if len(line) > MAX_LINE:
        raise UsageError(
            f"this {type(event).__name__} event takes {len(line):,} bytes and a log line holds "
            "16 MiB; keep bulk data with run.log_artifact"
        )
    return line + b"\n"


def decode(line: bytes) -> Event:
    """Raises ``ValueError`` for a line that is not an event."""
    if line.startswith(METRICS_PREFIX):
        return Metrics.model_validate_json(line)
    text = line.decode("utf-8-sig")  # an editor may have saved the file
    fields = from_json(text)
    name = fields.get("type") if isinstance(fields, dict) else None
    persistent = isinstance(fields, dict) and fields.get("survives_rewind") is True
    unknown = _UnknownPersistent if persistent else Unknown
    cls = events._classes.get(name, unknown) if isinstance(name, str) else unknown
    try:
        return cls.model_validate_json(text)
    except ValidationError:
        if cls.__module__ == events.__name__:
            raise
        return unknown.model_validate_json(text)  # written by another version of a user's class


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema of one line."""
    built_in = {n: cls for n, cls in events._classes.items() if cls.__module__ == events.__name__}
    models: list[type[Model]] = [Header, *built_in.values()]
    lines: list[type[Model]] = [*models, Unknown]
    _, schema = models_json_schema([(model, "validation") for model in lines])
    definitions = _allow_non_finite(schema["$defs"])
    for model in models:
        definitions[model.__name__].setdefault("required", []).insert(0, "type")
    definitions["Unknown"]["properties"]["type"]["not"] = {"enum": ["header", *built_in]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of a tracker log, format {FORMAT}",
        "oneOf": [{"$ref": f"#/$defs/{model.__name__}"} for model in lines],
        "$defs": definitions,
    }


def _allow_non_finite(node: Any) -> Any:
    if not isinstance(node, dict):
        return [_allow_non_finite(item) for item in node] if isinstance(node, list) else node
    if node.get("type") == "number":
        either = [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]
        return {key: value for key, value in node.items() if key != "type"} | {"anyOf": either}
    return {key: _allow_non_finite(value) for key, value in node.items()}
