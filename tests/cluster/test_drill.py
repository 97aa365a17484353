"""Faults on the real test cluster. Each is survived or named, and changes no result."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from cluster_support import (
    SLURM,
    admin,
    cli,
    empty_queue,
    gan,
    job_of,
    log_of,
    processes,
    slurm,
    status_of,
)
from support import has_progress, json_of, start, wait_for

from hpc_retina.store.runs import images_seen
from hpc_retina.store.sets import ImageSet
from hpc_retina.training.checkpoints import saved, saved_images

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures(empty_queue.__name__)]

IMAGES = 2400
OFTEN = ["--checkpoint-minutes", 0.01]


def model_of(run):
    return json_of(run / "run.json")["model_sha256"]


@pytest.fixture(scope="module")
def undisturbed(data, tmp_path_factory):
    """The model that so many workers train when nothing goes wrong."""
    models = {}

    def model(workers):
        if workers not in models:
            run = tmp_path_factory.mktemp("undisturbed")
            cli(*gan(data, run, IMAGES), "--workers", workers)
            models[workers] = model_of(run)
        return models[workers]

    return model


def named(run, word):
    ours = processes(SLURM_JOB_ID=job_of(run), STARTED_BY=run.parent)
    return [process for process in ours if word in " ".join(process.cmdline()[:1])]


def kill_a_worker(run):
    named(run, "ray::RayTrainWorker")[0].kill()


def kill_the_head(run):
    named(run, "gcs_server")[0].kill()


def kill_ray_on_the_other_node(run):
    rays = [one for one in named(run, "raylet/raylet") if one.environ()["SLURM_PROCID"] == "1"]
    rays[0].kill()


def lose_a_node(run):
    admin("crash", "node2")


def lose_the_first_node(run):
    admin("crash", "node1")


def meet_the_time_limit(run):
    workers = named(run, "ray::RayTrainWorker")
    for worker in workers:  # Slurm looks at its clock only twice a minute
        worker.suspend()
    admin("scontrol", "update", f"JobId={job_of(run)}", "TimeLimit=3")
    wait_for(lambda: "Stopping" in log_of(run))
    admin("scontrol", "update", f"JobId={job_of(run)}", "TimeLimit=240")
    for worker in workers:
        worker.resume()


def be_preempted(run):
    slurm("sbatch", "-p", "priority", "-N2", "--exclusive", "-o", os.devnull, "--wrap", "true")


def be_preempted_with_a_warning(run):
    stops = log_of(run).count("Stopping")
    admin("configure", "SlurmctldParameters=preempt_send_user_signal")
    try:
        be_preempted(run)
        wait_for(lambda: log_of(run).count("Stopping") > stops)
    finally:
        admin("configure")


def be_preempted_with_a_grace_time(run):
    admin("scontrol", "update", "PartitionName=batch", "GraceTime=120")
    try:
        be_preempted(run)
        wait_for(lambda: "Stopping" in log_of(run))
        wait_for(lambda: "Restarts=0" not in slurm("scontrol", "show", "job", job_of(run)), 100)
    finally:
        admin("scontrol", "update", "PartitionName=batch", "GraceTime=0")


def be_preempted_with_no_time_to_save(run):
    for worker in named(run, "ray::RayTrainWorker"):
        worker.suspend()
    be_preempted(run)


@pytest.mark.parametrize(
    "faults",
    [
        [kill_a_worker, kill_the_head, lose_a_node],
        [kill_ray_on_the_other_node, lose_the_first_node],
        [meet_the_time_limit],
        [be_preempted_with_a_grace_time, be_preempted_with_a_warning],
        [be_preempted_with_no_time_to_save],
    ],
    ids=lambda faults: "-".join(fault.__name__ for fault in faults),
)
@pytest.mark.drill
def test_training_goes_on_by_itself(faults, data, undisturbed, tmp_path):
    run = tmp_path / "run"
    command = [*gan(data, run, IMAGES), *SLURM, "--nodes", 2, *OFTEN]
    cli(*command)
    for count, fault in enumerate(faults, 1):
        before = saved_images(run)
        wait_for(lambda: saved_images(run) > before)  # noqa: B023
        fault(run)
        wait_for(lambda: log_of(run).count("Resuming at") >= count)  # noqa: B023
    cli(*command, "--wait")
    assert len(list(run.glob("job/claims/*.json"))) == 1  # that one job did it all
    assert model_of(run) == undisturbed(2)
    assert status_of(run)["restarts"] >= 1
    assert not list(run.rglob("*.partial"))


@pytest.mark.drill
def test_cancel_saves_and_a_damaged_newest_checkpoint_is_passed_over(data, undisturbed, tmp_path):
    run = tmp_path / "run"
    cli(*gan(data, run, IMAGES), *SLURM, "--validations", 2)
    wait_for(lambda: images_seen(run))
    seen = images_seen(run)
    cli("cancel", tmp_path)
    assert has_progress(run, seen)
    assert status_of(run)["state"] == "cancelled"
    wait_for(lambda: not slurm("squeue", "-h"))
    assert "Requeueing" not in log_of(run)
    with saved(run)[-1].open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"rot")
    cli(*gan(data, run, IMAGES), *SLURM, "--wait")
    assert "Trying the checkpoint before it" in log_of(run)
    assert model_of(run) == undisturbed(1)


@pytest.mark.drill
def test_a_killed_job_is_named_and_a_changed_input_is_refused(data, photographs, tmp_path):
    run, own = tmp_path / "run", shutil.copytree(data, tmp_path / "set")
    command = [*gan(own, run, 10**6), *SLURM, *OFTEN]
    cli(*command)
    wait_for(lambda: has_progress(run))
    running = wait_for(lambda: (now := status_of(run))["per_second"] and now)
    assert (running["state"], running["total"]) == ("running", 10**6)
    assert running["seconds_left"] > 0
    (task,) = (one for one in named(run, "python") if "submitit.core._submit" in one.cmdline())
    task.kill()
    wait_for(lambda: not slurm("squeue", "-h"))
    killed = status_of(run)
    assert (killed["state"], "SIGKILL" in killed["detail"]) == ("failed", True)
    assert "Killed" in cli("logs", run)

    cli(*command)
    wait_for(lambda: "Resuming at" in log_of(run))
    cli("ingest", photographs, "--size", 32, "--out", tmp_path / "other")
    slurm("scancel", "--signal=USR2", job_of(run))
    own.rename(tmp_path / "old")
    (tmp_path / "other").rename(own)
    wait_for(lambda: status_of(run)["state"] == "failed")
    assert "the input (data) is not the same" in status_of(run)["detail"]
    assert not (run / "run.json").exists()


def generating(trained, out, count=600):
    return ["generate", trained("gan"), "--count", count, "--shard-size", 40, "--out", out]


@pytest.fixture(scope="module")
def generated(trained, tmp_path_factory):
    cli(*generating(trained, out := tmp_path_factory.mktemp("generated")))
    return ImageSet(out).identity


def test_an_array_outlasts_a_warning_a_kill_and_a_damaged_shard(trained, generated, tmp_path):
    out = tmp_path / "set"
    command = [*generating(trained, out), *SLURM, "--workers", 2]
    cli(*command)
    wait_for(lambda: list(out.glob("shards/*.h5")) and list(out.glob("shards/.*.partial")))
    tasks = [one for one in processes(STARTED_BY=tmp_path) if one.name().startswith("python")]
    writer = wait_for(
        lambda: next((t for t in tasks if any(".partial" in f.path for f in t.open_files())), None)
    )
    writer.kill()
    slurm("scancel", "--signal=USR2", f"{job_of(out)}")
    assert "killed without warning" in cli(*command, "--wait", succeeds=False)
    assert "requeueing" in log_of(out)
    assert not (out / "set.json").exists()
    assert "Keeping" in cli(*command, "--wait")
    assert ImageSet(out).identity == generated
    assert not list(out.rglob("*.partial"))

    with (out / "shards/00003.h5").open("r+b") as file:
        file.seek(20_000)
        file.write(b"rot")
    reading = ["degrade", "--data", out, "--out", tmp_path / "poor", *SLURM, "--workers", 1]
    assert "00003.h5 cannot be read" in cli(*reading, "--wait", succeeds=False)
    assert "1 of 15 shards" in cli("verify", out, succeeds=False)
    assert "1 to go" in cli(*command, "--wait")
    assert ImageSet(out).identity == generated


@pytest.mark.drill
def test_two_commands_with_one_out_make_it_once(trained, generated, tmp_path):
    out = tmp_path / "set"
    command = [*generating(trained, out), *SLURM, "--workers", 1, "--wait"]
    with start(*command) as first, start(*command) as second:
        rivals = first, second
        printed = "".join(rival.communicate()[0] for rival in rivals)
    assert [rival.returncode for rival in rivals] == [0, 0], printed
    assert (printed.count("Submitted"), printed.count("Nothing was submitted")) == (1, 1)
    assert ImageSet(out).identity == generated


@pytest.mark.parametrize("work", ["generate", "train"])
@pytest.mark.drill
def test_a_full_disk_is_named(work, data, trained, generated, undisturbed):
    disk = Path(os.environ["SMALL_DISK"])
    out, filler = disk / work, disk / "filler"
    command = generating(trained, out) if work == "generate" else [*gan(data, out, IMAGES), *OFTEN]
    command = [*command, *SLURM, "--workers", 1]
    cli(*command)
    wait_for(lambda: list(out.glob("shards/*.h5")) or has_progress(out))
    with filler.open("wb", buffering=0) as file:

        def ended():
            subprocess.run(["cat", "/dev/zero"], stdout=file, stderr=subprocess.DEVNULL)
            return not slurm("squeue", "-h")

        wait_for(ended)
    failed = status_of(out)
    assert failed["state"] == "failed"
    assert "No space left" in failed["detail"] or "is full" in failed["detail"]
    assert not list(out.glob("*.json"))
    filler.unlink()
    cli(*command, "--wait")
    assert (
        ImageSet(out).identity == generated
        if work == "generate"
        else model_of(out) == undisturbed(1)
    )
    shutil.rmtree(out)


@pytest.mark.drill
def test_ctrl_c_stops_the_waiting_or_the_local_work(trained, generated, tmp_path):
    out = tmp_path / "set"
    with start(*generating(trained, out), "--workers", 2) as local:
        wait_for(lambda: list(out.glob("shards/*.h5")))
        local.send_signal(signal.SIGINT)
        assert "Interrupted" in local.communicate()[0]
    assert not processes(STARTED_BY=tmp_path)
    assert not (out / "set.json").exists()
    with start(*generating(trained, out), *SLURM, "--workers", 1, "--wait") as waiting:
        wait_for(lambda: "Waiting" in waiting.stdout.readline())
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait() == 130
    assert "made" in cli("logs", out, "--follow")
    assert ImageSet(out).identity == generated
