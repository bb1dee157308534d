import json
import os
import sys
from urllib.parse import quote

import pytest

import tracker
from support.processes import cli, python
from support.trainers import all_bytes
from tracker import events
from tracker.errors import ResumeError
from tracker.plugin import mask_text

SPELLINGS = [
    *(["--hf-token", "X"], ["--password=X"], ["wandb.api_key=X"], ["+db.pass=X"], ["-p", "X"]),
    *(["--wandb-key", "X"], ["--acme_token=X"], ["--pwd=X"], ["--set=api_key=X"], ["DB.PWD", "X"]),
    ["--env", "ACME_KEY=X"],
    ["--db", "postgresql://user:X@db.invalid/runs"],
    ["--proxy", "user:X@proxy.invalid:8080"],
    ["--auth", "user:X"],
    ["--header", "Authorization: Bearer X"],
    ["--header", "X-Api-Key: X"],
    ["--options", '{"lr": 1, "api_key": "X"}'],
    ["--options", "lr=1,secret=X,depth=2"],
    ["--odbc", "Server=db;Pwd=X;Port=1"],
]
READABLE = [
    *("--max-tokens", "512", "--eos-token", "</s>", "--sort-key=top1_accuracy_of_validation"),
    *("--tokenizer", "gpt2", "--key", "image", "--use-auth-token", "--data", "me@host.invalid:/a"),
]
SCRIPT = """
import argparse, os, sys, tracker
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("-p", dest="password")
args, _ = parser.parse_known_args()
config = {"command": " ".join(sys.argv), "id": os.environ["ACME_TOKEN"], **vars(args)}
bare = " ".join(f"made-up-value-{i:02}-x" for i in range(int(sys.argv[2])))
with tracker.start(sys.argv[1], config=config, plugins=["output", "stats", "alerts"]) as run:
    print(*sys.argv, bare)
    run.emit(tracker.events.Alert(kind="own", message=bare))
    raise RuntimeError("." * 1970 + bare)
"""


def test_no_spelling_of_a_secret_reaches_any_file(run_dir):
    count = len(SPELLINGS)
    words = [
        word.replace("X", f"made-up-value-{i:02}-x").replace(f"made-up-value-{i:02}-x-Api", "X-Api")
        for i, each in enumerate(SPELLINGS)
        for word in each
    ]
    variables = {
        "ACME_TOKEN": f"made-up-value-{count}-x",
        "DATABASE_URL": f"postgres://me:made-up-value-{count + 1}-x@db.invalid",
    }
    done = python(SCRIPT, run_dir, count + 2, *words, *READABLE, env=os.environ | variables)
    assert "RuntimeError" in done.stderr, done.stderr
    record = tracker.load(run_dir)
    assert record.status == "failed"
    assert record.output.endswith(" ***" * (count + 2) + "\n")
    assert b"made-up-value" not in all_bytes(run_dir).replace(b"made-up-value-{i:02}", b"")
    assert next(record.events()).command[-len(READABLE) :] == READABLE


def test_a_value_is_masked_where_it_is_escaped(run_dir):
    secret = 'made "up" \\ é/'
    config = {"login": {"pin": secret, "password": 80_417_263}}
    with tracker.start(run_dir, config=config, secret_keys=["pin"], plugins=[]) as run:
        forms = f"{secret!r} {json.dumps(secret)} {quote(secret)} 80417263"
        run.emit(events.Alert(kind="own", message=forms))
    [alert] = (e for e in tracker.load(run_dir).events() if isinstance(e, events.Alert))
    assert alert.message == "'***' \"***\" *** ***"


def test_a_resume_does_not_depend_on_which_secrets_are_known(run_dir):
    def opened(note):
        tracker.start(run_dir, config={"note": note}, plugins=[]).finish(KeyboardInterrupt())

    opened("uses *** twice")
    opened("uses some-value twice")
    opened("uses *** twice")
    with pytest.raises(ResumeError, match="note"):
        opened("uses some-value once")


def test_settings_stay_readable(run_dir, monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    config = {"db": "postgres", "data": str(tmp_path), "text_key": "body", "use_auth_token": True}
    config |= {"pad_token": "<|reserved_special_token_0|>", "image": "torch:2@sha256:ab12"}
    with tracker.start(run_dir, config=config, plugins=[]) as run:
        assert run.config == config


@pytest.mark.parametrize(
    ("code", "line", "masked"),
    [
        (True, '+API_KEY = "abc"  # mine', '+API_KEY = "***"  # mine'),
        (True, "-password: str | None = 'a\\'b'", "-password: str | None = '***'"),
        (True, '+os.environ["HF_TOKEN"] = "x"', '+os.environ["HF_TOKEN"] = "***"'),
        (True, '+f(secret="x", name="y", token="z")', '+f(secret="***", name="y", token="***")'),
        (True, '+url = "postgres://me:x@db/runs"', '+url = "postgres://***@db/runs"'),
        (True, "+api_key = args.api_key", None),
        (True, '+f(password="", name="y")', None),
        (True, '+if token == "x": f(eos_token="</s>", max_tokens=5)', None),
        (False, "password: YWJj=", "password: ***"),
        (False, "f(token=abc, lr=1)", "f(token=***, lr=1)"),
        (False, '{\\"apiKey\\": \\"x\\", "lr": 1}', '{\\"apiKey\\": \\"***\\", "lr": 1}'),
        (False, "+  --hf-token abc \\", "+  --hf-token *** \\"),
        (False, "+  --hf-token $HF_TOKEN", None),
        (False, "https://host/a?x=1&sig=abc&y=2", "https://host/a?x=1&sig=***&y=2"),
    ],
)
def test_secrets_are_known_by_name_and_form(code, line, masked):
    assert mask_text(f"{line}\n+after\n", code=code) == f"{masked or line}\n+after\n"


@pytest.mark.timeout(60)
@pytest.mark.parametrize("piece", ["a", "a-", 'secret="\\', "secret: ", "--a ", " ", "a:@", "key="])
def test_masking_a_huge_line_ends(piece):
    assert mask_text(f"{piece * 30_000}\n+after").endswith("\n+after")


def test_a_sweep_masks_what_its_command_printed(tmp_path):
    (tmp_path / "train.py").write_text("import os\nprint('signing in', os.environ['ACME_TOKEN'])")
    spec = {"command": [sys.executable, "train.py", "{x}"], "parameters": {"x": [1]}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(spec | {"method": "grid"}))
    done = cli("sweep", "sweep.yaml", cwd=tmp_path, env=os.environ | {"ACME_TOKEN": "made-up-1"})
    printed = [path.read_text() for path in tmp_path.rglob("output/*.txt")]
    assert printed == ["signing in ***\n"], done.stderr
