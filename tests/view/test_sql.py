"""``tracker sql``, ``tracker.sql`` and ``ls --group-by``."""

import csv
import io
import math
import random

import duckdb
import pytest

import tracker
from support.commands import invoke, strict
from support.handmade import HandmadeRun
from support.manual import blocks
from tracker._query import logs
from tracker.errors import UsageError
from tracker.events import Alert, Config, Input, Metrics, Note, Supersede, Tags


def rows(query, *runs):
    return list(tracker.sql(query, *runs).itertuples(index=False, name=None))


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep = {
        "a": (0.005, "adam", 0, [0.9, 0.2, 0.4]),
        "b": (0.005, "adam", 1, [0.8, 0.5, 0.4]),
        "c": (0.0012, "sgd", 0, [0.7, 0.6, 0.5]),
        "old/d": (1, "sgd", 0, [0.1, math.nan, math.nan]),
    }
    for name, (lr, optimizer, seed, losses) in sweep.items():
        config = {"lr": lr, "seed": seed, "optimizer": {"name": optimizer}, "amp": True}
        made = HandmadeRun(tmp_path / "runs" / name)
        made.add(Config(values=config | {"sizes": [1, 2], "id": "7"}), Tags(tags={"data": name}))
        for step, loss in enumerate(losses, 1):
            made.add(Metrics(step=step, values={"valid/loss": loss, "lr": lr}))
        made.add(Alert(step=3, kind="spike", message=name)).end()
    return tmp_path / "runs"


def random_run(folder, draw):
    made, names = HandmadeRun(folder), ["loss", "a'b", "é"]
    for _ in range(draw.randint(1, 3)):
        for step in range(draw.randint(0, 80)):
            values = [draw.random(), math.nan, -math.inf]
            chosen = draw.sample(names, draw.randint(1, 3))
            made.add(Metrics(step=step, values={name: draw.choice(values) for name in chosen}))
        made.add(Note(text="kept"), Alert(step=70, kind="k", message="m"))
        made.start(from_step=draw.choice([None, draw.randint(0, 80)]), supersedes=True)
        made.add(Supersede(step=draw.randint(0, 80), of="metrics", names=[draw.choice(names)]))
    return made.end() if draw.random() < 0.7 else made


