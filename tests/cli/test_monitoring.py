"""status, logs, cancel, verify and doctor, with a pretend Slurm where a real one cannot fail so."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import has_progress, json_of, start, wait_for, write_files

from hpc_retina import UserError, cancel, degrade, doctor, generate, logs, status, train, verify
from hpc_retina.cli.main import main
from hpc_retina.cluster import versions
from hpc_retina.cluster.attempts import Attempt
from hpc_retina.cluster.context import JobContext
from hpc_retina.cluster.distributed_jobs import _requeue
from hpc_retina.cluster.launch import launch
from hpc_retina.cluster.progress import Progress
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.container import python_in_container
from hpc_retina.cluster.staging import COPIES, nearest, staged
from hpc_retina.config.profiles import Profile
from hpc_retina.ingest.config import ExportSettings
from hpc_retina.ingest.export import ExportJob
from hpc_retina.store.runs import images_seen
from hpc_retina.store.sets import ImageSet
from hpc_retina.training.checkpoints import saved_images

ENDED = "*** JOB 41 ON n CANCELLED AT 2027-01-01T10:00:00"
START = "submitit INFO (2027-01-01 10:00:00,000) - Starting with JobEnvironment(job_id=41)\n"


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """A folder that job 41 is making, and a way to say what Slurm answers. None is a failure."""
    attempt = Attempt.take(tmp_path / "out", None, "train")
    attempt.record_jobs(["41"])
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def answer(squeue="", sacct=None, log=None):
        for name, text in (("squeue", squeue), ("sacct", sacct)):
            line = text and f"echo '{attempt.slurm_name}|41|{text}'"
            script = (
                f"#!/bin/sh\necho {name} >> {tmp_path}/asked\n{'exit 1' if text is None else line}"
            )
            write_files(tmp_path, {f"bin/{name}": script}).joinpath("bin", name).chmod(0o755)
        if log:
            write_files(attempt.logs, {"41_0_log.out": log})
        return attempt.out

    return answer


@pytest.mark.parametrize(
    ("answers", "state", "detail"),
    [
        ({"squeue": "PENDING|Priority"}, "queued", "Priority"),
        ({"squeue": "RUNNING|None"}, "running", ""),
        ({"squeue": None, "sacct": "FAILED"}, "unknown", "Cannot tell"),
        ({"squeue": "OUT_OF_MEMORY|OutOfMemory"}, "failed", "out of memory"),
        ({"sacct": "TIMEOUT"}, "failed", "time limit"),
        ({"sacct": "NODE_FAIL"}, "failed", "node failed"),
        ({"sacct": "CANCELLED by 1000"}, "cancelled", ""),
        ({"sacct": "RUNNING"}, "failed", "left no log"),
        (
            {"log": "Detected 1 oom_kill event in StepId=41.0\ntask 0: Killed"},
            "failed",
            "of memory",
        ),
        ({"log": f"{ENDED} DUE TO TIME LIMIT ***"}, "failed", "time limit"),
        ({"log": f"{ENDED} DUE TO NODE FAILURE, SEE SLURMCTLD LOG"}, "failed", "node failed"),
        ({"log": f"{ENDED} DUE TO PREEMPTION ***\n{START}task 0: Killed"}, "failed", "SIGKILL"),
        ({"log": "No module named submitit\nsrun: error: exit 1"}, "failed", "No module named"),
    ],
)
def test_status_finds_the_cause_with_and_without_accounting(answers, state, detail, pretend):
    (found,) = status(pretend(**answers))
    assert (found.state, found.job_ids) == (state, ["41"])
    assert detail in found.detail


def test_a_job_on_another_cluster_is_not_taken_for_dead(pretend, monkeypatch):
    attempt = Attempt.newest(pretend())
    attempt.cluster = "north"
    attempt.save()
    for here, state in (("south", "unknown"), ("north", "failed")):
        monkeypatch.setattr(scheduler, "site_config", {"ClusterName": here}.copy)
        assert status(attempt.out)[0].state == state


def test_status_adds_up_the_tasks_and_asks_slurm_once_for_a_tree(pretend, tmp_path, capsys):
    out = pretend(squeue="RUNNING|None")
    Progress("shards", 10, 100).write(out, "kept")
    Progress("shards", 20, 100, per_second=0.05, starts=3).write(out, "0")
    Progress("shards", 10, 100, per_second=0.05, starts=1).write(out, "1")
    Attempt.take(tmp_path / "deep/er", None, "train").record_jobs(["42"])
    assert [found.folder for found in status(tmp_path)] == [tmp_path / "deep/er", out]
    assert re.search(r"running +41 +40/100 shards +6.0/min +10 min +2", capsys.readouterr().out)
    assert (tmp_path / "asked").read_text().count("squeue") == 1


def test_status_and_logs_import_nothing_heavy(data):
    code = (
        "import sys; from hpc_retina.cli.main import main\n"
        "main(['status', sys.argv[1]]); main(['logs', sys.argv[1]])\n"
        "sys.exit(bool({'torch', 'ray', 'numpy', 'submitit'} & sys.modules.keys()))"
    )
    answer = subprocess.run([sys.executable, "-c", code, data], capture_output=True, check=True)
    assert re.search(rb"ingest +finished +3/3 shards", answer.stdout)


def test_logs_picks_the_task_that_failed(pretend, capsys):
    out = pretend()
    files = {f"41_{task}_0_log.out": "Task made 3 parts." for task in range(4)}
    write_files(out / "job/logs", files | {"41_2_0_log.out": "a\nb\nTraceback\nKeyError: 7"})
    assert [log.name for log in logs(out, lines=2)] == ["41_2_0_log.out"]
    assert "log.out\nTraceback\nKeyError: 7" in capsys.readouterr().out


def test_a_local_run_is_seen_running_killed_and_cancelled(data, tmp_path):
    run = tmp_path / """it's "100%" $HOME"""
    words = ["train", "gan", "--data", data, "--preset", "smoke", "--images", 10**6, "--out", run]
    with start(*words, "--checkpoint-minutes", 0.002) as process:
        wait_for(lambda: has_progress(run))
        wait_for(lambda: status(run)[0].per_second)
        assert status(run)[0].state == "running"
        process.kill()
    (killed,) = status(run)
    assert (killed.state, "SIGKILL" in killed.detail) == ("failed", True)
    with start(*words) as process:
        killed_at = saved_images(run)
        wait_for(lambda: images_seen(run) > killed_at + 400)
        assert cancel(tmp_path) == [run]
        assert "Cancelled" in process.communicate()[0]
    assert (status(run)[0].state, status(run)[0].restarts) == ("cancelled", 1)
    assert has_progress(run, killed_at + 400)
    end = saved_images(run) + 80
    train("gan", data=data, preset="smoke", images=end, out=run)
    assert json_of(run / "run.json")["images_seen"] == end


