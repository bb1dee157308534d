"""``tracker ui``, over real connections to a server that the test starts on loopback."""

import http.client
import json
import re
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import psutil
import pytest

from support.reports import add_image, make_run, serving
from tracker import events
from tracker._report.server import open_server
from tracker.errors import LogError, UsageError


def get(server, route, host="localhost", **query):
    address = urlsplit(server.url)
    query = {k: v for k, v in (dict(parse_qsl(address.query)) | query).items() if v is not None}
    connection = http.client.HTTPConnection(address.hostname, address.port, timeout=60)
    with closing(connection):
        connection.putrequest("GET", f"{route}?{urlencode(query, doseq=True)}", skip_host=True)
        connection.putheader("Host", host)
        connection.endheaders()
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture(scope="module")
def server(study):
    with serving(study) as server:
        yield server


@pytest.mark.parametrize("host", [None, "127.0.0.2"])
def test_the_command_listens_on_loopback_until_ctrl_c(study, host):
    if host and sys.platform != "linux":
        pytest.skip("only Linux has several loopback addresses")
    command = [sys.executable, "-m", "tracker", "ui", study, "--port", "0"]
    with subprocess.Popen(
        command + (["--host", host] if host else []),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            server = SimpleNamespace(url=re.search(r"http://\S+", process.stdout.readline())[0])
            sockets = psutil.Process(process.pid).net_connections()
            expected = (host or "127.0.0.1", urlsplit(server.url).port)
            assert [tuple(each.laddr) for each in sockets] == [expected]
            overview = json.loads(get(server, "/api/runs")[1])
            assert (len(overview["runs"]), overview["problems"][0]["name"]) == (5, "future")
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


@pytest.mark.parametrize("token", [None, "", "wrong", "é"])
def test_every_route_needs_the_token(server, token):
    routes = ["runs", "details", "extras", "curves", "attachment", "artifact", "report", "other"]
    for route in ["/", *(f"/api/{each}" for each in routes)]:
        status, body = get(server, route, token=token, run="wild")
        assert (status, body) == (403, b"open the address that tracker ui printed, with its token")


def test_each_server_has_a_token_of_its_own(server, study):
    with open_server(study, 0) as other:
        assert get(server, "/", token=other.token)[0] == 403


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8080"])
def test_any_local_port_may_forward_to_it(server, host):
    assert get(server, "/", host)[0] == 200


@pytest.mark.parametrize(
    "host", ["", "example.test", "localhost.example.test", "localhost:80@example.test"]
)
def test_a_foreign_host_header_is_refused(server, host):
    for route in ("/", "/api/runs"):
        assert get(server, route, host) == (403, b"open this page as localhost or 127.0.0.1")


def ask(server, route, **query):
    return json.loads(get(server, f"/api/{route}", **query)[1])


def test_bad_requests_get_a_reason(server):
    wild, future = ask(server, "details", run=["wild", "future"])
    assert "upgrade" in future["error"]
    sets = json.dumps([[["wild", wild["value"]["metrics"][0]["id"]]], [["wild", "x"]]])
    found, missing = ask(server, "curves", sets=sets, **{"from": -(10**30), "to": 10**30})
    assert (found["value"][0]["total"], missing["error"]) == (1, "the run has no such curve")
    assert get(server, "/api/curves", sets=sets, to="x")[0] == 400
    assert get(server, "/api/curves", sets="[1]")[0] == 400
    assert get(server, "/wild/log/0001.jsonl")[0] == 404


def test_the_list_of_runs_is_sent_again_only_when_it_has_changed(tmp_path):
    run = make_run(tmp_path / "a", loss=[1]).end()
    with serving(tmp_path) as server:
        known = ask(server, "runs")["version"]
        assert ask(server, "runs", known=known) is None
        run.start(edit=True).add(events.Tags(tags={"good": ""})).end()
        assert ask(server, "runs", known=known)["runs"][0]["tags"] == {"good": ""}


def test_nothing_outside_the_folder_is_served(tmp_path):
    pixels = np.zeros((2, 2), np.uint8)
    outside = add_image(make_run(tmp_path / "outside", {"private": 1}), "i", 1, pixels).dir
    root = tmp_path / "runs"
    run = add_image(make_run(root / "a"), "i", 1, pixels)
    make_run(root / "swapped")
    (root / "link").symlink_to(outside)
    (root / "linked-log").mkdir()
    (root / "linked-log/log").symlink_to(outside / "log")
    (run.dir / "media/link.png").symlink_to(outside / "media/0.png")
    logged = ["media/link.png", "../../outside/media/0.png", str(outside / "media/0.png")]
    run.add(*(events.Image(name="i", step=2, path=path, width=2, height=2) for path in logged))
    run.add(*(events.Artifact(name="f", path=path, size=1) for path in [*logged, "media/0.png"]))

    with serving(root) as server:
        body = get(server, "/api/runs")[1]
        assert [row["name"] for row in json.loads(body)["runs"]] == ["a", "swapped"]
        assert b"private" not in body

        (root / "swapped").rename(tmp_path / "moved")
        (root / "swapped").symlink_to(outside)
        for name in ["swapped", "link", "linked-log", "../outside", str(outside), "a/.."]:
            assert ask(server, "details", run=name)[0].keys() == {"error"}

        frames = ask(server, "extras", run="a")[0]["value"]["albums"][0]["frames"]
        good, *bad = (get(server, "/api/attachment", run="a", id=frame["id"]) for frame in frames)
        assert good[1].startswith(b"\x89PNG")
        assert [status for status, _ in bad] == [422] * 3
        assert get(server, "/api/attachment", run="a", id="log/0001.jsonl")[0] == 404
        files = ask(server, "extras", run="a")[0]["value"]["artifacts"]
        keys = [*(each["id"] for each in files), "media/0.png"]
        statuses = [get(server, "/api/artifact", run="a", id=key)[0] for key in keys]
        assert statuses == [200, 422, 422, 422, 404]


def test_the_folder_may_be_one_run(study):
    with serving(study / "wild") as server:
        assert "value" in ask(server, "details", run="wild")[0]


def test_a_busy_port_is_an_error_only_if_it_was_asked_for(server, study, tmp_path):
    port = server.port
    with pytest.raises(UsageError, match=f"port {port}.*--port"), open_server(study, port):
        pass
    with open_server(study, default_port=port) as other:
        assert other.port != port
    with pytest.raises(LogError, match="not a folder"), open_server(tmp_path / "absent", 0):
        pass
