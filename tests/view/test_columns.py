"""The column reader against the event-by-event reading, with and without its cache."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tracker
from support.handmade import HandmadeRun
from tracker._log.columns import Columns
from tracker._log.columns.block import Thresholds
from tracker._log.columns.bulk import parse_bulk
from tracker._log.digest import digest_events
from tracker._log.history import History
from tracker._log.reader import Damage
from tracker._record.record import SeriesCache
from tracker._record.summary import summary_of
from tracker.events import EpochEnd, Metrics, Position, Start, Supersede, Text

#: Short logs take the paths of long ones: many blocks, the bulk parser and the cache.
MINIATURE = Thresholds(block_bytes=700, cache_bytes=0, bulk_bytes=0, import_bytes=0)


def by_events(run_dir):
    """Numbers are compared as text, which tells -0.0 from 0.0 and takes NaN for NaN."""
    found = {}
    for event in History(run_dir, Damage(quiet=True)).events():
        if isinstance(event, Metrics):
            for name, value in event.values.items():
                found.setdefault(name, []).append(repr((event.step, event.time, value)))
    return found


def by_columns(run_dir, thresholds):
    history = History(run_dir, Damage(quiet=True))
    read = Columns(history, thresholds)
    arrays = {
        name: [array.tolist() for array in (*read.axes(name), read.array(name, "values"))]
        for name in read.names
    }
    points = {name: list(map(repr, zip(*lists, strict=True))) for name, lists in arrays.items()}
    return points, history.damage.messages


ODD_NAMES = [
    "",
    ":",
    ",",
    "{",
    '"',
    "\\",
    'a":1,"b',
    "n",
    "values",
    "NaN",
    "é",
    "\n",
    "\u2028",
    "}",
]
NAMES = st.sampled_from(["a", "b", "c"]) | st.sampled_from(ODD_NAMES) | st.text(max_size=3)
STEPS = st.integers(0, 8) | st.integers(-(2**63) + 1, 2**63 - 1)
NUMBERS = st.sampled_from(
    [
        "0",
        "-0",
        "-0.0",
        "7",
        "-7",
        "1e5",
        "1E5",
        "1e+300",
        "1e999",
        "-1e999",
        "1e-999",
        "5e-324",
        "9007199254740993",
        "123456789012345678901234567890",
        "0.1234567890123456789012345",
        '"NaN"',
        '"Infinity"',
        '"-Infinity"',
        "NaN",
        "Infinity",
        '"nan"',
        '"1.5"',
        "true",
        "null",
        "01",
        "1.",
        ".5",
        "+1",
        "0e0",
        "1.e5",
        "-01",
        "0x1F",
        "inf",
        "[]",
        "{}",
    ]
)
SPELLINGS = st.sampled_from(['"a"', '"\\u0061"', '"b"', '"\\ud800"', '"\\q"', '"\\\\"', '"\t"'])
METRICS = st.builds(
    Metrics,
    step=STEPS,
    time=st.floats(),
    values=st.dictionaries(NAMES, st.floats(), max_size=4),
    n=st.floats(0, 100),
)
PLAIN = st.builds(
    Metrics,
    step=st.integers(0, 8),
    time=st.floats(0, 2e9),
    values=st.dictionaries(st.sampled_from(["a", "b", "c"]), st.floats(), min_size=1),
)
OTHERS = (
    st.builds(Supersede, step=STEPS, of=st.just("metrics"), names=st.lists(NAMES, max_size=3))
    | st.builds(EpochEnd, epoch=st.just(1), seconds=st.just(1), total_seconds=st.just(1))
    | st.builds(Text, name=NAMES, text=st.just('{"type":"metrics","step":1}'))
)


def written(event):
    return event.model_dump_json().encode()


def handwritten(step, time, points):
    values = ",".join(f"{name}:{number}" for name, number in points)
    return f'{{"type":"metrics","step":{step},"time":{time},"values":{{{values}}},"n":1}}'.encode()


def spliced(line, at, length, insert):
    at %= len(line) + 1
    return line[:at] + insert + line[at + length :]


SPLICE = st.integers(0, 5000), st.integers(0, 3), st.binary(max_size=2)
SPLICES = st.tuples(*SPLICE)
LINES = st.one_of(
    PLAIN.map(written),
    METRICS.map(written),
    OTHERS.map(written),
    PLAIN.map(lambda event: written(event) + b"\r"),
    METRICS.map(lambda event: json.dumps(event.model_dump(), sort_keys=True).encode()),
    st.builds(
        handwritten,
        st.sampled_from(["1", "-0", "2.0", "2.5", '"3"']),
        st.just("1.5") | NUMBERS,
        st.lists(st.tuples(SPELLINGS, st.just("2.5") | NUMBERS), max_size=3),
    ),
    st.builds(lambda line, splice: spliced(line, *splice), PLAIN.map(written), SPLICES),
    st.sampled_from([b"", b" ", b"\x00\x00", b"\xff", b"[]"]),
)
ATTEMPTS = st.tuples(
    st.fixed_dictionaries(
        {
            "from_step": st.none() | st.integers(0, 8),
            "from_position": st.none()
            | st.builds(Position, st.integers(1, 3), st.integers(0, 1500)),
            "supersedes": st.booleans(),
        }
    ),
    st.lists(LINES, min_size=3, max_size=16),
    st.booleans(),
)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.lists(ATTEMPTS, min_size=1, max_size=3), SPLICES, st.sampled_from([0, 256]))
def test_columns_equal_events_for_any_log_as_it_changes(attempts, splice, few_points):
    thresholds = replace(MINIATURE, join_below_points=few_points)
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        (run / "log").mkdir()
        for number, (options, lines, cut_short) in enumerate(attempts, 1):
            start = written(Start(run_id="x", attempt=number, **options))
            whole = b"\n".join([b'{"type":"header"}', start, *lines]) + b"\n" * (not cut_short)
            path = run / "log" / f"{number:04d}.jsonl"
            for contents in whole[: len(whole) * 2 // 3], whole:
                path.write_bytes(contents)
                assert by_columns(run, thresholds)[0] == by_events(run)
        path.write_bytes(spliced(whole, *splice))
        cached = by_columns(run, thresholds)
        assert cached[0] == by_events(run)
        shutil.rmtree(run / ".cache", ignore_errors=True)
        assert by_columns(run, thresholds) == cached
        history = History(run, Damage(quiet=True))
        digests = Columns(history, thresholds).digest(), digest_events(history)
        long, short = (summary_of(history, digest, alive=False) for digest in digests)
        assert json.loads(long.model_dump_json()) == json.loads(short.model_dump_json())


def test_every_line_that_the_writer_writes_takes_the_bulk_path():
    values = [0.0, -0.0, 1e16, -1e-7, 123456.789, 5e-324, math.nan, math.inf, -math.inf]
    names = ["loss", "a b/é", ":", "x,", "back\\slash", "\n"]
    lines = [Metrics(step=2**40, time=1.7e9, values=dict.fromkeys(names, v)) for v in values]
    table, left = parse_bulk(b"".join(written(line) + b"\n" for line in lines))
    assert left == []
    assert table.names == names
    assert repr(table.values.tolist()) == repr(values * len(names))


def among_regular_lines(odd_one):
    usual = handwritten(5, "1.5", [('"a"', "2.5"), ('"é"', "-1e-7")])
    return b"".join(line + b"\n" for line in [odd_one, *[usual] * 70, odd_one])


NEAR_NUMBERS = NUMBERS | st.text("0019.eE+-", max_size=6) | st.integers(0, 10**26).map(str)


@settings(max_examples=600)
@given(
    st.builds(
        lambda step, time, a, b: handwritten(step, time, [('"a"', a), ('"é"', b)]),
        *[st.just("3") | NEAR_NUMBERS] * 4,
    )
    | st.builds(spliced, st.just(among_regular_lines(b"").split(b"\n")[1]), *SPLICE)
)
def test_lines_parsed_in_bulk_mean_what_they_mean_to_the_decoder(line):
    chunk = among_regular_lines(line)
    table, left = parse_bulk(chunk)
    if table is None:  # one name that is not valid text leaves the whole chunk to the decoder
        assert left == [(0, len(chunk))]
        return
    name_ids, lines, values = table.in_log_order()
    found = {}
    for name, index, value in zip(name_ids, lines, values.tolist(), strict=True):
        found.setdefault(index, {})[table.names[name]] = value
    for index, offset in enumerate(table.offsets.tolist()):
        event = Metrics.model_validate_json(chunk[offset : chunk.index(b"\n", offset)])
        ours = table.steps[index].item(), table.times[index].item(), sorted(found[index].items())
        assert repr(ours) == repr((event.step, event.time, sorted(event.values.items())))
    assert len(table.offsets) + len(left) == chunk.count(b"\n")


def test_lines_with_other_names_are_parsed_in_bulk_too():
    table, left = parse_bulk(among_regular_lines(written(Metrics(values={"train/a": 1.0}))))
    assert (table.names, left) == (["train/a", "a", "é"], [])
    assert table.values.tolist() == [1.0] * 2 + [2.5] * 70 + [-1e-7] * 70


def test_bulk_numbers_are_exact_to_the_last_bit():
    values = np.random.default_rng(0).integers(0, 2**64, 20_000, np.uint64).view(np.float64)
    values = values[np.isfinite(values)]
    table, left = parse_bulk(b"".join(written(Metrics(values={"x": v})) + b"\n" for v in values))
    assert left == []
    assert table.values.tobytes() == values.tobytes()


def test_series_are_plain_lists_and_arrays_of_their_own(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        run.log(z=1, a=2.5)
        run.log(z=3)
    loaded = tracker.load(run_dir)
    series = loaded.metric("z")
    assert (loaded.names, loaded.step) == (["z", "a"], 2)
    assert repr((series.steps, series.values, len(series))) == "([1, 2], [1.0, 3.0], 2)"
    steps, times, values = series.to_numpy()
    assert (steps.dtype, times.tolist(), values.dtype) == (np.int64, series.times, np.float64)
    values[:] = 0
    assert series.to_numpy()[2].tolist() == [1.0, 3.0]
    assert series == tracker.load(run_dir).metric("z") != loaded.metric("a")
    with pytest.raises(KeyError, match="choose from: a, z"):
        loaded.metric("q")


def test_metrics_logged_together_share_steps_that_cannot_be_changed(run_dir):
    HandmadeRun(run_dir).log([1, 2], a=0, b=0).log([3, 4], c=0)
    loaded = tracker.load(run_dir)
    a, b, c = (loaded.metric(name).to_numpy()[0] for name in "abc")
    assert (a is b, a.tolist(), c.tolist()) == (True, [1, 2], [3, 4])
    with pytest.raises(ValueError, match="read-only"):
        a -= 1


def test_a_long_log_without_its_metadata_is_searched_only_for_them(run_dir):
    with tracker.start(run_dir, config={"lr": 1}, plugins=[]) as run:
        run.log(a=2)
        run.emit(Text(name="padding", text="x" * 2**23))
    metadata = run_dir / ".cache" / "metadata.json"
    metadata.unlink()
    loaded = tracker.load(run_dir)
    assert (loaded.metric("a").values, metadata.exists()) == ([2], False)
    with tracker.start(run_dir, config={"lr": 3}, plugins=[], resume=True) as run:
        run.log(a=3)
    metadata.unlink()
    assert (loaded.status, loaded.config, metadata.exists()) == ("finished", {"lr": 1}, True)
    assert tracker.load(run_dir).config == {"lr": 3}


def test_a_record_lets_go_of_long_series(run_dir):
    HandmadeRun(run_dir).log(range(10), a=0, b=0, c=0, d=0)
    loaded = tracker.load(run_dir)
    assert loaded.metric("a") is loaded.metric("a")
    cache, columns = SeriesCache(most_points=30), Columns(History(run_dir))
    series = {name: cache.get(name, columns) for name in "abcd"}
    assert [cache.get(name, columns) is series[name] for name in "dcba"] == [True] * 3 + [False]


def test_a_runs_status_and_a_short_summary_need_no_numpy(run_dir):
    HandmadeRun(run_dir).log(range(3), a=0).end()
    script = """if True:
        import sys, tracker, tracker._record.summary
        record = tracker.load(sys.argv[1])
        tracker._record.summary.leave_summary(record.dir)
        print(record.status, "numpy" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script, run_dir]) == b"finished False\n"
    assert (run_dir / ".cache" / "summary.json").exists()


