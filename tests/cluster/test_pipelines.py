"""Searches, the shipped pipelines and profiles, on the real test cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cluster_support import (
    AWKWARD,
    SLURM,
    cli,
    empty_queue,
    job_of,
    log_of,
    partition_down,
    slurm,
    status_of,
)
from support import ROOT, has_progress, json_of, wait_for, write_files

from hpc_retina.cli.demo import write_phantoms, write_scan_phantoms
from hpc_retina.store.trials import count_ended
from hpc_retina.store.volumes import VolumeSet

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures(empty_queue.__name__)]


def submit(name, *words, **sizes):
    env = {name: str(value) for name, value in sizes.items()}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    words = [ROOT / f"slurm/{name}.sh", *words, *SLURM[1:], "--workers", 1]
    answer = subprocess.run(list(map(str, words)), env=os.environ | env, capture_output=True)
    assert not answer.returncode, answer.stderr
    return answer.stdout.decode()


def ended(out):
    wait_for(lambda: not slurm("squeue", "-h"), 900)
    found = json.loads(cli("status", out, "--as-json"))
    return {Path(one["folder"]).name: one for one in found}


def assert_finished(out, *names):
    stages = ended(out)
    assert {name: one["state"] for name, one in stages.items()} == dict.fromkeys(names, "finished")


def test_the_synthesis_pipeline_finishes(backbone, tmp_path):
    out, photographs = tmp_path / AWKWARD, write_phantoms(tmp_path / "photos", 70).parent
    sizes = {"SIZE": 32, "PRESET": "smoke", "TRIALS": 2, "TRIAL_IMAGES": 16, "IMAGES": 64}
    submit("synthesis", photographs, out, METHOD="vae", COUNT=40, BACKBONE=backbone[0], **sizes)
    assert_finished(out, "real", "search", "run", "synthetic", "results")
    best = json_of(out / "search/search.json")["best"]["values"]
    trained = json_of(out / "run/run.json")["recipe"]["settings"]
    assert trained == trained | best | {"images": 64, "depth": 0}


def test_the_usefulness_script_ends_in_one_table(anatomical, trained, tmp_path):
    out, flags = tmp_path / AWKWARD, "--masks vessels --preset smoke --images 16"
    submit("usefulness", trained("vessel-gan"), anatomical, out, COUNT=24, SEEDS=0, FLAGS=flags)
    stages = ended(out)
    assert {stage["state"] for stage in stages.values()} == {"finished"}, stages
    table = pd.read_csv(out / "table/table.csv")
    assert list(table["name"].unique()) == ["real", "synthetic", "both"]


@pytest.mark.drill
def test_the_enhancement_pipeline_fails_with_a_cause_and_then_does_the_rest(photographs, tmp_path):
    out = tmp_path / "out"
    sizes = {"SIZE": 32, "PRESET": "smoke", "TRIALS": 2, "TRIAL_IMAGES": 16, "IMAGES": 32}
    words = ["enhancement", photographs, photographs / "labels.csv", out]
    with partition_down():
        submit(*words, **sizes)
        assert status_of(out / "run")["detail"].startswith(f"Waiting for {out / 'real'}")
        (out / "search/trials").write_text("a file where the search wants a folder")
    stages = ended(out)
    assert {stages[name]["state"] for name in ("real", "degraded")} == {"finished"}
    for name in ("search", "run", "restored", "results"):
        assert stages[name]["state"] == "failed"
        assert "Not a directory" in stages[name]["detail"]
    (out / "search/trials").unlink()
    assert submit(*words, **sizes).count("Already finished") == 2
    assert_finished(out, "real", "search", "run", "degraded", "restored", "results")


@pytest.mark.drill
def test_the_oct_pipeline_finishes_with_segment_as_an_array(tmp_path):
    labelled, cohort = (
        write_scan_phantoms(tmp_path / name, patients)
        for name, patients in (("labelled", range(3)), ("cohort", (50, 51)))
    )
    out = tmp_path / AWKWARD
    recipes = {"LABELLED_DATASET": labelled, "COHORT_DATASET": cohort}
    submit("oct", labelled.parent, cohort.parent, out, PRESET="smoke", **recipes)
    assert_finished(out, "labelled", "cohort", "run", "layers", "results")
    source = ["--dataset", cohort, "--shard-size", 1, "--out", tmp_path / "two"]
    cli("ingest", cohort.parent, *source)
    words = ["segment", out / "run", "--data", tmp_path / "two", "--out", tmp_path / "array"]
    cli(*words, *SLURM, "--wait")
    assert len(list(tmp_path.glob("array/job/logs/*_*_0_log.out"))) == 2
    one, two = (VolumeSet(path) for path in (out / "layers", tmp_path / "array"))
    for position in range(2):
        assert np.allclose(one.volume(position).boundaries, two.volume(position).boundaries)


def test_a_stage_that_waits_for_a_failed_job_is_replaced_when_that_is_repeated(trained, tmp_path):
    made = ["generate", trained("gan"), "--count", 10, "--out", tmp_path / "a", *SLURM]
    following = ["degrade", "--data", tmp_path / "a", "--out", tmp_path / "b", *SLURM]
    with partition_down():
        cli(*made)
        cli(*following, "--workers", 100)  # more than the site's MaxArraySize
        cli("cancel", tmp_path / "a")
        cli(*made)
        assert "Replacing" in cli(*following, "--workers", 1)
    assert_finished(tmp_path, "a", "b")


@pytest.mark.drill
def test_a_search_uses_both_nodes_and_loses_no_trial_to_a_requeue(data, tmp_path):
    out = tmp_path / "search"
    command = ["tune", "smoke", "--data", data, "--images", 400, "--out", out, *SLURM, "--nodes", 2]
    cli(*command)

    def begun():
        return [one for one in out.glob("trials/*") if not (one / "result.json").exists()]

    wait_for(lambda: count_ended(out) and any((one / "metrics.jsonl").exists() for one in begun()))
    slurm("scancel", "--signal=USR2", job_of(out))
    wait_for(lambda: "Requeueing" in log_of(out))
    earlier_results = {file: file.read_text() for file in out.glob("trials/*/result.json")}
    assert len(earlier_results) < 6
    assert any(map(has_progress, begun()))
    cli(*command, "--wait")
    trials = pd.read_csv(out / "trials.csv")
    assert list(trials["trial"]) == list(range(6))
    assert set(trials["state"]) <= {"complete", "stopped"}
    assert set(" ".join(trials["hosts"]).split()) == {"node1", "node2"}
    assert all(file.read_text() == text for file, text in earlier_results.items())
    assert "Resuming at" in log_of(out)
    cli("train", "enhancer", "--data", data, "--config", out / "best.toml", "--out", tmp_path / "r")
    again = json_of(tmp_path / "r/run.json")["validation"]["restoration_db"]
    assert again == pytest.approx(trials["objective"].max(), abs=1e-12)


@pytest.mark.drill
def test_two_worker_trials_give_back_their_workers_however_they_end(data, tmp_path):
    space = """
        method = "vae"
        preset = "smoke"
        objective = "distance"
        search = "grid"
        early_stopping = true
        reduction = 3
        trial_workers = 2
        settings = { images = 96, validations = 4, lr = 0.01 }
        space = { lr = [1e9, 1e-9, 0.02, 0.03] }
    """
    out, file = tmp_path / "search", write_files(tmp_path, {"space.toml": space}) / "space.toml"
    cli("tune", file, "--data", data, "--out", out, *SLURM, "--nodes", 2, "--wait")
    trials = pd.read_csv(out / "trials.csv").set_index("lr")
    assert list(trials["state"][[0.01, 1e9, 0.02]]) == ["complete", "failed", "stopped"]
    assert "diverged" in trials["cause"][1e9]
    assert trials["images_seen"][0.03] > 0
    assert log_of(out).count("Worker 1 of 2") == 5


def test_a_profile_with_a_container_and_scratch_passes_doctor_and_requeues(data, tmp_path):
    """The stand-in for Apptainer has one trait of an image: it lacks Slurm's commands."""
    stand_in = f"""#!/bin/bash
        printf '%s\\n' "$@" > {tmp_path}/words
        while [[ $1 != *.sif ]]; do shift; done
        PATH={tmp_path}/inside exec "${{@:2}}"
    """
    profile = f"""
        nodes = 2
        cpus = 1
        scratch = "$LOCAL"
        container = "{tmp_path}/image.sif"
        container_python = "{sys.executable}"
        setup = "export PATH={tmp_path}/bin:$PATH LOCAL={tmp_path}/local"
    """
    files = {"bin/apptainer": stand_in, "image.sif": "", "site.toml": profile, "local/.keep": ""}
    write_files(tmp_path, files).joinpath("bin/apptainer").chmod(0o755)
    (tmp_path / "inside").mkdir()
    (tmp_path / "inside/bash").symlink_to("/bin/bash")
    site, run = ["--slurm", tmp_path / "site.toml"], tmp_path / AWKWARD / "run"
    run.parent.mkdir()
    found = cli("doctor", *site, "--folder", run.parent)
    assert "node2: An all-reduce with node1 over gloo works" in found
    assert found.count("Slurm would accept") == 3
    assert "node1: Scratch" in found
    assert not list(run.parent.iterdir())

    cli("train", "gan", "--data", data, "--preset", "smoke", "--images", 10**6, "--out", run, *site)
    wait_for(lambda: "Worker 1 of 2" in log_of(run))
    assert f"--bind\n{data}\n" in (tmp_path / "words").read_text()
    copies = list(tmp_path.glob("local/hpc-retina-*/*/shards"))
    assert [len(list(copy.iterdir())) for copy in copies] == [3, 3]
    slurm("scancel", "--signal=USR2", job_of(run))
    wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job_of(run)))
    cli("cancel", run)
    assert not list(tmp_path.glob("local/hpc-retina-*"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('partition = "bach"', "Did you mean batch"),
        ("gpus = 1", "has 0 working nodes"),
        ('setup = "echo no such module; exit 3"', "no such module"),
    ],
)
def test_doctor_names_what_is_wrong_with_a_profile(text, cause, tmp_path):
    profile = write_files(tmp_path, {"site.toml": text}) / "site.toml"
    assert cause in cli("doctor", "--slurm", profile, "--folder", tmp_path, succeeds=False)
