"""One Ray head, started as a user starts it, serves every test here."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

from cvgl_ray.runtime.cluster import LOOPBACK_ONLY, private_home
from tests.servers import free_port, wait_for_port

BIN = Path(sys.executable).parent


@pytest.fixture(scope="session")
def head(private_folders, s3_bucket):
    """Sets RAY_ADDRESS, and gives the address for `ray job submit`. Its nodes can reach the S3 server."""
    port, dashboard, agent = free_port(), free_port(), free_port()
    with tempfile.TemporaryDirectory(prefix="head", dir="/tmp", ignore_cleanup_errors=True) as folder:
        home = private_home(Path(folder))
        shared = LOOPBACK_ONLY | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": f"{folder}/.ray/auth_token",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        command = [BIN / "ray", "start", "--head", "--block", "--num-cpus=2", "--num-gpus=0", f"--port={port}"]
        command += [f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}", f"--temp-dir={folder}"]
        command += ["--dashboard-host=127.0.0.1", "--ray-client-server-port", str(free_port())]
        log = Path(folder, "head.log")
        with (
            log.open("w") as output,
            subprocess.Popen(
                command, env=os.environ | shared | home | {"PYTHONUNBUFFERED": "1"}, stdout=output, stderr=output
            ) as process,
        ):
            try:
                wait_for_port(dashboard, process)
                while "Ray runtime started" not in log.read_text():
                    assert process.poll() is None, log.read_text()
                    time.sleep(0.2)
                wait_for_port(agent, process)
                with mock.patch.dict(os.environ, shared | {"RAY_ADDRESS": f"127.0.0.1:{port}"}):
                    yield f"http://127.0.0.1:{dashboard}"
            finally:
                if "ray" in sys.modules:
                    sys.modules["ray"].shutdown()
                process.terminate()
