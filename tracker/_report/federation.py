"""Gathers a federated run's rounds and clients from its events."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from tracker._report.curves import Curve
from tracker._report.parts import Limits, Part
from tracker._report.plain import line, paragraph
from tracker.events import ClientFailure, ClientResult, Costs, RoundEnd

_Points = list[tuple[int, float, float]]
#: Each part has a label, a field of ``Costs`` and its colour's index in the page's palette.
_ROUND_PARTS = (
    ("Total", "seconds", 9),
    ("Compute", "compute_seconds", 0),
    ("Data copy", "copy_seconds", 1),
    ("Communication", "communication_seconds", 2),
)


@dataclass
class _Client:
    rounds: int = 0
    failures: int = 0
    examples: int = 0
    failure: str = ""
    values: dict[str, float] = field(default_factory=dict)


class Federation:
    """Accumulates the rounds, and each client's counts, costs and curves."""

    def __init__(self) -> None:
        self._rounds: list[RoundEnd] = []
        self._clients: defaultdict[str, _Client] = defaultdict(_Client)
        self._costs: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._values: dict[str, defaultdict[str, _Points]] = {}
        self._compute: defaultdict[str, _Points] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._rounds or self._clients)

    def apply(self, event: ClientResult | ClientFailure | RoundEnd) -> None:
        if isinstance(event, RoundEnd):
            self._rounds.append(event)
            return
        client = self._clients[event.client]
        if isinstance(event, ClientFailure):
            client.failures += 1
            client.failure = paragraph(f"round {event.step}, {event.kind}: {event.message}", 300)
            return
        client.rounds += 1
        client.examples = event.examples
        self._costs[event.client].update(event.costs.model_dump())
        self._compute[event.client].append((event.step, event.time, event.costs.compute_seconds))
        for name, value in event.values.items():
            client.values[line(name)] = value
            points = self._values.setdefault(name, defaultdict(list))[event.client]
            points.append((event.step, event.time, value))

    def describe(self, part: Part, limits: Limits) -> dict[str, Any]:
        """Returns data for a table of the clients, and for charts with a line for each."""
        names = part.first(list(self._clients), limits.clients, "clients")
        drawn = part.first(names, limits.client_lines, "clients' curves")
        ranked = sorted(self._values, key=lambda name: "loss" not in name)
        values = part.first(ranked, limits.client_values, "clients' values")

        def chart(title: str, parts: list[tuple[str, _Points, int]], seconds: bool) -> Any:
            offered = [
                {
                    "label": line(label),
                    "id": part.add_curve(Curve.of(points), "round", title, label),
                    "color": color,
                }
                for label, points, color in parts
                if points
            ]
            return {"title": title, "seconds": seconds, "lines": offered}

        def by_client(points: dict[str, _Points]) -> list[tuple[str, _Points, int]]:
            return [(name, points.get(name, []), i) for i, name in enumerate(drawn)]

        by_part = [
            (label, [(r.step, r.time, getattr(r.costs, cost)) for r in self._rounds], color)
            for label, cost, color in _ROUND_PARTS
        ]
        charts = [
            *(chart(f"{line(n)} by client", by_client(self._values[n]), False) for n in values),
            chart("Time per round", by_part, True),
            chart("Compute by client", by_client(self._compute), True),
        ]
        no_costs = dict.fromkeys(Costs.model_fields, 0)
        return {
            "rounds": len(self._rounds),
            "secure": any(each.secure for each in self._rounds),
            "total": self._rounds[-1].total.model_dump() if self._rounds else None,
            "client_count": len(self._clients),
            "clients": [
                {"name": line(name), **asdict(self._clients[name]), **no_costs, **self._costs[name]}
                for name in names
            ],
            "charts": [each for each in charts if each["lines"]],
        }