@pytest.mark.parametrize("seed", range(3))
def test_the_tables_hold_what_load_gives(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(logs, "_BATCH_POINTS", 50)
    draw = random.Random(seed)
    records = {f"r{n}": tracker.load(random_run(tmp_path / f"r{n}", draw).dir) for n in range(4)}
    points = [
        (run, name, *point)
        for run, record in records.items()
        for name in sorted(record.names)
        for point in zip(*(each.tolist() for each in record.metric(name).to_numpy()), strict=True)
    ]
    for _ in "without caches", "with them":
        assert repr(rows("from metrics order by run, name, time", tmp_path)) == repr(points)
    assert list(tmp_path.glob("*/.cache/columns/*/*.bin"))
    assert rows("select run, status, step from runs", tmp_path) == [
        (run, record.status, record.step) for run, record in records.items()
    ]
    assert rows("select run, type, step, time from events order by run, time", tmp_path) == [
        (run, event.type, event.step, event.time)
        for run, record in records.items()
        for event in record.events()
        if event.type != "metrics"
    ]


def test_a_live_run_is_read_as_far_as_it_has_got(run_dir):
    with tracker.start(run_dir, plugins=[]) as run:
        for count in 1, 2:
            run.log(loss=1.0)
            query = "select status, count(*) from runs join metrics using (run) group by all"
            assert rows(query, run_dir) == [("running", count)]


@pytest.mark.parametrize(
    ("query", "read"),
    [
        ("from metrics where run = 'a' and name like 'v%' and step > 1", "a:v"),
        ("from metrics m where starts_with(m.name, 'l') and M.run in ('a', 'c')", "a:l c:l"),
        ("from metrics join runs using (run) where config.seed = 1 and value > 0", "b:lv"),
        ("from runs r, metrics m where r.run = m.run and diverged and name = 'lr'", "old/d:l"),
        ("from metrics where run in (select run from params where key = 'seed' and value = 1)", "b:lv"),
        (
            "select 'é', * from metrics a join \"Metrics\" using (run, step) "
            "where a.name = 'lr' and a.run = 'a' and metrics.name != 'lr' and metrics.run < 'b'",
            "a:l a:v",
        ),
        ("from runs r left join metrics m on m.run = r.run and m.run = 'c'", "c:lv"),
        ("from runs left join metrics m using (run) where m.name is null", None),
        ("from metrics where name = 'lr' or step = 1", None),
        ("from metrics where run = 'a' and name = 'none'", ""),
        ("from metrics where run = (select max(run) from metrics where value > 0.85)", None),
        ("with runs as (select 'c' as run) from metrics where run in (from runs)", None),
        ("from metrics m where m::text like '%step%'", None),
        ("from metrics where run = 'a' or random() < 2", None),
        ("pivot metrics on name using max(value) group by run", None),
        ("from metrics a asof join metrics b using (run, step) where b.run = 'a'", None),
        ("select run from runs where config.lr < 1", ""),
    ],
)  # fmt: skip
def test_only_what_a_query_can_use_is_read_and_its_answer_is_the_same(
    runs, monkeypatch, query, read
):
    whole = duckdb.connect()
    for table in "metrics", "runs":
        whole.register(table, tracker.sql(f"from {table}").astype(object))
    whole.register("params", tracker.sql("from params where key = 'seed'"))
    expected = whole.sql(query).df()

    seen, pieces = set(), logs._pieces

    def watched(row, history, names):
        seen.add(f"{row.label}:{''.join(sorted(name[0] for name in names))}")
        return pieces(row, history, names)

    monkeypatch.setattr(logs, "_pieces", watched)
    answer = tracker.sql(query)
    assert (list(answer), len(answer)) == (list(expected), len(expected))
    assert sorted(answer["run"]) == sorted(expected["run"])
    everything = {f"{run}:lv" for run in ("a", "b", "c", "old/d")}
    assert seen >= everything if read is None else seen == set(read.split())


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("from params where key = 'lr' and value < 0.01", "a b c"),
        ("from params where key = 'lr' and value = 0.001", ""),
        ("from params where key = 'lr' and value * 2 = 0.01", "a b"),
        ("from params where key = 'lr' order by value desc, run limit 2", "old/d a"),
        ("from params where value = 'sgd'", "c old/d"),
        ("from params where key = 'amp' and value and run < 'b'", "a"),
        (
            "from params p join params q using (run) "
            "where p.key = 'lr' and p.value < 0.01 and q.key = 'optimizer.name' and q.value = 'sgd'",
            "c",
        ),
        ("from runs where config.lr < 0.01 and config.optimizer.name = 'sgd'", "c"),
        ("from runs where config.sizes[2] = 2 and config.amp and tag.data = 'b'", "b"),
        ('from runs where min."valid/loss" < 0.3 and not isnan(last."valid/loss")', "a"),
        ("from events where type = 'alert' and (data->>'message') = 'c'", "c"),
    ],
)
def test_config_values_compare_as_what_they_are(runs, query, expected):
    assert " ".join(run for (run,) in rows(f"select run {query}")) == expected


def test_listed_values_keep_their_types_and_mixed_ones_are_never_compared_as_numbers(runs):
    values = dict(rows("select key, value from params where run = 'a'"))
    expected = {"lr": 0.005, "seed": 0, "optimizer.name": "adam", "amp": True, "sizes": [1, 2]}
    assert repr(values) == repr(expected | {"id": "7"})
    with pytest.raises(UsageError, match="Cannot compare"):
        tracker.sql("from params where value < 0.01")


def test_any_config_makes_a_table(tmp_path):
    configs = [
        {"T": 1, "t": 2, "": 3, "big": 2**70, "model": "vit", "none": None, "mixed": [1, "a"]},
        {"model": {"depth": 2}, "empty": {}, "flag": True, 'a"; drop table runs; --': 4},
        {"flag": 1},
    ]
    for index, config in enumerate(configs):
        HandmadeRun(tmp_path / str(index)).add(Config(values=config))
    query = """select config.T, config."t'", config.big, config.model, config.flag from runs"""
    first, second, third = strict(invoke("sql", query, tmp_path, "--format", "json").stdout)
    assert list(first.values()) == [1, 2, str(2**70), "vit", None]
    assert (second["model"], second["flag"], third["flag"]) == ('{"depth": 2}', "true", "1")
    assert len(tracker.sql("from params", tmp_path)) == 12


