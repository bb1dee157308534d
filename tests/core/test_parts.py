"""Parts of a live run, each built alone."""

from graphlib import TopologicalSorter

import grimp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracker._run.loop import policy
from tracker._run.loop.policy import Requests, Verdict
from tracker._run.recording.counter import StepCounter, StepSource
from tracker._run.recording.rerun import Rerun, RerunFilter
from tracker.events import Metrics


@given(st.lists(st.none() | st.integers(0, 50)), st.integers(0, 9))
def test_only_passes_move_the_step_once_training_has_begun(calls, start):
    counter = StepCounter(start, start)
    for step in calls:
        counter.for_call(step, in_pass=False)
    counter.begin_pass(training=True)
    counter.advance()
    placed = [counter.for_call(step, in_pass=False) for step in calls]
    assert placed == [start + 1 if step is None else step for step in calls]
    assert (counter.value, counter.source) == (start + 1, StepSource.PASSES)


@pytest.mark.parametrize(("kind", "signal"), [("step", 15), ("end", 0)])
def test_any_ranks_request_decides_for_all(kind, signal):
    def checkpointer(requested):
        return Verdict(False, {"last": 1} if requested else {}, None)

    requests = [Requests(), Requests(stop=True), Requests(signal=15)]
    decision = policy.decide(kind, requests, checkpointer, has_objects=True)
    assert (decision.stop, bool(decision.keep), decision.signal) == (True, bool(signal), signal)
    assert not policy.decide(kind, requests, checkpointer, has_objects=False).keep


def test_a_rerun_supersedes_each_name_once():
    written = []
    events = RerunFilter(Rerun(supersedes=True), written.append)
    for step, names in enumerate(["a", "ab", "ab"]):
        events.write(Metrics(step=step, values=dict.fromkeys(names, 0)), own_step=False)
    assert [(e.step, e.names) for e in written if e.type == "supersede"] == [(0, ["a"]), (1, ["b"])]


def test_no_files_import_each_other():
    """import-linter compares siblings, and this also sees a package's own ``__init__``."""
    graph = grimp.build_graph("tracker", "tracker_plugins", "tracker_integrations", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules) > 100
