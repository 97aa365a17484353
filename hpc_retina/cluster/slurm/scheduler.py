"""Asking Slurm about jobs and limits, through squeue, sacct, scontrol and sacctmgr."""

import getpass
import os
import subprocess
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from hpc_retina.errors import UserError

_TIMEOUT_S = 60
_ENDED = frozenset(
    {
        *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
        *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"),
    }
)


class SchedulerSilent(UserError):
    """Slurm gave no answer, so a job may be alive or dead."""


@dataclass(frozen=True)
class SlurmJob:
    """A job, a task of an array, or those of an array's tasks that have not started."""

    name: str
    id: str
    state: str
    reason: str = ""
    """Why it is pending."""

    @property
    def live(self) -> bool:
        return self.state not in _ENDED


def name_on(cluster: str, name: str) -> str:
    """A job name that also says which cluster to ask about the job. Empty means the local one."""
    return f"{name}@{cluster}" if cluster else name


def cluster_of(name: str) -> str:
    return name.partition("@")[2]


def ask(program: str, *words: str, cluster: str = "") -> str:
    """What a Slurm command prints. Raises SchedulerSilent if it fails."""
    # SQUEUE_* and similar variables filter the answer, and could hide a live job.
    filters = ("SQUEUE_", "SCANCEL_", "SINFO_", "SACCT_", "SLURM_CLUSTERS")
    env = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *words]
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_S, env=env
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SchedulerSilent(f"{program} could not be run: {error}") from None
    if answer.returncode:
        raise SchedulerSilent(f"{program} failed: {answer.stderr.strip()}")
    return answer.stdout


def table(program: str, *words: str, cluster: str = "") -> list[list[str]]:
    """The rows that a command prints with | between their cells, without any heading."""
    lines = ask(program, *words, cluster=cluster).splitlines()
    return [line.split("|") for line in lines if "|" in line]


def jobs_named(*names: str) -> list[SlurmJob]:
    """The jobs that Slurm remembers, which it does for some minutes after they end."""
    # By name, because asking for an id that Slurm has forgotten fails just as an outage does.
    jobs = []
    for cluster in sorted(set(map(cluster_of, names))):
        listed = ",".join(name for name in names if cluster_of(name) == cluster)
        options = ("--all", "--states=all", "--noheader", f"--name={listed}", "-o", "%j|%i|%T|%r")
        jobs += [SlurmJob(*row[:4]) for row in table("squeue", *options, cluster=cluster)]
    return jobs


def accounted(job_ids: Collection[str]) -> list[SlurmJob]:
    """How jobs with these ids ended, on any cluster. Empty at a site without accounting."""
    with suppress(SchedulerSilent):
        options = ("-XnP", "--allclusters", f"--jobs={','.join(job_ids)}")
        rows = table("sacct", *options, "--format=JobName%80,JobID,State")
        return [SlurmJob(row[0], row[-2], row[-1].partition(" ")[0]) for row in rows]
    return []


@cache
def site_config(cluster: str = "") -> dict[str, str]:
    """slurm.conf, as the controller has it."""
    lines = ask("scontrol", "show", "config", cluster=cluster).splitlines()
    return {key.strip(): value.strip() for key, _, value in (s.partition("=") for s in lines)}


def require_sight_of(cluster: str, uid: int) -> None:
    """Raise SchedulerSilent if squeue, run here, would not show that user's jobs on `cluster`."""
    config = site_config()
    if config.get("ClusterName") != cluster:
        raise SchedulerSilent(f"it was submitted on another cluster, {cluster}.")
    if os.getuid() not in (0, uid) and "jobs" in config.get("PrivateData", ""):
        raise SchedulerSilent("this cluster hides other users' jobs.")


def max_array_tasks(cluster: str = "") -> int | None:
    """The site's MaxArraySize. None where Slurm does not answer, as in a dry run on a laptop."""
    with suppress(SchedulerSilent):
        config = site_config(cluster)
        options = dict(o.partition("=")[::2] for o in config["SchedulerParameters"].split(","))
        size = int(config["MaxArraySize"])
        return max(1, min(size, int(options.get("max_array_tasks", size))))
    return None


def jobs_left_to_submit(account: str, qos: str, partition: str, cluster: str = "") -> int | None:
    """What MaxSubmitJobs still allows this user. None if no limit is known. A task is a job."""
    with suppress(SchedulerSilent, KeyError):
        user, site = getpass.getuser(), site_config(cluster)
        if "limits" not in site.get("AccountingStorageEnforce", ""):
            return None
        chosen = [f"user={user}", f"cluster={site['ClusterName']}"]
        chosen += [f"account={account}"] if account else []
        associations = table(
            "sacctmgr", "-nP", "show", "assoc", *chosen, "format=MaxSubmit,DefaultQOS"
        )
        qos_names = {qos} if qos else {default or "normal" for _, default in associations}
        for line in ask("scontrol", "-o", "show", "partition", cluster=cluster).splitlines():
            fields = dict(word.partition("=")[::2] for word in line.split())
            is_default = not partition and fields.get("Default") == "YES"
            if is_default or fields.get("PartitionName") in partition.split(","):
                qos_names.add(fields.get("QoS", ""))
        every_qos = table("sacctmgr", "-nP", "show", "qos", "format=Name,MaxSubmitPU")
        limits = [limit for limit, _ in associations]
        limits += [limit for name, limit in every_qos if name in qos_names]
        if numbers := [int(limit) for limit in limits if limit.isdigit()]:
            queued = table("squeue", f"--user={user}", "-rah", "-o", "%i|", cluster=cluster)
            return min(numbers) - len(queued)
    return None


def cancel(name: str) -> None:
    ask("scancel", f"--name={name}", cluster=cluster_of(name))
