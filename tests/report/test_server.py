"""``tracker ui``, over real connections to a server that the test starts on loopback."""

import http.client
import json
import re
import signal
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlencode

import numpy as np
import psutil
import pytest

from support.reports import add_image, make_run, serving
from tracker import events
from tracker._report.server import open_server
from tracker.errors import LogError, UsageError


def get(port, route, host="localhost", **query):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.putrequest("GET", f"{route}?{urlencode(query)}", skip_host=True)
        if host is not None:
            connection.putheader("Host", host)
        connection.endheaders()
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture(scope="module")
def port(study):
    with serving(study) as server:
        yield server.server_address[1]


def test_the_command_listens_on_loopback_until_ctrl_c(study):
    command = [sys.executable, "-m", "tracker", "ui", study, "--port", "0"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            port = int(re.search(r"http://127.0.0.1:(\d+)/", process.stdout.readline())[1])
            sockets = psutil.Process(process.pid).net_connections()
            assert [tuple(each.laddr) for each in sockets] == [("127.0.0.1", port)]
            overview = json.loads(get(port, "/api/runs")[1])
            assert (len(overview["runs"]), overview["problems"][0]["name"]) == (5, "future")
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8080"])
def test_any_local_port_may_forward_to_it(port, host):
    assert get(port, "/", host)[0] == 200


@pytest.mark.parametrize(
    "host", [None, "", "example.test", "localhost.example.test", "localhost:80@example.test"]
)
def test_a_foreign_host_header_is_refused(port, host):
    for route in ("/", "/api/runs"):
        assert get(port, route, host) == (403, b"open this page as localhost or 127.0.0.1")


def test_bad_requests_get_a_reason(port):
    key = json.loads(get(port, "/api/run", run="wild")[1])["metrics"][0]["id"]
    assert get(port, "/api/curve", run="wild", id=key)[0] == 200
    assert (
        get(port, "/api/curve", run="wild", id=key, **{"from": -(10**30), "to": 10**30})[0] == 200
    )
    assert get(port, "/api/curve", run="wild", id=key, to="x")[0] == 400
    assert get(port, "/api/curve", run="wild", id="x") == (404, b"the run has no such curve")
    assert get(port, "/wild/log/0001.jsonl")[0] == 404
    status, body = get(port, "/api/run", run="future")
    assert (status, b"upgrade" in body) == (422, True)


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

    with serving(root) as server:
        port = server.server_address[1]
        body = get(port, "/api/runs")[1]
        assert [row["name"] for row in json.loads(body)["runs"]] == ["a", "swapped"]
        assert b"private" not in body

        (root / "swapped").rename(tmp_path / "moved")
        (root / "swapped").symlink_to(outside)
        for name in ["swapped", "link", "linked-log", "../outside", str(outside), "a/.."]:
            assert get(port, "/api/run", run=name)[0] in (404, 422)

        assert get(port, "/api/image", run="a", path="media/0.png")[1].startswith(b"\x89PNG")
        assert [get(port, "/api/image", run="a", path=path)[0] for path in logged] == [422] * 3
        assert get(port, "/api/image", run="a", path="log/0001.jsonl")[0] == 404


def test_the_folder_may_be_one_run(study):
    with serving(study / "wild") as server:
        assert get(server.server_address[1], "/api/run", run="wild")[0] == 200


def test_a_busy_port_is_an_error_only_if_it_was_asked_for(port, study, tmp_path):
    with pytest.raises(UsageError, match=f"port {port}.*--port"):
        open_server(study, port)
    with open_server(study, default_port=port) as server:
        assert server.server_address[1] != port
    with pytest.raises(LogError, match="not a folder"):
        open_server(tmp_path / "absent", 0)
