"""Against the real two-node cluster of slurm/throwaway_cluster.py. These never skip."""

import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import support
from cluster_support import (
    AWKWARD,
    SLURM,
    admin,
    cli,
    empty_queue,
    gan,
    job_of,
    log_of,
    partition_down,
    slurm,
    status_of,
)
from support import ROOT, has_progress, images_of, json_of, table_of, wait_for, write_files

from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.store.runs import images_seen

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures(empty_queue.__name__)]

EXAMPLE = ROOT / "docs/examples/flow_matching.py"
OWN_ADDRESSES = r"(::ffff:)?(127\.0\.0\.1|10\.213\.0\.[123])|::1"


def test_two_nodes_survive_a_time_limit_warning_a_preemption_and_edits(data, tmp_path):
    """The method is a plug-in outside the checkout. Its file and the package's are then broken."""
    run, synthetic = tmp_path / "run", tmp_path / "synthetic"
    package = shutil.copytree(ROOT / "hpc_retina", tmp_path / "checkout/hpc_retina")
    shutil.copytree(ROOT / "slurm", package.with_name("slurm"))
    edited = Path(shutil.copy(EXAMPLE, tmp_path / "mine.py"))
    flow = ["train", "flow", "--data", data, "--preset", "smoke", "--images", 6000]
    placed = [*flow, "--out", run, *SLURM, "--nodes", 2]
    env = os.environ | {"PYTHONPATH": str(package.parent)}
    support.cli(*placed, "--plugin", edited, cwd=package.parent, env=env)
    for file in (edited, package / "training/loop.py"):
        file.write_text("raise RuntimeError('This file was edited.')")
    plugin = ["--plugin", EXAMPLE]
    command = [*placed, *plugin]
    assert "Nothing was submitted" in cli(*command)
    generating = ["generate", run, *plugin, "--count", 200]
    array = [*generating, "--shard-size", 10, "--out", synthetic, *SLURM]
    assert "will wait for" in cli(*array)

    wait_for(lambda: images_seen(run))
    slurm("scancel", "--signal=USR2", job_of(run))  # as Slurm does before the time limit
    wait_for(lambda: "Resuming at" in log_of(run))
    slurm("sbatch", "-p", "priority", "-N2", "--exclusive", "-o", os.devnull, "--wrap", "true")
    cli(*command, "--wait")

    log = log_of(run)
    assert set(re.findall(r"Worker \d of 2 is on (\w+)", log)) == {"node1", "node2"}
    stops = [int(n.replace(",", "")) for n in re.findall(r"Resuming at ([\d,]+)", log)]
    assert 0 < stops[0] < stops[1] < 6000
    cli(*flow, *plugin, "--out", tmp_path / "local", "--workers", 2)
    local = json_of(tmp_path / "local/run.json")
    assert json_of(run / "run.json")["model_sha256"] == local["model_sha256"]

    cli(*array, "--wait")
    assert len(list(synthetic.glob("job/logs/*_*_0_log.out"))) == 4  # the array's tasks
    cli(*generating, "--out", tmp_path / "here")
    assert np.abs(images_of(synthetic) - images_of(tmp_path / "here")).max() <= 1


def test_two_jobs_share_nodes_and_reach_nothing_else(data, tmp_path):
    traces = tmp_path / "traces"
    tracer = write_files(
        tmp_path / "bin",
        {
            "srun": "#!/bin/bash\n"
            "for i in $(seq $#); do [[ ${!i} == */python* ]] && break; done\n"
            'exec /usr/bin/srun "${@:1:i-1}" strace -ff --seccomp-bpf -qq -e signal=none '
            f'-e trace=connect,sendto -o {traces}/trace "${{@:i}}"\n'
        },
    )
    (tracer / "srun").chmod(0o755)
    traces.mkdir()
    profile = write_files(tmp_path, {"traced.toml": f'cpus = 1\nsetup = "PATH={tracer}:$PATH"'})
    commands = [
        ["train", method, "--data", data, "--preset", "smoke", "--out", tmp_path / method, *where]
        for method, where in (("vae", ["--slurm", profile / "traced.toml"]), ("enhancer", SLURM))
    ]
    for command in commands:
        cli(*command, "--nodes", 2)
    wait_for(lambda: slurm("squeue", "-h", "-t", "running", "-o", "%N").count("node[1-2]") == 2)
    for command in commands:
        cli(*command, "--nodes", 2, "--wait")
    calls = "".join(trace.read_text() for trace in traces.iterdir())
    reached = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert any("10.213.0.3" in address for address in reached)
    assert all(re.fullmatch(OWN_ADDRESSES, address) for address in reached), reached


