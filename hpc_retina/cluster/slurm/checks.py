"""What `doctor` asks of the cluster and of its nodes."""

import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc_retina.cluster import versions
from hpc_retina.cluster.distributed_jobs import NODES
from hpc_retina.cluster.ray.node import own_address
from hpc_retina.cluster.slurm import scheduler
from hpc_retina.config.profiles import Profile
from hpc_retina.console import format_bytes
from hpc_retina.errors import UserError, describe, suggest
from hpc_retina.store import pretrained
from hpc_retina.store.atomic import has_appeared, write_json, write_text

_MEETING_S = 90


@dataclass(frozen=True)
class Finding:
    good: bool | None
    """None for what is worth knowing, and stops nothing."""
    text: str


def check_profile(profile: Profile) -> Iterator[Finding]:
    """The profile against what sinfo and scontrol say."""
    lines = scheduler.ask("sinfo", "--all", "--Node", "-h", "-o", "%P|%a|%l|%c|%m|%G|%t")
    partitions: dict[str, list[list[str]]] = {}
    for name, *node in (line.split("|") for line in lines.splitlines()):
        for key in [name.rstrip("*"), *([""] if name.endswith("*") else [])]:
            partitions.setdefault(key, []).append(node)
    for name in [*profile.partition.split(","), *filter(None, [profile.cpu_partition])]:
        if name not in partitions:
            missing = f"There is no partition {name}." if name else "No partition is the default."
            yield Finding(False, f"{missing} {suggest(name, filter(None, partitions))}")
        elif name != profile.cpu_partition or name == profile.partition:
            yield from _check_partition(profile, name or "(default)", partitions[name])
    most = scheduler.max_array_tasks()
    if most and most < profile.array_tasks:
        yield Finding(
            None, f"Arrays are cut from {profile.array_tasks} tasks to the site's {most}."
        )
    config = scheduler.site_config()
    if config.get("AccountingStorageType", "").endswith(("none", "(null)")):
        yield Finding(None, "There is no accounting, so causes of failure are read from logs.")
    if "CANCEL" in config.get("PreemptMode", ""):
        yield Finding(None, "Preempted jobs are cancelled here: repeat the command to continue.")
    if profile.container and not Path(profile.container).expanduser().exists():
        yield Finding(False, f"The container {profile.container} does not exist.")


def _check_partition(profile: Profile, name: str, nodes: list[list[str]]) -> Iterator[Finding]:
    available, limit = nodes[0][:2]
    if available != "up":
        yield Finding(False, f"Partition {name} is {available}.")
    if limit[0].isdigit() and Profile.check({"time": limit}).time < profile.time:
        yield Finding(
            False,
            f'Partition {name} allows {limit} at most. Set time = "{limit}": longer work is '
            "requeued by itself.",
        )
    kind = re.escape(profile.gpu_type + ":") if profile.gpu_type else r"(?:[^:,(]+:)?"
    offers = [
        (int(cpus), int(memory), sum(map(int, re.findall(rf"gpu:{kind}(\d+)(?![\w:])", gres))))
        for _, _, cpus, memory, gres, state in nodes
        if not state.startswith(("down", "drain", "fail"))
    ]
    needs = profile.cpus, profile.memory, profile.gpus
    fitting = sum(all(map(int.__ge__, offer, needs)) for offer in offers)
    shape = "{} CPUs, {} MB and {} GPUs"
    text = f"Partition {name} has {fitting} working nodes with {shape.format(*needs)}"
    if fitting >= profile.nodes:
        yield Finding(True, f"{text}.")
    else:
        largest = shape.format(*max(offers, key=lambda offer: offer[::-1], default=(0, 0, 0)))
        yield Finding(False, f"{text}, and the profile wants {profile.nodes}. Largest: {largest}.")