def test_verify_sets_damage_aside_and_a_repeat_rebuilds_it(data, tmp_path):
    made = degrade(data=data, out=tmp_path / "made")
    out = shutil.copytree(made, tmp_path / "a $b", ignore=shutil.ignore_patterns("job"))
    verify(tmp_path)
    with (out / "shards/00001.h5").open("r+b") as file:
        file.seek(30_000)
        file.write(b"rot")
    (out / "shards/00002.h5").unlink()
    assert status(out)[0].state == "unfinished"
    with pytest.raises(UserError, match="2 of 3 shards"):
        verify(out)
    assert [file.name for file in out.glob("shards/*")] == ["00000.h5"]
    assert (out / "damaged/00001.h5").exists()
    assert status(out)[0].state == "unfinished"
    with pytest.raises(UserError, match="it is missing"):
        ImageSet(out)
    with pytest.raises(UserError, match="seed was 0"):
        degrade(data=data, out=out, seed=1)
    assert ImageSet(degrade(data=data, out=out)).identity == ImageSet(made).identity


def test_a_restart_under_other_code_is_noticed(tmp_path, monkeypatch, capsys):
    attempt = Attempt.take(tmp_path, None, "train")
    write_files(attempt.private, {"plugin-000.py": "a = 1"})
    for _ in range(2):
        versions.require_unchanged(attempt)
    changed = versions.installed() | {"torch": "99"}
    monkeypatch.setattr(versions, "installed", lambda: changed)
    with pytest.raises(UserError, match=r"torch was 2.* and is 99"):
        JobContext(attempt, 1).begin()
    write_files(attempt.private, {"plugin-000.py": "a = 2"})
    versions.mention_changes(attempt, attempt)
    assert re.search("other code.*torch was.*plug-in 1 was", capsys.readouterr().out)


