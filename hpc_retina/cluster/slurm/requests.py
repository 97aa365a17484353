"""What to ask Slurm for: the resources of each shape of job, and how sbatch is run."""

import os
import re
import subprocess
from dataclasses import dataclass, replace
from typing import Any

from hpc_retina.cluster.slurm import scheduler
from hpc_retina.config.profiles import DEFAULT_PARTITION, RESERVED_OPTIONS, Profile

_OPTION_OF_VARIABLE = {"array-inx": "array", "mem-per-node": "mem", "timelimit": "time"}
"""Where an SBATCH_ variable is not simply named after its option."""
_INHERITED = r"(SLURM_(?!CONF|JWT)|SLURMD_|SRUN_|SUBMITIT_).*"
_STAGES = 4  # an array takes at most this fraction of MaxSubmitJobs, so that a pipeline fits


@dataclass(frozen=True)
class Request:
    """The resources of one job, or of one task of an array. The numbers are for each node."""

    profile: Profile
    nodes: int
    cpus: int
    gpus: int
    megabytes: int

    def options(self) -> dict[str, Any]:
        """sbatch's options, by their long names."""
        profile = self.profile
        options = {
            "partition": profile.partition,
            "account": profile.account,
            "qos": profile.qos,
            "time": profile.time,
            "nodes": self.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": self.cpus,
            "mem": f"{self.megabytes}M",
            "gres": self.gpus and ":".join(filter(None, ["gpu", profile.gpu_type, str(self.gpus)])),
            "clusters": profile.cluster,
        }
        return {name: value for name, value in options.items() if value} | profile.sbatch

    def sbatch(self) -> list[str]:
        """The command sbatch, without the variables that would overrule the batch script.

        Those are the SBATCH_ variables for options that we set or that clash with them, and what a
        command typed inside another job inherits from it.
        """
        taken, unset = {*self.options(), *RESERVED_OPTIONS}, []
        for name in os.environ:
            option = name.removeprefix("SBATCH_").lower().replace("_", "-")
            clashes = (
                name.startswith("SBATCH_") and _OPTION_OF_VARIABLE.get(option, option) in taken
            )
            if clashes or re.fullmatch(_INHERITED, name):
                unset += ["-u", name]
        return ["env", *unset, "sbatch"]

    def refusal(self) -> str | None:
        """Why Slurm would refuse the job, according to `sbatch --test-only`."""
        flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in self.options().items()]
        command = [*self.sbatch(), "--test-only", *flags, "--wrap=true"]
        try:
            answer = subprocess.run(command, capture_output=True, text=True, timeout=60)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"sbatch does not answer: {error}"
        if not answer.returncode:
            return None
        return " ".join(answer.stderr.split()) or "sbatch gives no reason."


def distributed_request(profile: Profile) -> Request:
    """For `train` and `tune`: all that the profile names."""
    return Request(profile, profile.nodes, profile.cpus, profile.gpus, profile.memory)


def task_request(profile: Profile) -> Request:
    """For an array task that uses torch: one GPU's share of a node."""
    shares = max(profile.gpus, 1)
    cpus, megabytes = max(profile.cpus // shares, 1), profile.memory // shares
    return Request(profile, 1, cpus, min(profile.gpus, 1), megabytes)


def cpu_request(profile: Profile) -> Request:
    """For a finaliser, or an array task without torch: one core.

    Many GPU partitions refuse a job without a GPU. Unless the profile names a partition for such
    jobs, Slurm is asked where it would take one, and as a last resort the job gets a GPU.
    """
    with_gpu = replace(task_request(profile), cpus=1)
    if not profile.gpus:
        return with_gpu
    named = "" if profile.cpu_partition == DEFAULT_PARTITION else profile.cpu_partition
    kept = {name: value for name, value in profile.sbatch.items() if name == "clusters"}
    cpu_profile = profile.model_copy(update={"partition": named, "qos": "", "sbatch": kept})
    same_partition = replace(with_gpu, gpus=0)
    elsewhere = replace(same_partition, profile=cpu_profile)
    if named:
        return elsewhere
    choices = [elsewhere, same_partition] if profile.cpu_partition else [same_partition, elsewhere]
    return next((choice for choice in [*choices, with_gpu] if not choice.refusal()), choices[0])


def array_size(request: Request, asked: int | None) -> int:
    """An array's tasks: as many as `asked` or as the profile says, within the site's limits."""
    profile = request.profile
    tasks = asked or max(profile.array_tasks, profile.nodes * max(profile.gpus, 1))
    left = scheduler.jobs_left_to_submit(
        profile.account, profile.qos, profile.partition, profile.cluster
    )
    if left is not None:
        tasks = min(tasks, left - 1 if asked else left // _STAGES)  # the finaliser counts too
    return max(1, min(tasks, scheduler.max_array_tasks(profile.cluster) or tasks))
