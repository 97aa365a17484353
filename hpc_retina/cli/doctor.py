"""`doctor`: find what would make a job fail, before a real one waits in the queue for a day."""

import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hpc_retina.cli.config import DoctorSettings
from hpc_retina.cluster import versions
from hpc_retina.cluster.failures import last_allocation
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.cluster.slurm.checks import (
    Finding,
    check_machine,
    check_profile,
    check_storage,
    probe_node,
)
from hpc_retina.cluster.slurm.requests import distributed_request
from hpc_retina.config.placement import Placement
from hpc_retina.config.profiles import Profile, load_profile
from hpc_retina.console import say
from hpc_retina.errors import UserError
from hpc_retina.store.atomic import read_json

_MARKS = {True: "ok     ", None: "note   ", False: "PROBLEM"}
_JOB_MINUTES, _JOB_NODES = 5, 2


def doctor(**options: Any) -> None:
    """Raises `UserError` if anything that it finds would stop a job."""
    checked = DoctorSettings.check(options)
    profile = load_profile(Placement(slurm=checked.slurm))
    if not checked.folder.is_dir():
        raise UserError(f"{checked.folder} is not a folder. Check --folder.")
    here = [check_storage(checked.folder), *check_machine(checked.backbone)]
    problems = _show("This machine", here)
    if profile:
        from hpc_retina.cluster.slurm.submission import check_slurm_is_here

        check_slurm_is_here()
        problems += _show("The profile", check_profile(profile))
        if not problems:
            problems += _show("A job", _run_probe(checked, profile))
    if problems:
        raise UserError(f"Problems found: {problems}. Each is marked above.")
    say("No problem found.")


def _show(heading: str, findings: Iterable[Finding]) -> int:
    say(heading)
    problems = 0
    for finding in findings:
        say(f"  {_MARKS[finding.good]} {finding.text}")
        problems += finding.good is False
    return problems


def _run_probe(options: DoctorSettings, profile: Profile) -> Iterator[Finding]:
    from hpc_retina.cluster.slurm.submission import submit_function

    nodes = min(profile.nodes, _JOB_NODES)
    name = scheduler.name_on(profile.cluster, f"hpc-retina-doctor-{secrets.token_hex(4)}")
    short = profile.model_copy(update={"nodes": nodes, "time": min(profile.time, _JOB_MINUTES)})
    with tempfile.TemporaryDirectory("", ".doctor-", options.folder, True) as place:
        folder = Path(place)
        probe = partial(probe_node, folder, short, options.backbone, versions.installed())
        try:
            job = submit_function(
                probe, distributed_request(short), name, folder, [Path(options.backbone).absolute()]
            )
            yield Finding(True, f"Slurm took job {job}. Waiting up to {options.patience:g} min.")
            live = _wait(name, options.patience * 60)
        finally:
            scheduler.cancel(name)
        answers = [read_json(file) for file in sorted(folder.glob("*.findings"))]
        for answer in answers:
            yield from (Finding(good, f"{answer['node']}: {t}") for good, t in answer["findings"])
        if len(answers) == nodes:
            return
        if live:
            state = f"{live[0].state.lower()} ({live[0].reason})"
            yield Finding(False, f"The job was still {state}, so it was cancelled. See --patience.")
        elif logs := sorted(folder.glob("logs/*log.out")):
            ending = "\n          ".join(last_allocation(logs[0]).strip().splitlines()[-6:])
            yield Finding(False, f"The job failed. Its log ends:\n          {ending}")
        else:
            yield Finding(
                False, f"The job left no log, so the nodes cannot write {options.folder}."
            )


def _wait(name: str, patience_s: float) -> list[scheduler.SlurmJob]:
    """The jobs that are still live when patience runs out."""
    deadline, pause_s = time.monotonic() + patience_s, 2.0
    while True:
        time.sleep(pause_s)
        live = [job for job in scheduler.jobs_named(name) if job.live]
        if not live or time.monotonic() > deadline:
            return live
        pause_s = min(pause_s * 1.2, 20)
