"""What is handed to Slurm and how its answers are read, with stand-ins for its commands."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import write_files

from hpc_retina import UserError, cancel, degrade, ingest, status
from hpc_retina.cluster import distributed_jobs, launch, versions
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.context import JobContext
from hpc_retina.cluster.processes import Resources
from hpc_retina.cluster.ray import node as ray_node
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.checks import check_profile
from hpc_retina.cluster.slurm.container import python_in_container
from hpc_retina.cluster.slurm.requests import array_size, cpu_request, task_request
from hpc_retina.config.placement import Placement
from hpc_retina.config.profiles import Profile, load_profile

CONFIG = "echo 'ClusterName = north\nMaxArraySize = 1001\nSchedulerParameters = x'"


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """Install shell scripts as Slurm's commands. They run in `tmp_path`."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def install(**scripts):
        for name, script in scripts.items():
            text = f"#!/bin/bash\ncd {shlex.quote(str(tmp_path))}\n{script}"
            write_files(tmp_path, {f"bin/{name}": text}).joinpath("bin", name).chmod(0o755)
        scheduler.site_config.cache_clear()

    sbatch = "env >> environments; echo Submitted batch job 7"
    install(sbatch=sbatch, scontrol=CONFIG, squeue="", sacct="")
    yield install
    scheduler.site_config.cache_clear()


def test_the_shell_does_not_overrule_an_array_or_its_finaliser(
    stand_ins, data, tmp_path, monkeypatch
):
    clashing = ["SBATCH_PARTITION", "SBATCH_MEM_PER_CPU", "SBATCH_TIMELIMIT", "SLURM_MEM_PER_CPU"]
    for name in [*clashing, "SBATCH_ACCOUNT"]:
        monkeypatch.setenv(name, "1")
    degrade(data=data, out=tmp_path / "out", slurm="cpu", partition="short")
    seen = re.findall(r"^(\w+)=", (tmp_path / "environments").read_text(), re.MULTILINE)
    assert not {*clashing} & {*seen}
    assert seen.count("SBATCH_ACCOUNT") == 2  # the profile names none


@pytest.mark.parametrize(
    ("profile", "accepted", "partition", "gpus"),
    [
        ({"cpu_partition": "default"}, "true", "", 0),
        ({"cpu_partition": "default"}, "[[ $* == *partition=gpu* ]]", "gpu", 0),
        ({"cpu_partition": "short"}, "false", "short", 0),
        ({}, "true", "gpu", 0),
        ({}, "[[ $* != *partition=gpu* || $* == *gres* ]]", "", 0),
        ({}, "[[ $* == *gres* ]] || ! echo no GPU >&2", "gpu", 1),
    ],
)
def test_a_job_without_a_gpu_goes_where_it_is_accepted(
    profile, accepted, partition, gpus, stand_ins
):
    stand_ins(sbatch=accepted)
    request = cpu_request(Profile(partition="gpu", gpus=4, **profile))
    assert (request.profile.partition, request.gpus) == (partition, gpus)


def test_the_gpu_profile_keeps_ingest_out_of_the_gpu_partition(
    stand_ins, photographs, tmp_path, capsys
):
    ingest(photographs, slurm="gpu", dry_run=True, out=tmp_path / "set")
    assert "--partition" not in capsys.readouterr().out


def test_doctor_asks_slurm_about_every_shape_of_job(stand_ins):
    refusing = "[[ $* == *--test-only* && $* != *nodes=2* ]] || ! echo QOSMaxNodePerJob >&2"
    stand_ins(sbatch=refusing, sinfo="yes 'all*|up|infinite|8|9000||idle' | head -2")
    texts = [finding.text for finding in check_profile(Profile(nodes=2))]
    assert [text for text in texts if "refuse" in text] == [
        "Slurm would refuse training in partition (default): QOSMaxNodePerJob"
    ]
    assert sum("would accept" in text for text in texts) == 2


def test_a_job_on_the_profiles_own_cluster_is_found_there(stand_ins, data, tmp_path, capsys):
    south = '[[ $1 == --clusters=south ]] || exit 0; name=$(grep -o "hpc-[^ ]*" <<< "$*")'
    stand_ins(
        squeue=f'{south}; echo CLUSTER: south; [[ -e gone ]] || echo "$name|7|PENDING|Priority"',
        scancel=f"{south}; touch gone",
    )
    site = write_files(tmp_path, {"site.toml": '[sbatch]\nclusters = "south"'}) / "site.toml"
    for _ in range(2):
        out = degrade(data=data, out=tmp_path / "out", slurm=site)
    assert "Nothing was submitted" in capsys.readouterr().out
    assert status(out)[0].state == "queued"
    with pytest.raises(UserError, match="still being made"):  # no dependency crosses clusters
        degrade(data=out, out=tmp_path / "next", slurm="cpu")
    assert cancel(out) == [out]
    assert (tmp_path / "gone").exists()


