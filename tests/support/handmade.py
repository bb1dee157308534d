"""Run folders written line by line, and a sink driven by hand, to reach states that need luck."""

import json
import uuid

import tracker
from tracker import events
from tracker.plugin import Retry, SinkContext

EPOCH = 1_700_000_000.0


class HandmadeRun:
    """Each event is one second after the one before."""

    def __init__(self, folder, **start):
        self.dir = folder
        self.id = uuid.uuid4().hex
        self.attempt = 0
        self.time = EPOCH - 1
        (folder / "log").mkdir(parents=True)
        self.start(**start)

    def start(self, **fields):
        self.attempt += 1
        self._file = self.dir / "log" / f"{self.attempt:04d}.jsonl"
        header = {"type": "header", "format": 1, "run_id": self.id, "attempt": self.attempt}
        self._file.write_text(json.dumps(header) + "\n")
        return self.add(events.Start(run_id=self.id, attempt=self.attempt, **fields))

    def add(self, *new):
        with self._file.open("a", encoding="utf-8") as file:
            for event in new:
                self.time += 1
                file.write(event.model_copy(update={"time": self.time}).model_dump_json() + "\n")
        return self

    def log(self, steps, **series):
        """``log(range(3), loss=10)`` gives loss the value ``10 + step`` at each step."""
        rows = ((step, {name: base + step for name, base in series.items()}) for step in steps)
        return self.add(*(events.Metrics(step=step, values=values) for step, values in rows))

    def end(self, status="finished", **fields):
        return self.add(events.End(status=status, **fields))

    def events(self):
        return list(tracker.load(self.dir).events())

    def context(self, *, from_start=True):
        return SinkContext(self.dir, self.id, self.attempt, from_start)


def insist(call, *arguments, tries=200):
    """Repeats a hook as the follower does, without the pauses."""
    for _ in range(tries - 1):
        try:
            return call(*arguments)
        except Retry:
            pass
    return call(*arguments)