def test_a_job_requeues_while_it_gets_on_and_gives_up_when_it_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    context = JobContext(Attempt.take(tmp_path, None, "train"), 1)
    context.private.mkdir()
    for stalled in [False, True, True] * 20:
        _requeue(context, "stopped", stalled)
    assert (context.private / "requeue-41").exists()
    with pytest.raises(UserError, match="3 times in a row with no progress"):
        _requeue(context, "stopped", stalled=True)


def test_a_nodes_copy_is_the_same_set_and_is_removed(data, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL", str(tmp_path))
    with staged([data, tmp_path], "$LOCAL", lambda: False) as copies:
        monkeypatch.setenv(COPIES, str(copies))
        assert nearest(data).is_relative_to(tmp_path)
        assert ImageSet(nearest(data)).identity == ImageSet(data).identity
        assert copies.stat().st_mode & 0o777 == 0o700
    assert not list(tmp_path.iterdir())
    with staged([data], "/nowhere", lambda: False) as copies:
        assert copies is None


def test_a_containers_words_stay_text(tmp_path):
    (folder := tmp_path / "it's $(here)").mkdir()
    profile = Profile(container="/an image.sif", scratch="$LOCAL/`id`")
    line = python_in_container(profile, True, [folder, folder / "within"])
    script = "apptainer() { printf '%s\\n' \"$@\"; }; LOCAL='/a b'; " + line
    assert subprocess.check_output(["bash", "-c", script], text=True).splitlines() == [
        *("exec", "--nv", "--bind", str(folder), "--bind", "/a b/`id`", "/an image.sif", "python3")
    ]


@pytest.mark.parametrize("command", ["generate", "degrade", "train"])
def test_a_dry_run_estimates_the_disk_to_within_a_half(command, data, trained, tmp_path, capsys):
    work = {
        "generate": lambda **o: generate(trained("gan"), count=500, shard_size=20, **o),
        "degrade": lambda **o: degrade(data=data, **o),
        "train": lambda **o: train("vae", data=data, preset="smoke", images=8, width=32, **o),
    }[command]
    work(out=tmp_path / "out", dry_run=True)
    told = re.search(r"about ([\d.]+) (k|M)B in (\d+) files", capsys.readouterr().out)
    files = [file for file in work(out=tmp_path / "out").rglob("*") if file.is_file()]
    size = float(told[1]) * {"k": 1e3, "M": 1e6}[told[2]]
    assert 0.5 < size / sum(file.stat().st_size for file in files) < 1.5
    assert abs(int(told[3]) - len(files)) <= 8


def test_every_local_command_works_in_a_folder_with_an_awkward_name(
    photographs, tmp_path, monkeypatch
):
    folder = tmp_path / """it's "100%j" $HOME [1]"""
    shutil.copytree(photographs, folder / "in")
    monkeypatch.chdir(folder)
    lines = [
        "ingest in --labels in/labels.csv --size 32 --out set",
        "tune smoke --data set --trials 1 --images 8 --out search",
        "train grader --data set --preset smoke --out grader",
        "train vae --data set --preset smoke --images 8 --out vae",
        "generate vae --count 8 --out drawn",
        "degrade --data set --where split=test --out poor",
        "enhance search/trials/0000 --data poor --out better",
        "grade grader --data better --out grades",
        "assess better --input poor --out results",
        "export drawn --out files",
        *(f"{command} ." for command in ("verify", "logs", "cancel")),
        "doctor",
    ]
    assert [main(line.split()) for line in lines] == [0] * len(lines)
    assert [found.state for found in status()] == ["finished"] * 10


def test_doctor_checks_this_machine(tmp_path, capsys):
    doctor(folder=tmp_path)
    assert re.search(r"ok +python 3", capsys.readouterr().out)
    assert not list(tmp_path.iterdir())


def test_status_knows_a_finished_zip_and_passes_over_other_programs_json(data, tmp_path):
    launch(
        ExportJob(ExportSettings(set=data, out=tmp_path / "files.zip"))
    )  # as a Slurm job leaves it
    write_files(tmp_path, {"theirs/metrics.json": "[1, 2]"})
    assert [one.state for one in status(tmp_path)] == ["finished"]
