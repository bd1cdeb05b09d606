"""Against real Rays that these tests start, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import commands
from support.batches import FLAGS, mixed, write

pytestmark = pytest.mark.client

# `ray start` would ask the clouds' metadata services where it runs.
HEAD = """
import sys
from atomic.serve import _ray_cluster
with _ray_cluster.connected("local", 2):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def env():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield {"RAY_TMPDIR": folder}  # short, as a socket's path must be


@pytest.fixture
def job(tiny_file, tmp_path):
    """The words of a job that was cut off in its fourth row, and what it should write."""
    model, out = shutil.copy(tiny_file(), tmp_path), tmp_path / "out.jsonl"
    source = write(tmp_path / "in.jsonl", [*mixed(40), "long " * 100])
    words = ["batch", Path(model).name, source, "-o", out, *FLAGS, "-c", 200, "-np", 2]
    commands.output(*words, cwd=tmp_path)
    whole = out.read_bytes()
    out.write_bytes(b"".join(whole.splitlines(keepends=True)[:4])[:-20])
    return words, out, whole


def test_a_private_ray_finishes_the_job_with_the_same_bytes(job, env):
    words, out, whole = job
    with socket.create_server(("127.0.0.1", 0)) as other:
        env["RAY_ADDRESS"] = f"127.0.0.1:{other.getsockname()[1]}"
        done = commands.run(*words, "--ray", env=env, cwd=out.parent)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "note:" not in done.stderr and "INFO" not in done.stderr  # no deprecation, no chatter
    assert out.read_bytes() == whole
    logs = {path.name for path in Path(env["RAY_TMPDIR"]).glob("ray/session_latest/logs/*")}
    assert "raylet.out" in logs and not logs & {"dashboard.log", "dashboard.err"}


def test_a_cluster_checks_each_workers_model_and_two_write_the_same_bytes(job, env, tiny_file):
    words, out, whole = job
    shutil.copy(tiny_file(kind="f16"), Path(env["RAY_TMPDIR"], words[1]))
    differing = [words[0], f"/proc/self/cwd/{words[1]}"]  # another file for the head's workers
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pipes["cwd"] = env["RAY_TMPDIR"]
    with subprocess.Popen([sys.executable, "-c", HEAD], env=os.environ | env, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # the driver stays on loopback too
        words += ["--ray", address]
        large = commands.run(*words, "-t", 3, env=env, cwd=out.parent)
        wrong = commands.run(*differing, *words[2:], env=env, cwd=out.parent)
        done = commands.run(*words, env=env, cwd=out.parent)
    assert wrong.returncode == 2 and "is another file" in wrong.stderr.splitlines()[-1], wrong
    assert large.returncode == 2 and "no node of the Ray cluster has 3 CPUs" in large.stderr
    assert done.returncode == 0 and "Ray workers: 2," in done.stderr, done.stderr
    assert out.read_bytes() == whole


def test_an_address_that_does_not_answer_is_refused(job):
    words, out, _ = job
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "no Ray answers" in commands.refusal(*words, "--ray", address, cwd=out.parent)
