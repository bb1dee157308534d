import contextlib
import json
import math
import shutil
import tracemalloc
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracker
from support.jobs import points
from tracker._log.format import json_schema
from tracker.errors import LogError, UnknownMetricError

ROOT = Path(__file__).parents[2]
NAMES = ["", "a\nb", "\u2028\x85", "../x", 'q"\\', "é" * 3000]


def make_log(run_dir):
    with tracker.start(run_dir, config={"lr": 0.1}, plugins=[]) as run:
        for step in range(1, 6):
            run.log(loss=step / 8)
        run.log_text("sample", "é\n")
    return run_dir / "log" / "0001.jsonl"


@pytest.fixture
def log(run_dir):
    return make_log(run_dir)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A log file to overwrite, its contents and its events."""
    log = make_log(tmp_path_factory.mktemp("run"))
    return log, log.read_bytes(), list(tracker.load(log.parents[1]).events())


def test_any_name_and_any_float_round_trip_as_strict_json(run_dir):
    floats = [math.inf, -math.inf, 0.0, 5e-324, 0.1 + 0.2, 1.7976931348623157e308]
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(dict(zip(NAMES, floats, strict=True)), nan=math.nan)
    found = points(run_dir)
    assert math.isnan(found.pop("nan")[0][1])
    assert found == {name: [(1, value)] for name, value in zip(NAMES, floats, strict=True)}
    validator = jsonschema.Draft202012Validator(json_schema())
    for line in (run_dir / "log" / "0001.jsonl").read_bytes().split(b"\n")[:-1]:
        validator.validate(json.loads(line, parse_constant=pytest.fail))
    assert not validator.is_valid({"type": "metrics", "values": {"a": "high"}})


def test_the_published_schema_is_the_models():
    assert json.loads((ROOT / "docs" / "log.schema.json").read_text()) == json_schema(), (
        "make schema"
    )


def test_every_cut_reads_as_a_prefix(shared):
    log, data, whole = shared
    for size in range(len(data) + 1):
        log.write_bytes(data[:size])
        record = tracker.load(log.parents[1])
        assert list(record.events()) == whole[: max(0, data[:size].count(b"\n") - 1)]
        assert record.status == ("finished" if size == len(data) else "killed")
        assert not record.damage


@pytest.mark.parametrize("kept", [0, 10, -30])
def test_a_run_with_a_cut_log_resumes(run_dir, log, kept):
    log.write_bytes(log.read_bytes()[:kept])
    with tracker.start(run_dir, config={"lr": 0.1}, plugins=[]) as run:
        run.log(loss=9.0, step=6)
    assert [step for step, _ in points(run_dir)["loss"]] == (
        [6] if kept >= 0 else [1, 2, 3, 4, 5, 6]
    )


@pytest.mark.parametrize(
    "junk",
    [b"{oops", b"\0" * 50, b"[1]", b'{"type":"metrics","values":3}', b"x" * (2**24 + 1)],
    ids=len,
)
def test_damage_is_named_and_the_rest_is_read(run_dir, log, junk, caplog):
    lines = log.read_bytes().split(b"\n")
    lines[4] = junk
    log.write_bytes(b"\n".join(lines))
    record = tracker.load(run_dir)
    assert record.metric("loss").steps == [1, 3, 4, 5]
    (message,) = record.damage
    assert f"{log}, line 5: " in message
    assert ("16 MiB" in message) == (len(junk) > 2**24)
    assert caplog.text.count("line 5") == 1


def test_an_endless_line_is_passed_in_bounded_memory(run_dir, log):
    with log.open("ab") as file:
        file.truncate(300 * 2**20)
    tracemalloc.start()
    try:
        assert len(list(tracker.load(run_dir).events())) == 9
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()


def test_a_log_saved_again_by_an_editor_reads_the_same(run_dir, log):
    before = list(tracker.load(run_dir).events())
    lines = [json.dumps(json.loads(line)) for line in log.read_bytes().splitlines()]
    log.write_bytes(("\r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig"))
    record = tracker.load(run_dir)
    assert (list(record.events()), record.status, record.damage) == (before, "finished", [])


def test_unknown_types_pass_through_and_unknown_fields_are_ignored(run_dir, log):
    with log.open("a") as file:
        file.write('{"type":"later.kind","step":5,"x":[1]}\n')
        file.write('{"type":"metrics","step":6,"values":{"loss":1},"later":true}\n')
    *_, unknown, metrics = tracker.load(run_dir).events()
    assert (unknown.type, unknown.x, metrics.values) == ("later.kind", [1], {"loss": 1})


def test_a_newer_format_says_to_upgrade(run_dir, log):
    log.write_bytes(log.read_bytes().replace(b'"format":1', b'"format":2'))
    for call in (tracker.load, tracker.start):
        with pytest.raises(LogError, match="upgrade tracker"):
            call(run_dir)


def test_what_is_not_there_is_named(run_dir, log, tmp_path):
    with pytest.raises(LogError, match="is not a run"):
        tracker.load(tmp_path)
    with pytest.raises(UnknownMetricError, match="did you mean 'loss'"):
        tracker.load(run_dir).metric("los")


@pytest.mark.parametrize("link", ["log", "log/0001.jsonl"])
def test_links_out_of_the_folder_are_not_followed(run_dir, log, tmp_path, link):
    (run_dir / link).symlink_to(
        shutil.move(run_dir / link, tmp_path / "outside") and tmp_path / "outside"
    )
    with pytest.raises(LogError, match="links are not followed"):
        tracker.load(run_dir)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)
FIELDS = "type step time values from_position from_step supersedes names of position format name"


@settings(max_examples=300)
@given(data=st.data())
def test_fuzzed_logs_raise_only_log_error(shared, data):
    log, whole, _ = shared
    lines = whole.splitlines()
    for _ in range(data.draw(st.integers(0, 3))):
        index = data.draw(st.integers(0, len(lines) - 1))
        field = data.draw(st.sampled_from(FIELDS.split()))
        value = data.draw(JSON | st.sampled_from(["start", "supersede", "checkpoint", "end"]))
        lines[index] = json.dumps(json.loads(lines[index]) | {field: value}).encode()
    mutated = bytearray(b"\n".join(lines) + b"\n")
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, len(mutated)))
        mutated[at : at + data.draw(st.integers(0, 30))] = data.draw(
            st.binary(max_size=8) | st.just(b"[" * 5000) | st.just(b"9" * 5000)
        )
    log.write_bytes(whole)
    log.with_name("0002.jsonl").write_bytes(mutated)
    try:
        with contextlib.suppress(LogError):
            record = tracker.load(log.parents[1])
            assert len(list(record.events())) <= 2 * len(lines) + 24
            assert all(record.metric(name).steps for name in record.names)
            assert record.best is None
    finally:
        log.with_name("0002.jsonl").unlink()
