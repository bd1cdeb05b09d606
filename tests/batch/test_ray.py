"""Against a real Ray. A head queries cloud metadata addresses, so it gets a network of its own."""

import json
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

# Brings up loopback, and then runs each command on stdin, or starts the head for an empty one.
ISOLATED = """
import fcntl, json, socket, struct, subprocess, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"]
SIOCSIFFLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
for command, folder in map(json.loads, sys.stdin):
    if command:
        done = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True)
        print(json.dumps([done.returncode, done.stdout + done.stderr]), flush=True)
    else:
        import ray
        ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, log_to_driver=False)
        print(json.dumps(ray.get_runtime_context().gcs_address), flush=True)
"""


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


@pytest.fixture
def isolated(tmp_path):
    """Gives a function that runs `atomic` there, and the head's folder."""

    def run(*words):
        command = words and commands.command("atomic", *words)
        print(json.dumps([command, str(tmp_path)]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    # Short, as a socket's path must be.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        env = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": ""}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this means loopback
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", ISOLATED]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | env, cwd=folder, **pipes) as process:
            yield run, Path(folder)


def test_a_cluster_checks_each_workers_model_and_two_write_the_same_bytes(job, isolated, tiny_file):
    (words, out, whole), (run, folder) = job, isolated
    status, said = run(*words, "--ray")
    assert status == 2 and "ray start --head" in said.splitlines()[-1], said
    assert not list(folder.glob("ray/session*"))

    address = run()
    shutil.copy(tiny_file(kind="f16"), folder / words[1])  # another file for the head's workers
    status, said = run(words[0], f"/proc/self/cwd/{words[1]}", *words[2:], "--ray", address)
    assert status == 2 and "is another file" in said.splitlines()[-1], said
    status, said = run(*words, "-t", 3, "--ray", address)
    assert status == 2 and "no node of the Ray cluster has 3 CPUs" in said, said
    status, said = run(*words, "--ray")
    assert status == 0 and "Ray workers: 2," in said, said
    assert "note:" not in said and "INFO" not in said  # no deprecation, no chatter
    assert out.read_bytes() == whole


def test_an_address_that_does_not_answer_is_refused(job):
    words, out, _ = job
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "no Ray answers" in commands.refusal(*words, "--ray", address, cwd=out.parent)