def test_a_step_beyond_64_bits_is_named_as_damage(run_dir):
    HandmadeRun(run_dir).log([1, 2**70, 3], a=0)
    loaded = tracker.load(run_dir)
    assert loaded.metric("a").steps == [1, 3]
    assert "line 4: its step does not fit" in loaded.damage[0]


class TestCache:
    @pytest.fixture(autouse=True, params=["stamps", "checksums"])
    def run(self, request, run_dir):
        """A cached run, known by its file's stamp or (as one just written is) by checksums."""
        settle_seconds = -1 if request.param == "stamps" else math.inf
        self.thresholds = replace(MINIATURE, settle_seconds=settle_seconds)
        self.made = HandmadeRun(run_dir).log(range(100), a=0)
        self.log = run_dir / "log" / "0001.jsonl"
        assert self.values() == list(range(100))
        # As if it had settled: wait for the file system's clock to tick.
        probe = run_dir / "probe"
        probe.touch()
        while probe.stat().st_ctime_ns <= self.log.stat().st_ctime_ns:
            probe.touch()

    def values(self, run_dir=None):
        self.history = History(run_dir or self.made.dir)
        self.columns = Columns(self.history, self.thresholds)
        return self.columns.array("a", "values").tolist()

    def test_only_what_was_added_is_parsed(self):
        assert (self.values(), self.columns.parsed_bytes) == (list(range(100)), 0)
        before = self.log.stat().st_size
        self.made.log(range(100, 120), a=0)
        assert self.values() == list(range(120))
        assert self.columns.parsed_bytes == self.log.stat().st_size - before

    def test_a_rewind_needs_no_parsing_of_the_old_log(self, run_dir):
        self.made.start(from_step=49).log(range(50, 60), a=1000)
        assert self.values() == [*range(50), *range(1050, 1060)]
        assert self.columns.parsed_bytes == (run_dir / "log" / "0002.jsonl").stat().st_size

    def test_a_cut_log(self):
        text = self.log.read_bytes()
        os.truncate(self.log, text.index(b'"step":40,'))
        assert self.values() == list(range(40))

    def test_damage_in_place_that_keeps_size_and_time(self, run_dir):
        before = self.log.stat()
        with self.log.open("r+b") as file:
            file.seek(self.log.read_bytes().index(b'"step":40,'))
            file.write(b"\0\0")
        os.utime(self.log, ns=(before.st_atime_ns, before.st_mtime_ns))
        for _ in range(2):
            assert self.values() == [*range(40), *range(41, 100)]
            places = [message.split(": ")[0] for message in self.history.damage.messages]
            assert places == [f"{self.log}, line 43"]
        assert self.columns.parsed_bytes == 0

    def test_another_runs_log_in_the_same_folder(self, run_dir, tmp_path):
        other = HandmadeRun(tmp_path / "other").log(range(100), a=100)
        shutil.rmtree(run_dir / "log")
        (other.dir / "log").rename(run_dir / "log")
        assert self.values() == list(range(100, 200))

    def test_a_copy_of_the_folder_keeps_its_cache(self, run_dir, tmp_path):
        shutil.copytree(run_dir, tmp_path / "copy")
        assert (self.values(tmp_path / "copy"), self.columns.parsed_bytes) == (list(range(100)), 0)

    @pytest.mark.parametrize("harm", ["delete", "empty", "zero", "swap", "folder"])
    @pytest.mark.parametrize("file", ["index.json", "0.bin"])
    def test_a_broken_cache(self, run_dir, harm, file):
        path = run_dir / ".cache" / "columns" / "0001" / file
        data = path.read_bytes()
        other = max(path.parent.glob("*.bin")).read_bytes()
        path.unlink()
        if harm == "folder":
            path.mkdir()
        elif harm != "delete":
            path.write_bytes({"empty": b"", "zero": data[:-90] + bytes(90), "swap": other}[harm])
        assert self.values() == self.values() == list(range(100))

    def test_deleting_the_cache_under_loaded_columns(self, run_dir):
        self.values()
        shutil.rmtree(run_dir / ".cache")
        assert self.columns.array("a", "steps").tolist() == list(range(100))

    def test_a_linked_cache_is_not_followed(self, run_dir, tmp_path):
        shutil.rmtree(run_dir / ".cache")
        (outside := tmp_path / "outside").mkdir()
        (run_dir / ".cache").symlink_to(outside)
        assert self.values() == list(range(100))
        assert list(outside.iterdir()) == []

    def test_a_folder_that_cannot_be_written_to(self, run_dir):
        shutil.rmtree(run_dir / ".cache")
        (run_dir / ".cache").touch()  # unlike permissions, this stops root too
        run_dir.chmod(0o555)
        try:
            assert self.values() == self.values() == list(range(100))
        finally:
            run_dir.chmod(0o755)


def test_an_overlong_line_is_named_on_every_load(run_dir):
    made = HandmadeRun(run_dir).log(range(3000), a=0)
    with (run_dir / "log" / "0001.jsonl").open("ab") as file:
        file.write(b"x" * (2**24 + 1) + b"\n")
    made.log(range(3000, 6000), a=0)
    for _ in range(2):
        loaded = tracker.load(run_dir)
        assert loaded.metric("a").steps == list(range(6000))
        assert "line 3003: longer than the limit" in loaded.damage[0]
