"""Claims on a folder, and what `status` makes of a tree of folders."""

import os
import shutil
import time

import pytest
from support import write_files

from hpc_retina import UserError, cancel, degrade, status
from hpc_retina.cluster.attempts import Attempt, TakenOver
from hpc_retina.store import runs
from hpc_retina.store.atomic import write_text


def test_a_command_that_was_taken_over_writes_nothing(tmp_path):
    suspended = Attempt.take(tmp_path, None, None)
    write_text(tmp_path / "model", "early")
    Attempt.take(tmp_path, suspended, None)
    write_text(tmp_path / "model", "the successor's")
    suspended.guard_writes()  # as in its own process, when that wakes up
    with pytest.raises(TakenOver):
        write_text(tmp_path / "model", "late")
    assert (tmp_path / "model").read_text() == "the successor's"


@pytest.mark.parametrize(("age_s", "alive"), [(5, True), (-5, True), (999, False), (-1e6, False)])
def test_a_claim_from_another_host_expires_also_if_dated_in_the_future(tmp_path, age_s, alive):
    attempt = Attempt.take(tmp_path, None, None)
    attempt.host = "elsewhere"
    os.utime(attempt.path, (time.time() - age_s,) * 2)
    assert attempt.alive() == alive


@pytest.mark.parametrize("name", ["job/private/key", "job/progress/0.json", "job/claims/1.json"])
def test_a_users_own_job_folder_is_refused_and_kept(data, tmp_path, name):
    write_files(tmp_path, {name: "mine"})
    with pytest.raises(UserError, match="did not make"):
        degrade(data=data, out=tmp_path)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [tmp_path / name]


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o770), (0o022, 0o750), (0o077, 0o700)])
def test_patient_data_is_as_open_to_the_group_as_the_run_and_closed_to_others(
    tmp_path, umask, mode
):
    before = os.umask(umask)
    try:
        runs.write_seen(tmp_path, [])
    finally:
        os.umask(before)
    assert (tmp_path / runs.PATIENT_DATA).stat().st_mode & 0o777 == mode


def test_a_folder_that_is_only_partly_writable_is_refused_before_it_is_claimed(
    tmp_path, monkeypatch
):
    runs.write_seen(tmp_path, [])
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != runs.PATIENT_DATA)
    with pytest.raises(UserError, match=r"no permission to write to .*patient_data"):
        Attempt.take(tmp_path, None, None)
    assert not (tmp_path / "job").exists()


def test_looping_links_and_a_damaged_claim_do_not_hide_the_other_folders(data, tmp_path):
    tree = tmp_path / "tree"
    for copy in (tree / "sets/clinic", tmp_path / "outside"):
        shutil.copytree(data, copy)
    links = {"loop": "loop", "a": "b", "b": "a", "sets/up": "../..", "latest": "sets/clinic"}
    for link, target in links.items():
        (tree / link).symlink_to(target)
    assert [(one.folder, one.state) for one in status(tree)] == [(tree / "sets/clinic", "finished")]
    assert cancel(tree) == []
    write_files(tree, {"run/job/claims/000000.json": "{"})
    assert sorted(one.state for one in status(tree)) == ["finished", "unknown"]
