"""Lists the files that a run kept, and those of other runs that it read."""

from typing import Any

from tracker._report.commands import quoted
from tracker._report.parts import Limits, Part
from tracker._report.plain import line
from tracker.events import Artifact, Input


class Artifacts:
    def __init__(self) -> None:
        self._kept: list[Artifact] = []
        self._inputs: list[Input] = []

    def apply(self, event: Artifact | Input) -> None:
        if isinstance(event, Artifact):
            self._kept.append(event)
        else:
            self._inputs.append(event)

    def describe(self, part: Part, limits: Limits) -> dict[str, Any]:
        """The newest come first."""
        return {
            "artifacts": [
                each.model_dump(include={"step", "time", "size"})
                | {"name": line(each.name), "word": quoted(each.name), "id": part.offer(each.path)}
                for each in part.first(self._kept[::-1], limits.artifacts, "artifacts")
            ],
            "inputs": [
                each.model_dump(include={"step", "time", "kind", "source_step"})
                | {key: line(getattr(each, key)) for key in ("name", "run_id", "run_name")}
                for each in part.first(self._inputs[::-1], limits.artifacts, "inputs")
            ],
        }