@pytest.mark.parametrize("limit", [12, 20, 50])
@pytest.mark.parametrize("limited", ["association", "partition's QOS"])
def test_the_longest_pipeline_fits_into_max_submit_jobs(limit, limited, stand_ins):
    mine, theirs = (limit, "") if limited == "association" else ("", limit)
    profile, queued = load_profile(Placement(slurm="gpu-multinode")), 0
    stand_ins(
        scontrol=f"{CONFIG}; echo AccountingStorageEnforce = limits; echo PartitionName=gpu QoS=g",
        sacctmgr=f"[[ $3 == assoc ]] && echo '{mine}|' || echo 'g|{theirs}\nother|1'",
    )
    for is_array in (True, False, False, True, True, True):
        stand_ins(squeue=f"yes '1|' | head -{queued}")
        queued += array_size(task_request(profile), None) + 1 if is_array else 1
    assert limit / 2 < queued <= limit


def test_wait_is_patient_with_a_job_that_completed_and_not_with_one_that_failed(
    stand_ins, tmp_path, monkeypatch, capsys
):
    """The attempt's end shows 60 s late, as NFS's cache of missing files can have it."""
    attempt, now = Attempt.take(tmp_path / "out", None, "train"), [0]
    attempt.record_jobs(["7"])

    def sleep(seconds):
        now[0] += seconds
        if now[0] == 60:
            attempt.end()

    monkeypatch.setattr(launch, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: now[0]))
    job = SimpleNamespace(
        out=attempt.out, manifest="run.json", unit="", progress=None, summary=lambda: ["Done"]
    )
    stand_ins(squeue=f"echo '{attempt.slurm_name}|7|TIMEOUT|None'")
    with pytest.raises(UserError, match="time limit"):
        launch._follow(job, attempt)
    assert now[0] < 20
    stand_ins(squeue=f"echo '{attempt.slurm_name}|7|COMPLETED|None'")
    launch._follow(job, attempt)
    assert "Done" in capsys.readouterr().out


def test_an_end_that_only_a_listing_shows_is_seen(tmp_path, monkeypatch):
    (attempt := Attempt.take(tmp_path, None, "train")).end()
    monkeypatch.setattr(Path, "exists", lambda path: False)
    assert Attempt.read(attempt.path).ended


def test_a_container_is_shown_where_the_hub_caches_links_lead(tmp_path):
    model = write_files(tmp_path / "scratch/model", {"blobs/abc": "weights"})
    (model / "snapshots/1").mkdir(parents=True)
    (model / "snapshots/1/model.safetensors").symlink_to("../../blobs/abc")
    (cache := tmp_path / "cache").symlink_to("scratch")
    line = python_in_container(Profile(container="a.sif"), False, [cache / "model/snapshots/1"])
    assert {str(cache / "model/blobs"), str(model / "blobs")} <= {*shlex.split(line)}


def test_a_snapshot_of_the_code_is_the_same_code_and_has_the_shipped_files(tmp_path):
    versions.snapshot(tmp_path)
    code = (
        "from hpc_retina.cluster import versions; from hpc_retina.config.base import find_toml\n"
        "print(versions.installed()[versions.SOURCE], find_toml('datasets', 'drive'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    recipe = tmp_path / "hpc_retina/shipped/datasets/drive.toml"
    assert printed.split() == [versions.installed()[versions.SOURCE], str(recipe)]


@pytest.mark.parametrize(("failures", "outcome"), [(2, "complete"), (3, "not started")])
def test_ray_gets_three_tries_to_start_and_its_logs_are_kept(
    failures, outcome, tmp_path, monkeypatch
):
    context = JobContext(Attempt.take(tmp_path, None, None), 2)
    context.logs.mkdir()
    node, tries = ray_node.Node(tmp_path, context.logs, Resources(1, (), 1), 2), []

    def child(function, env, output, scratch):
        tries.append(scratch[0])
        write_files(scratch[0], {"session_2027/logs/raylet.out": "Timed out waiting for the agent"})
        if len(tries) > failures:
            node.outcome_file.write_text("complete")
        return nullcontext(SimpleNamespace(poll=lambda: 1))

    monkeypatch.setattr(ray_node, "child", child)
    monkeypatch.setattr(ray_node.tempfile, "mkdtemp", lambda **_: tmp_path)
    assert distributed_jobs._supervise(context, None, node, lambda: False, 1, None) == outcome
    assert len(tries) == 3
    assert (context.logs / "ray-node0.log").read_text().count("Timed out waiting") == failures