def check_machine(backbone: str, gpus: int | None) -> Iterator[Finding]:
    """This Python and what it can reach. `gpus` is how many there should be."""
    import torch

    found = versions.installed()
    yield Finding(True, ", ".join(f"{name} {version}" for name, version in found.items()))
    if "ray" not in found:
        yield Finding(None, "Ray is not installed, so training has one worker and no --slurm.")
    count = torch.cuda.device_count()
    if gpus and count < gpus:
        cause = "the driver shows no more" if torch.version.cuda else "it was built without CUDA"
        yield Finding(False, f"torch sees {count} of the {gpus} GPUs asked for: {cause}.")
    elif not count:
        yield Finding(None, "There is no GPU: use --preset cpu.")
    for index in range(count):
        name = torch.cuda.get_device_name(index)
        try:
            images = torch.ones(1, 1, 8, 8, device=f"cuda:{index}")
            torch.nn.functional.conv2d(images, images).item()
            yield Finding(True, f"GPU {index}, {name}, computes.")
        except RuntimeError as error:
            yield Finding(False, f"GPU {index}, {name}, fails: {str(error).splitlines()[0]}")
    try:
        yield Finding(True, f"{backbone} is in {pretrained.fetch(backbone, download=False)}.")
    except UserError:
        yield Finding(
            None,
            f"{backbone} is not cached here. `train grader` and `assess` fetch it where they are "
            "typed, so HF_HOME must be on shared storage.",
        )


def check_storage(folder: Path) -> Finding:
    """Claims need hard links, and all else needs renames."""
    probe = folder / f".probe-{socket.gethostname()}-{os.getpid()}"
    try:
        write_text(probe, "", exclusive=True)
        write_text(probe, "")
        probe.unlink()
    except OSError as error:
        return Finding(False, f"{folder} cannot hold results: {error.strerror}.")
    return Finding(True, f"{format_bytes(shutil.disk_usage(folder).free)} are free for results.")


def probe_node(meeting: Path, profile: Profile, backbone: str, theirs: dict[str, str]) -> None:
    """A task of doctor's job. It leaves its findings in `meeting`."""
    names, rank = os.environ[NODES].split(), int(os.environ["SLURM_PROCID"])
    findings = [check_storage(meeting), *check_machine(backbone, profile.gpus)]
    if changes := versions.differences(theirs, versions.installed()):
        same_source = theirs[versions.SOURCE] == versions.installed()[versions.SOURCE]
        text = f"The job's Python differs from the one that submits: {changes}."
        findings.append(Finding(None if same_source else False, text))
    if profile.scratch:
        place = Path(os.path.expandvars(profile.scratch))
        writable = os.access(place, os.W_OK)
        room = f"has {format_bytes(shutil.disk_usage(place).free)} free" if writable else ""
        findings.append(Finding(writable, f"Scratch {place} {room or 'cannot be written to'}."))
    if len(names) > 1:
        findings.append(_meet(meeting, names, rank))
    content: list[Any] = [[finding.good, finding.text] for finding in findings]
    write_json(meeting / f"{rank}.findings", {"node": names[rank], "findings": content})


def _meet(meeting: Path, names: list[str], rank: int) -> Finding:
    """Each node connects to the next, as Ray and torch will."""
    following, deadline = (rank + 1) % len(names), time.monotonic() + _MEETING_S

    def wait_for(file: Path) -> str:
        while not has_appeared(file):
            if time.monotonic() > deadline:
                raise UserError("files written on one node do not appear on the other")
            time.sleep(0.5)
        return file.read_text()

    try:
        with socket.create_server((own_address(names, rank), 0)) as server:
            write_text(meeting / f"{rank}.address", "{} {}".format(*server.getsockname()))
            host, port = wait_for(meeting / f"{following}.address").split()
            try:
                socket.create_connection((host, int(port)), timeout=20).close()
            finally:
                write_text(meeting / f"{following}.called", "")
            wait_for(meeting / f"{rank}.called")
    except (UserError, OSError) as error:
        return Finding(
            False, f"It cannot reach {names[following]}: {describe(error).splitlines()[0]}"
        )
    return Finding(True, f"It reaches {names[following]} and shares its files.")