def test_ray_wants_the_jobs_token_and_a_cancelled_job_saves_and_stays_cancelled(data, tmp_path):
    run = tmp_path / "run"
    cli(*gan(data, run, 10**6), *SLURM, "--nodes", 2, "--validations", 1)
    wait_for(lambda: images_seen(run))
    (head,) = run.glob("job/private/*/head")
    assert (run / "job/private").stat().st_mode & 0o777 == 0o700
    assert list(head.parent.glob("store-*/*"))  # torch's store is in there too, and has no port

    def ask(**env):
        code = (
            "import sys; from ray._raylet import GcsClient\n"
            "print(len(GcsClient(sys.argv[1]).get_all_node_info(timeout=5)))"
        )
        env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} | env
        words = [sys.executable, "-c", code, head.read_text()]
        return subprocess.run(words, env=env, capture_output=True, text=True, timeout=120)

    token = str(head.with_name("token"))
    assert ask(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=token).stdout.strip() == "2"
    refused = ask(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="0" * 64)
    assert refused.returncode
    assert "auth" in refused.stderr.lower()

    seen = images_seen(run)
    slurm("scancel", job_of(run))
    wait_for(lambda: not slurm("squeue", "-h"))
    assert status_of(run)["state"] == "cancelled"
    assert has_progress(run, seen)
    assert "Requeueing" not in log_of(run)


def test_a_chain_of_arrays_runs_in_a_folder_with_an_awkward_name(
    photographs, trained, tmp_path, monkeypatch
):
    """It is submitted from a shell whose variables would misdirect or kill every task."""
    monkeypatch.setenv("SBATCH_PARTITION", "nowhere")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    folder = tmp_path / f"{AWKWARD} 10:30"
    clean, poor, better = folder / "clean", folder / "poor", folder / "better"
    labels = ["--labels", photographs / "labels.csv"]
    commands = [
        ["ingest", photographs, *labels, "--size", 32, "--shard-size", 8, "--out", clean],
        ["degrade", "--data", clean, "--where", "split=test", "--out", poor],
        ["enhance", trained("enhancer"), "--data", poor, "--out", better],
        ["assess", better, "--input", poor, "--reference", clean, "--out", folder / "report"],
    ]
    for command in commands:
        cli(*command, *SLURM, "--workers", 2, "--partition", "batch")
    assert "PSNR goes from" in cli(*commands[-1], *SLURM, "--wait")
    tested = (table_of(clean)["split"] == "test").sum()
    assert json_of(folder / "report/metrics.json")["measures"]["psnr"]["images"] == tested


def test_a_failed_job_gives_its_cause_and_so_does_the_one_that_waits_for_it(data, tmp_path):
    run = tmp_path / "run"
    cli("train", "vae", "--data", data, "--preset", "smoke", "--lr", 1e9, "--out", run, *SLURM)
    generating = ["generate", run, "--count", 10, "--out", tmp_path / "set", *SLURM, "--workers", 1]
    assert "training diverged" in cli(*generating, "--wait", succeeds=False)
    assert "JobState=FAILED" in slurm("scontrol", "show", "job", job_of(run))


def test_a_job_that_slurm_refuses_leaves_its_folder_free(trained, tmp_path):
    command = ["generate", trained("gan"), "--out", tmp_path / "set"]
    refusal = cli(*command, "--count", 9, *SLURM, "--partition", "nowhere", succeeds=False)
    assert "Slurm refused" in refusal
    cli(*command, "--count", 10)


@pytest.mark.accounting
def test_arrays_fit_into_max_submit_jobs_on_a_named_cluster(data, tmp_path):
    text = 'array_tasks = 8\n[sbatch]\nclusters = "throwaway"'
    site = ["--slurm", write_files(tmp_path, {"site.toml": text}) / "site.toml"]
    limit = ["sacctmgr", "-i", "modify", "user", os.environ["USER"], "set"]
    admin(*limit, "MaxSubmitJobs=8")
    try:
        with partition_down():
            for source, out in pairwise([data, *(tmp_path / name for name in "abc")]):
                assert "Submitted" in cli("degrade", "--data", source, "--out", out, *site)
            assert "Nothing was submitted" in cli("degrade", "--data", source, "--out", out, *site)
            assert len(slurm("squeue", "-rh").splitlines()) == 7
            cli("cancel", tmp_path)
    finally:
        admin(*limit, "MaxSubmitJobs=-1")
    attempt = Attempt.newest(out)

    def accounted():
        return {(job.name, job.state) for job in scheduler.accounted(attempt.job_ids)}

    wait_for(lambda: accounted() == {(attempt.slurm_name, "CANCELLED")}, 60)
