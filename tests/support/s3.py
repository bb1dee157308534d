"""A real S3 server on loopback, and the environment of a machine that uses it.

It is moto's, unless ``TEST_S3_PORT`` is the loopback port of another, such as MinIO, that accepts
``KEY`` and ``SECRET``.
"""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager

from support import jobs
from support.processes import wait_for

KEY, SECRET = "tester", "open/sesame"
#: Settings for fsspec that spare a test the pauses between botocore's retries.
NO_RETRIES = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
_SERVE = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable(logging.INFO)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@contextmanager
def s3_server():
    """Yields the endpoint. The server ends with its standard input, and so with this process."""
    if port := os.environ.get("TEST_S3_PORT"):
        yield f"http://127.0.0.1:{int(port)}"
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _SERVE], **pipes) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def environment(endpoint, cache):
    return {
        "TRACKER_CACHE": str(cache),
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


def client(endpoint):
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


def new_bucket(endpoint):
    client(endpoint).create_bucket(Bucket=(name := f"b{uuid.uuid4().hex[:12]}"))
    return name


def on_machine(variables, function, *arguments, host=None, **options):
    """For ``processes.launch``, whose children may not have this process's environment."""
    os.environ.update(variables)
    if host:
        real = os.uname()
        os.uname = lambda: os.uname_result((real.sysname, host, *real[2:]))
    function(*arguments, **options)


def preempted(url, once_there, **options):
    """Trains, and gets SIGTERM in step 7, once that file is there."""

    def during(run, where):
        if (run.step, where) == (7, "step"):
            wait_for(once_there.exists)
            os.killpg(0, signal.SIGTERM)

    jobs.train(url, during=during, **options)


def held(url, until_there):
    """Trains, and stays in step 7 until that file is there."""

    def during(run, where):
        if (run.step, where) == (7, "step"):
            wait_for(until_there.exists)

    jobs.train(url, during=during)