def test_formats_keep_numbers_whole_and_text_inert(tmp_path):
    name = "=cmd|'\x1b[2J"
    HandmadeRun(tmp_path / "x'); --").add(Metrics(step=1, values={name: -1 / 3, "b": math.nan}))
    arguments = "sql", "select run, name, value, value, 0.5 as half from metrics", tmp_path
    table = invoke(*arguments).stdout.splitlines()
    assert table[1].split("  ")[:3] == ["x'); --", "=cmd|'\\x1b[2J", "-0.33333"]
    cells = list(csv.reader(io.StringIO(invoke(*arguments, "--format", "csv").stdout)))
    assert cells[1][:3] == ["x'); --", "'=cmd|'\\x1b[2J", repr(-1 / 3)]
    data = strict(invoke(*arguments, "--format", "json").stdout)
    assert [list(row.values())[1:] for row in data] == [
        [name, -1 / 3, -1 / 3, 0.5],
        ["b", "NaN", "NaN", 0.5],
    ]
    empty = invoke("sql", "select run from runs limit 0", tmp_path, "--format", "csv")
    assert empty.stdout == "run\n"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("selct 1", "syntax error"),
        ("select loss from metrics", '"loss" not found'),
        ("select name::int from metrics", "Could not convert"),
        ("from runs_of_python", "does not exist"),
        ("install httpfs", "disabled by configuration"),
        ("copy runs to 'out.csv'", "disabled by configuration"),
        ("set autoinstall_known_extensions = true", "locked"),
    ],
)
def test_a_mistake_gets_duckdbs_message_and_the_columns(runs, query, message):
    result = invoke("sql", query, "--format", "csv", code=1)
    assert message in result.stderr
    assert "metrics(run, name, step, time, value)" in result.stderr
    assert not result.stdout


def test_an_unreadable_run_is_named_and_the_others_answer(runs):
    (runs / "a/log/0001.jsonl").write_text('{"type":"header","format":99}\n')
    result = invoke("sql", "select count(distinct run) from metrics", "--format", "csv")
    assert "a is left out" in result.stderr
    assert result.stdout.split()[-1] == "3"


def test_ls_groups_runs_with_the_mean_and_spread_of_their_seeds(runs):
    again = HandmadeRun(runs / "a again")
    again.add(Config(values=tracker.load(runs / "a").config)).log([0], **{"valid/loss": 0})
    HandmadeRun(runs / "bare").end()
    groups = strict(invoke("ls", "--group-by", "lr", "--json").stdout)
    assert [(each["group"]["config.lr"], each["runs"]) for each in groups[:2]] == [
        (0.005, ["a", "b"]),
        (0.0012, ["c"]),
    ]
    assert (groups[0]["mean"], groups[0]["sd"]) == pytest.approx((0.3, 0.02**0.5))
    assert groups[0]["left_out"] == {"a again": "killed"}
    assert [each["mean"] for each in groups[2:]] == ["NaN", "NaN"]
    lines = invoke("ls", "-g", "optimizer.name", "-w", "lr>0").stdout.splitlines()
    assert lines[1].split()[:5] == ["adam", "valid/loss", "0.3", "0.14142", "2"]
    assert lines[2].endswith("old/d diverged")
    assert "tracker sql" in invoke("ls", "-g", "lr", "-s", "step", code=2).stderr


def test_the_manuals_queries_answer_their_questions_and_no_diverged_run_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep = {
        "calm": (0.01, [9, 30, 4, 3, 2], [0.5, 0.6, 0.7, 0.8, 0.9]),
        "spiky": (0.01, [1, 1, 1, 9, 1], [0.5, 0.9, 0.9, 0.9, 0.95]),
        "wild": (1, [1, 0.1, math.nan], [0.1, 0.89, math.nan]),
    }
    for name, (lr, losses, scores) in sweep.items():
        made = HandmadeRun(tmp_path / "runs" / name).add(Config(values={"lr": lr, "warmup": 2}))
        for step, (loss, score) in enumerate(zip(losses, scores, strict=True), 1):
            made.add(Metrics(step=step, values={"loss": loss, "valid/accuracy": score}))
        made.end()
    made.add(Input(kind="artifact", name="tokenizer", run_id="", run_name="calm", source_step=0))
    accurate, rates, spikes, soon, users = map(rows, blocks("docs/queries.md", "sql"))
    assert accurate == [("spiky", 0.01, 0.95), ("calm", 0.01, 0.9)]
    assert [(row[0], *row[3:]) for row in rates] == [(0.01, 2, 0), (1, 1, 1)]
    assert spikes == [("spiky", 0.01, 4), ("wild", 1, 3)]
    assert soon == [("spiky", 2), ("calm", 5)]
    assert users == [("wild", "calm")]
    exec(blocks("docs/queries.md", "python")[0], scope := {})
    assert list(scope["frame"]["best"]) == [0.9, 0.95, 0.89]
