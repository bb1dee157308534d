"""Any sequence of logs, crashes and rewinds reads as a list in memory says, in sinks too."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

import tracker
from tracker._delivery.delivery import Delivery
from tracker._log.history import CONFIRM_REWIND
from tracker._log.writer import LogWriter
from tracker._shared.plugins import Plugin
from tracker.events import Metrics, Start, Supersede


def flat(events):
    metrics = (event for event in events if isinstance(event, Metrics))
    return [(name, e.step, value) for e in metrics for name, value in e.values.items()]


class Mirror:
    def __init__(self):
        self.points = []
        self.resets = 0

    @tracker.hookimpl
    def on_events(self, events):
        self.points += flat(events)

    @tracker.hookimpl
    def on_reset(self):
        self.points = []
        self.resets += 1


STEP = st.integers(0, 6)
ACTION = st.one_of(
    st.tuples(st.just("log"), STEP, st.sampled_from(["a", "b", "ab"])),
    st.tuples(st.just("log"), STEP, st.sampled_from(["a", "b", "ab"])),
    st.tuples(st.sampled_from(["mark", "deliver", "rerun", "look"])),
    st.tuples(st.sampled_from(["to_mark", "to_step"]), STEP),
)


@settings(max_examples=250)
@given(st.lists(ACTION, min_size=8, max_size=30), st.booleans())
def test_the_reader_and_a_sink_agree_with_the_model(actions, torn):
    folder = Path(tempfile.mkdtemp())
    model, marks, mirror, seen = [], [], Mirror(), None
    attempt, writer = 1, LogWriter(folder, Start(run_id="r", attempt=1))
    this_attempt, brought_back = set(), []

    def deliver():
        before, resets = list(mirror.points), mirror.resets
        Delivery(folder, Plugin("mirror", mirror)).catch_up(from_start=False, timeout=0)
        assert mirror.points == model
        # A branch that comes back may lie behind the cursor, which also takes a reset.
        if not brought_back:
            assert (mirror.resets > resets) == (model[: len(before)] != before)
        brought_back.clear()

    for value, (kind, *details) in enumerate(actions):
        if kind == "log":
            step, names = details
            if seen is not None and (fresh := set(names) - seen):
                writer.write(Supersede(step=step, of="metrics", names=sorted(fresh)))
                model = [p for p in model if p[0] not in fresh or p[1] < step or p in this_attempt]
                seen |= fresh
            writer.write(Metrics(step=step, values=dict.fromkeys(names, value)))
            model = model + [(name, step, value) for name in names]
            this_attempt.update(model[-len(names) :])
        elif kind == "mark":
            marks.append((writer.position, model))
        elif kind == "deliver":
            deliver()
        else:
            writer.close()
            if torn:
                with writer.path.open("ab") as file:
                    file.write(b'{"type":"metrics","step":1,"val')
            rewind, seen, this_attempt = {}, None, set()
            if kind == "to_mark" and marks:
                position, marked = marks[details[0] % len(marks)]
                brought_back += set(marked) - set(model)
                model, rewind = marked, {"from_position": position, "deferred": details[0] > 3}
            elif kind == "look" and marks:  # a resume that never trains
                rewind = {"from_position": marks[0][0], "deferred": True}
            elif kind == "to_step":
                model = [point for point in model if point[1] <= details[0]]
                rewind = {"from_step": details[0]}
            else:
                seen, rewind = set(), {"supersedes": True}
            attempt += 1
            writer = LogWriter(folder, Start(run_id="r", attempt=attempt, **rewind))
            if kind == "to_mark" and rewind.get("deferred"):
                writer.write(Supersede(of=CONFIRM_REWIND, names=[]))
    writer.close()
    record = tracker.load(folder)
    assert flat(record.events()) == model
    for name in record.names:
        assert record.metric(name).values == [value for n, _, value in model if n == name]
    deliver()
    shutil.rmtree(folder)
