"""A site profile: what to ask Slurm for."""

import math
import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt, field_validator

from hpc_retina.config.base import OneOrMany, Settings, find_toml, flag, read_toml
from hpc_retina.config.placement import Placement
from hpc_retina.errors import UserError

DEFAULT_PARTITION = "default"
"""As `cpu_partition`, the cluster's default one. Slurm allows no partition of this name."""
GPUS_VARIABLE = "HPC_RETINA_GPUS"
"""The variable in which the batch script says how many GPUs the job has on each node."""

_OVERRIDES = ("nodes", "gpus", "cpus", "memory", "time", "partition", "account", "qos")
RESERVED_OPTIONS = {
    **dict.fromkeys(
        [
            "array",
            "dependency",
            "error",
            "job-name",
            "no-requeue",
            "ntasks",
            "ntasks-per-node",
            "open-mode",
            "output",
            "requeue",
            "signal",
            "wait",
        ],
        "hpc-retina sets it itself",
    ),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "use the key cpus"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "use the key memory"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "gres"), "use the key gpus"),
}
"""The sbatch options that neither a profile nor the environment may set, and why."""


def _minutes(value: Any) -> Any:
    """Slurm's own spellings, and 90m, 12h or 2d."""
    text = str(value).strip().lower()
    if short := re.fullmatch(r"(\d+(?:\.\d+)?) *([mhd])(?:in|inutes?|ours?|rs?|ays?)?", text):
        return math.ceil(float(short[1]) * {"m": 1, "h": 60, "d": 1440}[short[2]])
    if not (slurm := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise ValueError('write a time as "24:00:00", "2-00:00:00", "12h" or a number of minutes')
    numbers = [int(part) for part in slurm[2].split(":")]
    seconds = (3600, 60, 1) if slurm[1] or len(numbers) == 3 else (60, 1)
    clock_s = sum(number * unit for number, unit in zip(numbers, seconds, strict=False))
    return int(slurm[1] or 0) * 1440 + math.ceil(clock_s / 60)


def _megabytes(value: Any) -> Any:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) *([MGT])I?B?", str(value).strip().upper())
    if not size:
        raise ValueError('write memory with its unit, such as "32G" or "500M"')
    return math.ceil(float(size[1]) * 1024 ** "MGT".index(size[2]))


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must be one line of text")
    return text.strip()


def _digits_as_text(value: Any) -> Any:
    """An account or a partition may be named by a number."""
    return str(value) if type(value) is int else value


Line = Annotated[str, BeforeValidator(_digits_as_text), AfterValidator(_one_line)]


class Profile(Settings):
    """The keys of a profile's TOML file."""

    partition: Line = ""
    """Empty for the cluster's default. The same holds for account and qos."""
    cpu_partition: Line = ""
    """In a GPU profile, the partition for jobs without a GPU, or "default" for the cluster's."""
    account: Line = ""
    qos: Line = ""
    time: Annotated[PositiveInt, BeforeValidator(_minutes)] = 240
    """The time limit of one allocation, held in minutes. Longer work is requeued."""
    nodes: PositiveInt = 1
    gpus: NonNegativeInt = 0
    """For each node, as are cpus and memory."""
    gpu_type: Line = ""
    cpus: PositiveInt = 2
    memory: Annotated[PositiveInt, BeforeValidator(_megabytes)] = 6144
    """Held in megabytes."""
    array_tasks: PositiveInt = 4
    """The tasks in a job array, unless --workers is given."""
    array_throttle: PositiveInt | None = None
    """The most tasks of an array that run at once."""
    warning_seconds: PositiveInt = 120
    """How long before the time limit a job is told to save its state."""
    scratch: Line = ""
    """A folder on each node's own disk, such as $TMPDIR, to which training copies its sets."""
    container: Line = ""
    """An Apptainer image with hpc-retina installed, in which jobs run."""
    container_options: Annotated[list[Line], OneOrMany] = []  # noqa: RUF012
    """Further words for `apptainer exec`."""
    container_python: Line = "python3"
    """The image's Python."""
    setup: Annotated[list[str], OneOrMany] = []  # noqa: RUF012
    """Shell lines that run before the job, such as `module load`."""
    sbatch: dict[str, bool | int | Line] = {}  # noqa: RUF012
    """Further sbatch options by their long names; true for one that takes no value."""

    @field_validator("sbatch")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        named = {key.lstrip("-").replace("_", "-").lower(): value for key, value in options.items()}
        for name in named:
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise ValueError(f"{name!r} is not the long name of an sbatch option")
            if (key := name.replace("-", "_")) in cls.model_fields:
                raise ValueError(f"use the key {key}, above the line [sbatch]")
            if name in RESERVED_OPTIONS:
                raise ValueError(f"leave out {name}: {RESERVED_OPTIONS[name]}")
        if "cluster" in named:  # sbatch takes both spellings
            named["clusters"] = named.pop("cluster")
        return {name: value for name, value in named.items() if value is not False}

    @property
    def cluster(self) -> str:
        """The cluster that jobs go to, as sbatch would choose it. Empty for the local one."""
        from_shell = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
        cluster = str(self.sbatch.get("clusters") or from_shell or "")
        if "," in cluster or cluster == "all":
            raise UserError(
                f"Jobs that wait for one another must be on one cluster, not on any of {cluster}.\n"
                "Give one name as `clusters` under [sbatch] in the profile."
            )
        return cluster


def load_profile(placement: Placement) -> Profile | None:
    """The profile that `--slurm` names, with the flags applied."""
    flags = placement.model_dump(include=set(_OVERRIDES), exclude_none=True)
    if placement.slurm is None:
        if flags:
            given = flag(next(iter(flags)))
            raise UserError(f"{given} changes a Slurm profile. Add one, as in --slurm cpu.")
        return None
    file = find_toml("slurm", placement.slurm)
    values = read_toml(file)
    Profile.check(values, origin=file)
    return Profile.check({**values, **flags})
