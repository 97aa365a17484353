"""For the tests on the real two-node cluster of slurm/throwaway_cluster.py. They never skip."""

import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress

import psutil
import pytest
from support import ROOT, wait_for

from hpc_retina.cli.main import main
from hpc_retina.cluster.attempts import Attempt

SLURM = ["--slurm", "cpu", "--cpus", 1, "--memory", "3G"]
AWKWARD = """it's "100%j" $HOME"""


def cli(*words, succeeds=True):
    """What the command printed. It runs in this process, which spares importing torch again."""
    with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
        code = main(list(map(str, words)))
    assert (code == 0) == succeeds, output.getvalue()
    assert "Traceback" not in output.getvalue(), output.getvalue()
    return output.getvalue()


def slurm(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def admin(*words):
    """Have the cluster's administrator do what an ordinary user may not."""
    slurm(sys.executable, ROOT / "slurm/throwaway_cluster.py", "--admin", *words)


@contextmanager
def partition_down():
    admin("scontrol", "update", "PartitionName=batch", "State=DOWN")
    try:
        yield
    finally:
        admin("scontrol", "update", "PartitionName=batch", "State=UP")


def processes(**wanted):
    """Those whose environment variables hold these texts."""
    matching = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            env = process.environ()
            if all(str(text) in env.get(name, "") for name, text in wanted.items()):
                matching.append(process)
    return [process for process in matching if process.pid != os.getpid()]


@pytest.fixture
def empty_queue(tmp_path, monkeypatch):
    """Also asserts that the test leaves no process behind."""
    assert "ClusterName             = throwaway" in slurm("scontrol", "show", "config")
    assert os.getuid(), "these tests run as an ordinary user: throwaway_cluster.py --user"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STARTED_BY", str(tmp_path))
    monkeypatch.setenv("SPT_NOENV", "1")  # or Ray's process titles would overwrite that
    yield
    for job in slurm("squeue", "-h", "-o", "%F").split():
        slurm("scancel", job)
    wait_for(lambda: not slurm("squeue", "-h"))
    wait_for(lambda: not processes(STARTED_BY=tmp_path), 30)


def job_of(folder):
    return Attempt.newest(folder).job_ids[0]


def log_of(folder):
    return "".join(log.read_text() for log in sorted(folder.glob("job/logs/*.out")))


def status_of(folder):
    (status,) = json.loads(cli("status", folder, "--as-json"))
    return status


def gan(data, out, images):
    return ["train", "gan", "--data", data, "--preset", "smoke", "--images", images, "--out", out]
